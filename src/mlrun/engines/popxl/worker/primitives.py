"""Each of mlrun's primitives in popxl ops, written so that popxl's autodiff gives mlrun's gradient.

A rule takes the operands and the node's attributes. Booleans reach arithmetic as int32, and a result is given the
node's shape and type afterwards, both in lowering.py. The rules in selections.py bring their own gradients.
"""

from __future__ import annotations

import math
from typing import Callable, Sequence, Tuple

import numpy as np
import popxl
import popxl.ops as ops

from mlrun.engines.popxl.worker import selections
from mlrun.engines.popxl.worker.tensors import Tensor, filled, pad, reshape, strided

Pair = Tuple[int, int]
Axes = Sequence[int]


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Where x is negative, and exp(-|x|). Not by ops.abs, whose slope of 0 at 0 would be inherited."""
    negative = ops.greater(filled(x, 0), x)
    return negative, ops.exp(ops.where(negative, x, ops.negate(x)))


def _sigmoid(x: Tensor) -> Tensor:
    negative, small = _halves(x)
    return ops.where(negative, small, filled(x, 1)) / (small + 1.0)


def _softplus(x: Tensor) -> Tensor:
    negative, small = _halves(x)
    total = small + 1.0
    lost = ops.detach((small - (total - 1.0)) / total)  # to rounding in that sum; popxl has no log1p
    return ops.where(negative, filled(x, 0), x) + (ops.log(total) + lost)


def _isfinite(x: Tensor) -> Tensor:
    return ops.isfinite(x) if x.dtype.is_floating_point else ops.equal(x, x)


def _variance(x: Tensor, axes: Axes) -> Tensor:
    return _moments(x, axes)[2] if axes else x * 0.0


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The centred values, mean and variance. popxl's own norms take one pass, which is less exact."""
    mean = ops.mean(x, list(axes), True)
    centred = x - mean
    return centred, mean, ops.mean(centred * centred, list(axes), True)


def _normalised(x: Tensor, axes: Axes, eps: float) -> Tensor:
    centred, _, variance = _moments(x, axes)
    return centred / ops.sqrt(variance + eps)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return reshape(values, (like.shape[1], *[1] * (like.rank - 2)))


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _normalised(x, (0, *range(2, x.rank)), eps) * _per_channel(weight, x) + _per_channel(bias, x)


def _channel_moments(x: Tensor) -> Tensor:
    return ops.concat(list(_moments(x, (0, *range(2, x.rank)))[1:]), 0)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - ops.detach(ops.max(x, [axis], True))
    return shifted - ops.log(ops.sum(ops.exp(shifted), [axis], True))


def _argmax(x: Tensor, axis: int) -> Tensor:
    """The first of tied maxima, which ops.argmax does not promise."""
    hits = ops.equal(x, selections.largest(x, [axis]))
    if x.dtype.is_floating_point:
        hits = ops.logical_or(hits, ops.isnan(x))
    size = x.shape[axis]
    places = popxl.constant(np.arange(size, dtype=np.int32).reshape(size, *[1] * (x.rank - axis - 1)), popxl.int32)
    return ops.min(ops.where(hits, places, filled(places, size - 1)), [axis], True)


def _broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    given = (1,) * (len(shape) - x.rank) + tuple(x.shape)
    return x * filled(x, 1, [wanted // size for wanted, size in zip(shape, given)])


def _slice(x: Tensor, bounds: Sequence[tuple[int, int, int]]) -> Tensor:
    for axis, bound in enumerate(bounds):
        x = strided(x, axis, *bound)
    return x


def _take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return ops.gather(x, reshape(index, (index.nelms,)), axis, zero_OOR=True)


def _gather(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """popxl's gather takes whole slices, so single elements are taken from the flat tensor."""
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    starts = np.arange(before)[:, None, None] * (x.shape[axis] * after) + np.arange(after)
    places = reshape(index, (before, index.shape[axis], after)) * after
    return _take(reshape(x, (x.nelms,)), places + popxl.constant(starts.astype(np.int32), popxl.int32), 0)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.is_floating_point:
        return ops.matmul(a, b)
    products = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return ops.sum(products, [products.rank - 2])


def _linear(x: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    rows = reshape(x, (x.nelms // x.shape[-1], x.shape[-1]))
    # A transpose is a copy, which the backward pass keeps, so the smaller factor is the one transposed.
    if weight.nelms > rows.nelms:
        out = ops.transpose(_matmul(weight, ops.transpose(rows, (1, 0))), (1, 0))
    else:
        out = _matmul(rows, ops.transpose(weight, (1, 0)))
    return out if bias is None else out + bias


def _conv2d(
    x: Tensor, weight: Tensor, bias: Tensor = None, *, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Tensor:
    out = ops.conv(x, weight, stride=stride, padding=padding * 2, dilation=dilation, groups=groups)
    return out if bias is None else out + _per_channel(bias, out)


def _avg_pool2d(x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
    """Padded here, because popxl leaves its own padding out of the divisor."""
    for axis, margin in enumerate(padding, 2):
        x = pad(x, axis, margin, margin)
    return ops.average_pool(x, kernel, stride)


RULES: dict[str, Callable[..., Tensor]] = {
    "neg": ops.negate,
    "exp": ops.exp,
    "log": ops.log,
    "sqrt": ops.sqrt,
    "sin": ops.sin,
    "cos": ops.cos,
    "tanh": ops.tanh,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "abs": ops.abs,
    "relu": selections.relu,
    "gelu": ops.geluerf,
    "pow": lambda x, exponent: ops.pow(x, filled(x, exponent)),
    "cast": lambda x, dtype: x,
    "detach": ops.detach,
    "add": ops.add,
    "sub": ops.sub,
    "mul": ops.mul,
    "div": ops.div,
    "maximum": selections.maximum,
    "where": ops.where,
    "equal": ops.equal,
    "less": lambda x, y: ops.greater(y, x),
    "less_equal": lambda x, y: ops.logical_or(ops.greater(y, x), ops.equal(x, y)),
    "isfinite": _isfinite,
    "not": ops.logical_not,
    "and": ops.logical_and,
    "or": ops.logical_or,
    "sum": lambda x, axes: ops.sum(x, list(axes), True),
    "max": selections.largest,
    "argmax": _argmax,
    "variance": _variance,
    "log_softmax": _log_softmax,
    "reshape": reshape,
    "transpose": lambda x, axes: ops.transpose(x, axes),
    "broadcast": _broadcast,
    "slice": _slice,
    "concat": lambda *parts, axis: ops.concat(list(parts), axis),
    "take": _take,
    "gather": _gather,
    "matmul": _matmul,
    "linear": _linear,
    "conv2d": _conv2d,
    "max_pool2d": selections.max_pool2d,
    "avg_pool2d": _avg_pool2d,
    "batch_norm": _batch_norm,
    "channel_moments": _channel_moments,
    "layer_norm": lambda x, weight, bias, eps: _normalised(x, [x.rank - 1], eps) * weight + bias,
}
