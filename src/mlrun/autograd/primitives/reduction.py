"""Reductions. `axes` is sorted and not negative, and reduced axes stay, with size 1."""

import math

import numpy as np

from mlrun.autograd.primitives.primitive import Array, define

Axes = tuple[int, ...]


def _sum_derivative(grad: Array, out: Array, x: Array, axes: Axes) -> Array:
    # Making a view costs more than filling a small array.
    if x.size > 4096:
        return np.broadcast_to(grad, x.shape)
    whole = np.empty(x.shape, grad.dtype)
    whole[...] = grad
    return whole


def _max_derivative(grad: Array, out: Array, x: Array, axes: Axes) -> Array:
    """Tied maxima share the gradient evenly, as in torch.amax."""
    hits = (x == out).astype(x.dtype)
    return hits * (grad / np.add.reduce(hits, axes, keepdims=True))


def _log_softmax(x: Array, axis: int) -> Array:
    if x.ndim == 2 and axis == 1 and x.shape[1] <= 32 < len(x):  # NumPy is slow to reduce many short rows
        return _log_softmax(np.ascontiguousarray(x.T), 0).T
    shifted = x - np.maximum.reduce(x, axis, keepdims=True)
    shifted -= np.log(np.add.reduce(np.exp(shifted), axis, keepdims=True))
    return shifted


def _variance_derivative(grad: Array, out: Array, x: Array, axes: Axes) -> Array:
    return grad * (x - x.mean(axes, keepdims=True)) * (2 / math.prod(x.shape[axis] for axis in axes))


define("sum", lambda x, axes: np.add.reduce(x, axes, keepdims=True), _sum_derivative)
define("max", lambda x, axes: np.maximum.reduce(x, axes, keepdims=True), _max_derivative)
define("argmax", lambda x, axis: x.argmax(axis, keepdims=True))  # the first of tied maxima
define("variance", lambda x, axes: x.var(axes, keepdims=True), _variance_derivative)  # divided by n
define("log_softmax", _log_softmax, lambda g, out, x, axis: g - np.exp(out) * np.add.reduce(g, axis, keepdims=True))
