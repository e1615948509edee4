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
    return normal(shape, math.sqrt(2 / math.prod(shape[1:])), rng)


def he_uniform(shape: Sequence[int], rng: Rng = None) -> np.ndarray:
    return uniform(shape, math.sqrt(6 / math.prod(shape[1:])), rng)


def xavier_normal(shape: Sequence[int], rng: Rng = None) -> np.ndarray:
    return normal(shape, math.sqrt(2 / _both_fans(shape)), rng)


def xavier_uniform(shape: Sequence[int], rng: Rng = None) -> np.ndarray:
    return uniform(shape, math.sqrt(6 / _both_fans(shape)), rng)


def _both_fans(shape: Sequence[int]) -> int:
    return (shape[0] + shape[1]) * math.prod(shape[2:])
