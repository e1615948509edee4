"""Reductions along axes."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Optional, Union

import numpy as np

from ..building import Kernel, compute, named, normalise_axis, require_floats, require_in_graph
from ..dtypes import boolean, float32, int32
from ..errors import PopartError
from ..graph import OUTPUT, Vjp
from ..tensor import Tensor

Axes = Optional[Union[int, Iterable[int]]]


def _reduction(
    name: str, reducer: Kernel, slope: Kernel | None, require: Kernel = require_in_graph
) -> Callable[..., Tensor]:
    """`slope(x, y, axes)` is dy/dx, with y's reduced axes kept. None, for a constant, needs no activations."""

    def op(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        require(name, t)
        if t.dtype is boolean:
            raise PopartError(f"{name} does not take booleans. Cast them first.")
        listed = range(t.rank) if axis is None else [axis] if isinstance(axis, int) else axis
        axes = tuple(normalise_axis(name, each, t.rank) for each in listed)
        kept = tuple(1 if each in axes else size for each, size in enumerate(t.shape))
        if slope is None:
            count = math.prod(t.shape[each] for each in axes) if name == "mean" else 1
            vjp = Vjp(lambda dy: np.broadcast_to(dy.reshape(kept) / count, t.shape))
        else:
            vjp = Vjp(lambda dy, x, y: dy.reshape(kept) * slope(x, y.reshape(kept), axes), 0, OUTPUT)
        return compute(name, lambda x: reducer(x, axis=axes, keepdims=keepdims), [t], [vjp], accepts_shards=True)

    return named(name, op)


def _highest(x: np.ndarray, **how: Any) -> Any:
    """It drops NaN, and is never below the lowest finite value."""
    return np.fmax.reduce(x, initial=(np.finfo if x.dtype.kind == "f" else np.iinfo)(x.dtype).min, **how)


def _product_of_the_others(x: np.ndarray, y: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    zero = x == 0
    nonzero = np.where(zero, 1, x)
    other_zeros = zero.sum(axes, keepdims=True) - zero
    return np.where(other_zeros == 0, nonzero.prod(axes, keepdims=True) / nonzero, 0)


def _logsum_slope(x: np.ndarray, y: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.exp(-y), x.shape)


def _logsumexp(x: np.ndarray, axis: tuple[int, ...], keepdims: bool) -> np.ndarray:
    peak = x.max(axis, keepdims=True)
    result = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
    return result if keepdims else result.squeeze(axis)


sum = _reduction("sum", np.add.reduce, None)
mean = _reduction("mean", np.mean, None, require_floats)
# Every tied element receives the whole gradient.
max = _reduction("max", _highest, lambda x, y, _: x == y)
min = _reduction("min", np.minimum.reduce, lambda x, y, _: x == y)
prod = _reduction("prod", np.multiply.reduce, _product_of_the_others)
sumsquare = _reduction("sumsquare", lambda x, **how: np.sum(x * x, **how), lambda x, y, _: 2 * x)
l1 = _reduction("l1", lambda x, **how: np.sum(np.abs(x), **how), lambda x, y, _: np.sign(x))
l2 = _reduction("l2", lambda x, **how: np.sqrt(np.sum(x * x, **how)), lambda x, y, _: x / y, require_floats)
logsum = _reduction("logsum", lambda x, **how: np.log(np.sum(x, **how)), _logsum_slope, require_floats)
logsumexp = _reduction("logsumexp", _logsumexp, lambda x, y, _: np.exp(x - y), require_floats)


def lamb_square(t: Tensor) -> Tensor:
    require_floats("lamb_square", t)
    return compute(
        "lamb_square", lambda x: np.square(x, dtype=np.float32).sum(), [t], dtype=float32, accepts_shards=True
    )


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    dim = normalise_axis("cumsum", dim, t.rank)
    return compute("cumsum", lambda x: x.cumsum(dim), [t], [Vjp(lambda dy: np.flip(np.flip(dy, dim).cumsum(dim), dim))])


def _position(name: str, finder: Kernel, t: Tensor, dim: int, keepdim: bool) -> Tensor:
    dim = normalise_axis(name, dim, t.rank)
    return compute(name, lambda x: finder(x, dim, keepdims=bool(keepdim)), [t], dtype=int32)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _position("argmax", np.argmax, t, dim, keepdim)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _position("argmin", np.argmin, t, dim, keepdim)
