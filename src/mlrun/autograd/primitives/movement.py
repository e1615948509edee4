"""Primitives that move or select elements without changing them."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from mlrun.autograd.primitives.primitive import Array, Gradients, define, register

Bounds = tuple[tuple[int, int, int], ...]  # start, stop and a positive step, for every axis


def _slices(bounds: Bounds) -> tuple[slice, ...]:
    return tuple(slice(*bound) for bound in bounds)


def _slice_derivative(grad: Array, out: Array, x: Array, bounds: Bounds) -> Array:
    whole = np.zeros_like(x)
    whole[_slices(bounds)] = grad
    return whole


def _concat_backward(grad: Array, needs: Sequence[bool], out: Array, *parts: Array, axis: int) -> Gradients:
    return np.split(grad, np.cumsum([part.shape[axis] for part in parts[:-1]], dtype=int), axis)


def _scatter_add(grad: Array, x: Array, index: Array, axis: int) -> Array:
    """Adds `grad` into zeros shaped as x. `index` broadcasts to (axes before, picks, axes after)."""
    before, size, after = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    # One flat index, because np.add.at is many times faster in one dimension.
    flat = (np.arange(before)[:, None, None] * size + index % size) * after + np.arange(after)
    whole = np.zeros(x.size, x.dtype)
    np.add.at(whole, flat.ravel(), grad.ravel())
    return whole.reshape(x.shape)


@functools.lru_cache(64)
def _rows(shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Indices along every axis but the last."""
    return np.indices((*shape[:-1], 1), sparse=True)[:-1]


def _gather(x: Array, index: Array, axis: int) -> Array:
    if axis == x.ndim - 1:  # a class for each row, which every cross-entropy asks for
        return x[*_rows(x.shape), _checked(index)]
    return np.take_along_axis(x, _checked(index), axis)


def _gather_derivative(grad: Array, out: Array, x: Array, index: Array, axis: int) -> Array:
    if axis == x.ndim - 1 and index.shape[axis] == 1:  # no element is picked twice, so nothing is added
        whole = np.zeros_like(x)
        whole[*_rows(x.shape), index] = grad
        return whole
    folded = (math.prod(x.shape[:axis]), index.shape[axis], math.prod(x.shape[axis + 1 :]))
    return _scatter_add(grad, x, index.reshape(folded), axis)


def _checked(index: Array) -> Array:
    """Tracing checks only the batch that it saw. On later ones NumPy would count a label of -1 from the end."""
    if index.size and np.minimum.reduce(index, None) < 0:
        raise IndexError(f"index {index.min()} is out of range: class numbers and embedding indices start at 0")
    return index


define("reshape", lambda x, shape: x.reshape(shape), lambda g, out, x, shape: g.reshape(x.shape))
define("transpose", lambda x, axes: x.transpose(axes), lambda g, out, x, axes: g.transpose(np.argsort(axes)))
define("broadcast", lambda x, shape: np.broadcast_to(x, shape), lambda g, out, x, shape: g)
define("slice", lambda x, bounds: x[_slices(bounds)], _slice_derivative)
register("concat", lambda *parts, axis: np.concatenate(parts, axis), _concat_backward)
# take is np.take: whole slices along an axis. gather is np.take_along_axis, with the other axes equal.
# Both want int64 indices that are not negative.
define(
    "take",
    lambda x, index, axis: x.take(_checked(index), axis),
    lambda g, out, x, index, axis: _scatter_add(g, x, index.reshape(1, -1, 1), axis),
    None,
)
define("gather", _gather, _gather_derivative, None)
