"""Small things that popxl lacks."""

from __future__ import annotations

import re
from typing import Any, Sequence

import numpy as np
import popxl
import popxl.ops as ops

from mlrun.engines.popxl.rounds import carrier

Tensor = Any  # popxl.Tensor


def stored_type(dtype: str) -> Any:
    return getattr(popxl, carrier(dtype))


def computed_type(dtype: str) -> Any:
    return getattr(popxl, dtype) if dtype in ("bool", "float16") else stored_type(dtype)


def label(name: str) -> str:
    """A name fit for a popxl tensor, in whose id a slash marks a scope."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")


def filled(like: Tensor, value: Any, shape: Sequence[int] = ()) -> Tensor:
    """A constant of the type of `like`, since popxl never promotes."""
    return popxl.constant(np.full(shape, value, like.dtype.as_numpy()), like.dtype)


def cast(t: Tensor, dtype: Any) -> Tensor:
    return t if t.dtype == dtype else ops.cast(t, dtype)


def reshape(t: Tensor, shape: Sequence[int]) -> Tensor:
    return t if tuple(t.shape) == tuple(shape) else ops.reshape(t, tuple(shape))


def sum_to(t: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes broadcasting from `shape`."""
    aligned = (1,) * (t.rank - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(aligned) if size != t.shape[axis]]
    return reshape(ops.sum(t, axes, True) if axes else t, shape)


def pad(t: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
    def margin(size: int) -> list[Tensor]:
        return [filled(t, value, (*t.shape[:axis], size, *t.shape[axis + 1 :]))] if size else []

    return ops.concat([*margin(before), t, *margin(after)], axis) if before or after else t


def strided(t: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
    """popxl's slice takes no step."""
    if (start, stop) != (0, t.shape[axis]):
        t = ops.slice(t, start=start, stop=stop, axis=axis)
    return t if step == 1 else ops.subsample(t, [step if each == axis else 1 for each in range(t.rank)])
