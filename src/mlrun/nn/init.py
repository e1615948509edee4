"""Initial weights. Shapes are (outputs, inputs, *kernel)."""

import math
from collections.abc import Sequence

import numpy as np

from mlrun.autograd.context import FLOAT
from mlrun.nn.random import generator

__all__ = ["he_normal", "he_uniform", "normal", "uniform", "xavier_normal", "xavier_uniform"]

Rng = np.random.Generator | None


def normal(shape: Sequence[int], std: float = 1.0, rng: Rng = None) -> np.ndarray:
    return generator(rng).normal(0, std, tuple(shape)).astype(FLOAT.get())


def uniform(shape: Sequence[int], bound: float = 1.0, rng: Rng = None) -> np.ndarray:
    return generator(rng).uniform(-bound, bound, tuple(shape)).astype(FLOAT.get())


def he_normal(shape: Sequence[int], rng: Rng = None) -> np.ndarray:
    return normal(shape, math.sqrt(2 / _fans(shape)[0]), rng)


def he_uniform(shape: Sequence[int], rng: Rng = None) -> np.ndarray:
    return uniform(shape, math.sqrt(6 / _fans(shape)[0]), rng)


def xavier_normal(shape: Sequence[int], rng: Rng = None) -> np.ndarray:
    return normal(shape, math.sqrt(2 / sum(_fans(shape))), rng)


def xavier_uniform(shape: Sequence[int], rng: Rng = None) -> np.ndarray:
    return uniform(shape, math.sqrt(6 / sum(_fans(shape))), rng)


def _fans(shape: Sequence[int]) -> tuple[int, int]:
    """How many inputs reach each output, and how many outputs each input reaches."""
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"He and Xavier need a shape (outputs, inputs, ...) with sizes above 0, not {tuple(shape)}")
    return math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
