"""The primitives that choose among values, each with its gradient, in terms of `ops.where`.

popxl's own ops differ from mlrun's in three ways. Their gradients multiply by a mask, which turns an infinite gradient
into NaN on the side that was not chosen. They give every tied element the whole gradient. And they drop a NaN, which
would hide an overflow.
"""

from __future__ import annotations

import math
from typing import Callable, Sequence, Tuple

import popxl.ops as ops

from mlrun.engines.popxl.worker.tensors import Tensor, filled, pad, reshape, strided

Pair = Tuple[int, int]


def masked(t: Tensor, keep: Tensor) -> Tensor:
    return ops.where(keep, t, filled(t, 0))


def relu(x: Tensor) -> Tensor:
    return ops.where(ops.greater(filled(x, 0), x), filled(x, 0), x)


def maximum(x: Tensor, y: Tensor) -> Tensor:
    """Unlike ops.maximum, it broadcasts."""
    wins = ops.greater(y, x)
    return ops.where(ops.logical_or(wins, ops.isnan(y)) if y.dtype.is_floating_point else wins, y, x)


def largest(x: Tensor, axes: Sequence[int]) -> Tensor:
    """ops.max starts from the lowest finite value, so it also misses a maximum of -inf."""
    peak = ops.max(x, list(axes), True)
    if not x.dtype.is_floating_point:
        return peak
    ordinary = ops.greater(x, filled(x, -math.inf))
    others = ops.sum(ops.where(ordinary, filled(x, 0), x), list(axes), True)  # 0, -inf or NaN
    any_ordinary = ops.greater(ops.max(ops.cast(ordinary, x.dtype), list(axes), True), filled(x, 0))
    return ops.where(ops.logical_and(any_ordinary, ops.logical_not(ops.isnan(others))), peak, others)


def max_pool2d(x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
    across, down = _windows(x, kernel, stride, padding)
    return down.pool(across.pool(x))


class _Windows:
    """Pooling along one axis."""

    def __init__(self, axis: int, length: int, size: int, step: int, margin: int) -> None:
        self._axis, self._length, self._size, self._step, self._margin = axis, length, size, step, margin
        self._reach = (length + 2 * margin - size) // step * step + 1

    def pool(self, x: Tensor) -> Tensor:
        best, *others = self._places(x)
        for other in others:
            best = maximum(best, other)
        return best

    def route(self, gradient: Tensor, x: Tensor, pooled: Tensor) -> Tensor:
        """Gives each window's gradient to the first of its maxima."""
        total = None
        for start, place in enumerate(self._places(x)):
            hit = ops.equal(place, pooled)
            part = self._spread(masked(gradient, hit), start)
            total = part if total is None else total + part
            gradient = ops.where(hit, filled(gradient, 0), gradient)
        return strided(total, self._axis, self._margin, self._margin + self._length)

    def _places(self, x: Tensor) -> list[Tensor]:
        """For each place in a window, its element in every window."""
        x = pad(x, self._axis, self._margin, self._margin, -math.inf)
        return [strided(x, self._axis, start, start + self._reach, self._step) for start in range(self._size)]

    def _spread(self, part: Tensor, start: int) -> Tensor:
        """The inverse of one of `_places`, with zeros in between."""
        axis, before, after = self._axis, part.shape[: self._axis], part.shape[self._axis + 1 :]
        if self._step > 1:
            gaps = ops.init((*before, part.shape[axis], self._step - 1, *after), part.dtype, init_type="zero")
            spaced = ops.concat([reshape(part, (*before, part.shape[axis], 1, *after)), gaps], axis + 1)
            part = strided(reshape(spaced, (*before, part.shape[axis] * self._step, *after)), axis, 0, self._reach)
        return pad(part, axis, start, self._length + 2 * self._margin - self._reach - start)


def _windows(x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> list[_Windows]:
    """Across, then down: the first row that holds the maximum wins, and the first place in that row."""
    return [_Windows(axis, x.shape[axis], kernel[axis - 2], stride[axis - 2], padding[axis - 2]) for axis in (3, 2)]


def _max_pool2d_gradient(g: Tensor, out: Tensor, x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
    across, down = _windows(x, kernel, stride, padding)
    rows = across.pool(x)
    return across.route(down.route(g, rows, out), x, rows)


def _share(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return ops.where(ops.equal(x, y), g * 0.5, masked(g, ops.greater(x, y)))


def _max_gradient(g: Tensor, out: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    hits = ops.equal(x, out)
    return masked(g / ops.sum(ops.cast(hits, x.dtype), list(axes), True), hits)


# For each operand: rule(gradient, result, *operands, **attributes), before any broadcasting is undone.
GRADIENTS: dict[str, Sequence[Callable[..., Tensor] | None]] = {
    "where": (None, lambda g, out, c, x, y: masked(g, c), lambda g, out, c, x, y: ops.where(c, filled(g, 0), g)),
    "relu": (lambda g, out, x: masked(g, ops.greater(out, filled(out, 0))),),
    "maximum": (lambda g, out, x, y: _share(g, x, y), lambda g, out, x, y: _share(g, y, x)),
    "max": (_max_gradient,),
    "max_pool2d": (_max_pool2d_gradient,),
}
