"""The dtypes in which an update sees weights and keeps their slots."""

import numpy as np


def is_half(array: np.ndarray) -> bool:
    return array.dtype.itemsize == 2 and array.dtype.kind not in "iu"


def slot_dtype(weight: np.ndarray) -> np.dtype:
    """Running means of a half-precision weight are kept in float32, where small changes are not rounded away."""
    return np.dtype(np.float32) if is_half(weight) else weight.dtype


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if is_half(array) else array


def working_form(array: np.ndarray) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype in which the Graph sees an array: halves as float32, and complex numbers as pairs."""
    if array.dtype.kind == "c":
        return (*array.shape, 2), np.finfo(array.dtype).dtype
    return tuple(array.shape), slot_dtype(array)
