"""Each primitive and its derivatives as Values. They follow autograd/primitives, which is the reference."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlrun.compiler import images
from mlrun.compiler.functions import first_hit, maximum
from mlrun.compiler.tiling import CACHED_ELEMENTS
from mlrun.compiler.values import (
    Affine,
    Placing,
    Value,
    affine_map,
    apply,
    fill,
    iota,
    largest_divisor,
    lookup,
    placed,
    where,
)

_PANEL = 32  # columns

Bounds = tuple[tuple[int, int, int], ...]


class Rule(NamedTuple):
    forward: Callable[..., Value]  # (*inputs, **attrs)
    # (place, grad, out, *inputs, **attrs) gives the gradient of the input at that place, perhaps still broadcast.
    backward: Callable[..., Value] | None


RULES: dict[str, Rule] = {}


def _define(name: str, forward: Callable[..., Value] | None, *derivatives: Any) -> None:
    """With a derivative for each input. Without `forward`, it is the op of the same name."""

    def backward(place: int, *values: Value, **attrs: Any) -> Value:
        return derivatives[place](*values, **attrs)

    RULES[name] = Rule(forward or functools.partial(apply, name), backward if derivatives else None)


# Elementwise


def _power(x: Value, exponent: float) -> Value:
    if exponent == 0.5:
        return apply("sqrt", x)
    if exponent not in range(-4, 5):
        return apply("c_pow", x, exponent)
    product = functools.reduce(Value.__mul__, [x] * abs(int(exponent)) or [fill(x.shape, x.dtype, 1)])
    return 1 / product if exponent < 0 else product


def _gelu_derivative(g: Value, out: Value, x: Value) -> Value:
    return g * (apply("normal_cdf", x) + x * apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))


def _share(g: Value, x: Value, y: Value) -> Value:
    return where(x.equals(y), g * 0.5, where(x > y, g, 0))


_define("neg", None, lambda g, out, x: -g)
_define("exp", None, lambda g, out, x: g * out)
_define("log", None, lambda g, out, x: g / x)
_define("sqrt", None, lambda g, out, x: g / (out * 2))
_define("sin", None, lambda g, out, x: g * apply("cos", x))
_define("cos", None, lambda g, out, x: -g * apply("sin", x))
_define("tanh", None, lambda g, out, x: g * (1 - out * out))
_define("sigmoid", None, lambda g, out, x: g * out * (1 - out))
_define("softplus", None, lambda g, out, x: g * apply("sigmoid", x))
_define("abs", None, lambda g, out, x: g * where(x > 0, 1, where(x < 0, -1, x)))
_define("relu", lambda x: maximum(x, 0), lambda g, out, x: where(out > 0, g, 0))
_define("gelu", lambda x: maximum(x, -40) * apply("normal_cdf", x), _gelu_derivative)  # or -inf would give NaN
_define("pow", _power, lambda g, out, x, exponent: g * (_power(x, exponent - 1) * exponent if exponent else 0))
_define("cast", Value.to, lambda g, out, x, dtype: g.to(x.dtype))
_define("detach", lambda x: x)
_define("add", None, lambda g, out, x, y: g, lambda g, out, x, y: g)
_define("sub", None, lambda g, out, x, y: g, lambda g, out, x, y: -g)
_define("mul", None, lambda g, out, x, y: g * y, lambda g, out, x, y: g * x)
_define("div", None, lambda g, out, x, y: g / y, lambda g, out, x, y: -g * out / y)
_define("maximum", maximum, lambda g, out, x, y: _share(g, x, y), lambda g, out, x, y: _share(g, y, x))
_define("where", None, None, lambda g, out, c, x, y: where(c, g, 0), lambda g, out, c, x, y: where(c, 0, g))
_define("isfinite", lambda x: abs(x) < math.inf if x.dtype.startswith("float") else fill(x.shape, "bool", True))
for _name in ("equal", "less", "less_equal", "not", "and", "or"):
    _define(_name, None)


# Products


def _swapped(x: Value) -> Value:
    *lead, rows, columns = range(len(x.shape))
    return x.transpose((*lead, columns, rows))


def _by_rows(x: Value) -> Value:
    """In memory, with the elements of each row side by side."""
    return x.stored() if x.strides[-1] == 1 or x.shape[-1] == 1 else x.stored(range(len(x.shape)))


def _matmul(a: Value, b: Value) -> Value:
    """Vectors run along b's rows or a's columns, so one of them must be contiguous. The cheaper is made so."""
    *_, rows, depth = a.shape
    columns = b.shape[-1]
    if len(a.shape) == len(b.shape) == 2 and depth * columns > CACHED_ELEMENTS and rows >= 64 and columns > _PANEL:
        return _by_panels(a, b)
    if b.strides[-1] != 1 and rows >= 16 and rows * (depth + columns) < depth * columns:
        a, b = _swapped(_by_rows(_swapped(a))), b.stored()
    else:
        a, b = a.stored(), _by_rows(b)
    terms = a.reshape(*a.shape, 1) * b.reshape(*b.shape[:-2], 1, depth, columns)
    return terms.sum([len(terms.shape) - 2]).reshape(*terms.shape[:-2], columns)


def _by_panels(a: Value, b: Value) -> Value:
    """For a b that outgrows the cache: it is copied into panels of a few columns, each of which fits."""
    (rows, depth), columns = a.shape, b.shape[1]
    height = largest_divisor(rows, 8) if a.strides[1] != 1 else 1  # a tile's rows are brought together likewise
    a = a.reshape(rows // height, height, 1, 1, depth).stored((0, 2, 3, 4, 1))
    if spare := -columns % _PANEL:
        b = _concat(b, fill((depth, spare), b.dtype, 0), axis=1)
    b = b.reshape(depth, b.shape[1] // _PANEL, _PANEL).transpose((1, 2, 0)).stored((0, 2, 1))
    return _slice((a * b).sum([4]).reshape(rows, columns + spare), ((0, rows, 1), (0, columns, 1)))


def _rows(x: Value) -> Value:
    return x.reshape(x.size // x.shape[-1], x.shape[-1])


def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    out = _matmul(_rows(x), _swapped(weight)).reshape(*x.shape[:-1], weight.shape[0])
    return out + bias if bias else out


_define("matmul", _matmul, lambda g, out, a, b: _matmul(g, _swapped(b)), lambda g, out, a, b: _matmul(_swapped(a), g))
_define(
    "linear",
    _linear,
    lambda g, out, x, weight, *bias: _matmul(_rows(g), weight).reshape(*x.shape),
    lambda g, out, x, weight, *bias: _swapped(_matmul(_swapped(_rows(x)), _rows(g))),
    lambda g, out, x, weight, bias: _rows(g).stored().sum([0]).reshape(*bias.shape),
)
RULES["conv2d"] = Rule(images.conv2d, images.conv2d_backward)
_define("max_pool2d", images.max_pool, images.max_pool_derivative)
_define("avg_pool2d", images.average_pool, images.average_pool_derivative)


# Reductions


def _argmax(x: Value, axis: int) -> Value:
    hits = x.equals(x.max([axis])) | ~x.equals(x)
    return first_hit(hits, iota(x.shape, axis), [axis])


def _max_derivative(g: Value, out: Value, x: Value, axes: Sequence[int]) -> Value:
    hits = x.equals(out).to(x.dtype)
    return hits * (g / hits.sum(axes))


def _variance(x: Value, axes: Sequence[int]) -> Value:
    centred = x - x.mean(axes)
    return (centred * centred).mean(axes)


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = x - x.max([axis])
    return shifted - apply("log", apply("exp", shifted).sum([axis]))


_define("sum", Value.sum, lambda g, out, x, axes: g.broadcast(x.shape))
_define("max", Value.max, _max_derivative)
_define("argmax", _argmax)
_define("variance", _variance, lambda g, out, x, axes: g * (x - x.mean(axes)) * (2 * out.size / x.size))
_define("log_softmax", _log_softmax, lambda g, out, x, axis: g - apply("exp", out) * g.sum([axis]))


# Normalisation


def _standardised(x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value]:
    """With one over the standard deviation."""
    inverse = 1 / apply("sqrt", _variance(x, axes) + eps)
    return (x - x.mean(axes)) * inverse, inverse


def _across_channels(x: Value) -> tuple[int, ...]:
    return (0, *range(2, len(x.shape)))


def _by_channel(parameter: Value, x: Value) -> Value:
    return parameter.reshape(parameter.size, *[1] * (len(x.shape) - 2))


def _batch_norm(x: Value, weight: Value, bias: Value, eps: float) -> Value:
    return _standardised(x, _across_channels(x), eps)[0] * _by_channel(weight, x) + _by_channel(bias, x)


def _batch_norm_backward(place: int, g: Value, out: Value, x: Value, weight: Value, bias: Value, eps: float) -> Value:
    axes = _across_channels(x)
    normal, inverse = _standardised(x, axes, eps)
    if place:
        return (g * normal if place == 1 else g).sum(axes).reshape(*weight.shape)
    return (g - g.mean(axes) - normal * (g * normal).mean(axes)) * (inverse * _by_channel(weight, x))


def _channel_moments(x: Value) -> Value:
    axes = _across_channels(x)
    return _concat(*(each.reshape(1, x.shape[1]) for each in (x.mean(axes), _variance(x, axes))), axis=0)


def _layer_norm_backward(place: int, g: Value, out: Value, x: Value, weight: Value, bias: Value, eps: float) -> Value:
    axes = [len(x.shape) - 1]
    normal, inverse = _standardised(x, axes, eps)
    if place:
        return g * normal if place == 1 else g
    scaled = g * weight
    return (scaled - scaled.mean(axes) - normal * (scaled * normal).mean(axes)) * inverse


RULES["batch_norm"] = Rule(_batch_norm, _batch_norm_backward)
_define("channel_moments", _channel_moments)
RULES["layer_norm"] = Rule(
    lambda x, weight, bias, eps: _standardised(x, [len(x.shape) - 1], eps)[0] * weight + bias, _layer_norm_backward
)


# Movement


def _sliced(bounds: Bounds) -> Affine:
    indices = ({"": start, axis: step} for axis, (start, _, step) in enumerate(bounds))
    return affine_map(dict.fromkeys(range(len(bounds)), 0), indices)


def _slice(x: Value, bounds: Bounds) -> Value:
    return x.view(tuple(len(range(*bound)) for bound in bounds), _sliced(bounds))


def _part(parts: Sequence[Value], place: int, axis: int) -> Bounds:
    """Where one of the parts lies once they are joined."""
    start = sum(part.shape[axis] for part in parts[:place])
    return tuple((start, start + n, 1) if each == axis else (0, n, 1) for each, n in enumerate(parts[place].shape))


def _concat(*parts: Value, axis: int) -> Value:
    bounds = [_part(parts, place, axis) for place in range(len(parts))]
    shape = tuple(stop for _, stop, _ in bounds[-1])
    order = images.CHANNELS_LAST if len(shape) == 4 and parts[0].strides[1] == 1 else range(len(shape))
    return placed(shape, order, parts, Placing(tuple(map(_sliced, bounds)), None, add=False))


def inside(index: Value, size: int) -> Value:
    return (index > -1) & (index < size)


def _picks(op: str, x: Value, index: Value, axis: int) -> tuple[Affine, Value]:
    """Where the elements of the result lie in x for an index of 0, and the index of each.

    A bad index reads the first entry, never other memory, and the step reports it.
    """
    index, rank = where(inside(index, x.shape[axis]), index, 0), len(x.shape)
    if op == "take":
        after = x.shape[axis + 1 :]
        index = index.reshape(*index.shape, *[1] * len(after)).broadcast((*x.shape[:axis], *index.shape, *after))
    indices: list[Any] = [*range(axis), {}, *range(len(index.shape) - rank + axis + 1, len(index.shape))]
    return affine_map(dict(enumerate(index.shape)), indices), index


def _pick(op: str, x: Value, index: Value, axis: int) -> Value:
    (places, index), x = _picks(op, x, index, axis), x.stored()
    return lookup(x.view(index.shape, places), index, x.strides[axis])


def _pick_derivative(op: str, g: Value, out: Value, x: Value, index: Value, axis: int) -> Value:
    if op == "gather" and index.shape[axis] == 1:  # no element is picked twice, so nothing is added
        return where(iota(x.shape, axis).equals(index), g, 0)
    places, index = _picks(op, x, index, axis)
    return placed(x.shape, x.order, (g, index), Placing((places,), 0, add=True, indexed=axis))


_define("reshape", lambda x, shape: x.reshape(*shape), lambda g, out, x, shape: g.reshape(*x.shape))
_define("transpose", Value.transpose, lambda g, out, x, axes: g.transpose([*map(axes.index, range(len(axes)))]))
_define("broadcast", Value.broadcast, lambda g, out, x, shape: g)
_define(
    "slice", _slice, lambda g, out, x, bounds: placed(x.shape, x.order, [g], Placing((_sliced(bounds),), 0, add=False))
)
RULES["concat"] = Rule(_concat, lambda place, g, out, *parts, axis: _slice(g, _part(parts, place, axis)))
for _name in ("take", "gather"):
    _define(_name, functools.partial(_pick, _name), functools.partial(_pick_derivative, _name))
