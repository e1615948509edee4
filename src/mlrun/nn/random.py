"""Randomness for layers: the generator behind initial weights, and noise that a run can repeat exactly."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np

from mlrun.autograd import Tensor
from mlrun.autograd.context import FLOAT

_GENERATOR: ContextVar[np.random.Generator | None] = ContextVar("generator", default=None)
# Set while a run calls the model; gives uniform noise of a shape.
NOISE: ContextVar[Callable[[tuple[int, ...]], Tensor] | None] = ContextVar("noise", default=None)


def manual_seed(seed: int) -> None:
    """Seeds initial weights and, in a hand-written loop, dropout. A run does this itself."""
    _GENERATOR.set(np.random.default_rng(seed))


def generator(rng: np.random.Generator | None = None) -> np.random.Generator:
    if rng is not None and not isinstance(rng, np.random.Generator):
        raise TypeError(f"rng must be a Generator such as np.random.default_rng(0), not {rng!r}")
    return rng or _GENERATOR.get() or np.random.default_rng()


def rand(shape: Sequence[int], rng: np.random.Generator | None = None) -> Tensor:
    """Uniform noise in [0, 1). In a run it follows from the seed and the step, on every engine alike."""
    if isinstance(shape, int | np.integer):
        raise TypeError(f"a shape is one tuple, such as (2, 3) or ({shape},)")
    noise = NOISE.get()
    if noise is not None:
        return noise(tuple(shape))
    return Tensor(generator(rng).random(tuple(shape), np.float32), dtype=FLOAT.get())


def randn(shape: Sequence[int], rng: np.random.Generator | None = None) -> Tensor:
    """Standard normal noise, made from `rand` by the Box-Muller transform."""
    radius = ((1 - rand(shape, rng)).log() * -2).sqrt()
    return radius * (rand(shape, rng) * (2 * math.pi)).cos()
