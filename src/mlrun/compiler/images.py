"""Convolution and pooling, as sums and maxima over views of windows. Images are channels-last in memory.

The named axes are: n, the image; y and x, the position in the result; a and b, the position in a window;
c, the channel; and for a convolution g, the group, with its inputs i and outputs o.
"""

import math

from mlrun.compiler.functions import first_hit
from mlrun.compiler.values import Placing, Value, affine_map, iota, placed, where

Pair = tuple[int, int]
Sizes = dict[str, int]

CHANNELS_LAST = (0, 2, 3, 1)
KERNEL_ORDER = (2, 3, 1, 0)  # of a convolution's weight: the outputs innermost, where vectors run


def _spread(x: Value, size: Pair, start: Pair, step: Pair = (1, 1), background: float = 0) -> Value:
    """Within larger images, from `start` on."""
    if size == x.shape[2:]:
        return x.stored(CHANNELS_LAST)
    sizes = dict(zip("ncyx", x.shape, strict=True))
    place = affine_map(sizes, ("n", "c", {"": start[0], "y": step[0]}, {"": start[1], "x": step[1]}))
    return placed((*x.shape[:2], *size), CHANNELS_LAST, [x], Placing((place,), background, add=False))


def _padded(x: Value, padding: Pair, background: float = 0) -> Value:
    return _spread(x, (x.shape[2] + 2 * padding[0], x.shape[3] + 2 * padding[1]), padding, background=background)


def _counts(x: Value, kernel: Pair, stride: Pair, dilation: Pair = (1, 1)) -> Sizes:
    """How many windows fit down and across."""
    fits = zip("yx", x.shape[2:], kernel, stride, dilation, strict=True)
    return {name: (size - (taps - 1) * apart - 1) // step + 1 for name, size, taps, step, apart in fits}


def _taps(stride: Pair, dilation: Pair = (1, 1)) -> tuple[Sizes, Sizes]:
    return {"y": stride[0], "a": dilation[0]}, {"x": stride[1], "b": dilation[1]}


def _summed(terms: Value, count: int) -> Value:
    """Over the last axes, which go. The two before them are the groups and their channels, which become one."""
    rank = len(terms.shape) - count
    *lead, groups, channels = terms.shape[:rank]
    return terms.sum(range(rank, rank + count)).reshape(*lead, groups * channels)


def _ordered(sizes: Sizes, names: str) -> Sizes:
    return {name: sizes[name] for name in names}


def _convolution(x: Value, weight: Value, stride: Pair, dilation: Pair, groups: int) -> Sizes:
    outputs, inputs, down, across = weight.shape
    channels = {"g": groups, "o": outputs // groups, "i": inputs}
    return {"n": x.shape[0], **_counts(x, (down, across), stride, dilation), "a": down, "b": across, **channels}


def conv2d(
    x: Value, weight: Value, bias: Value | None = None, *, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Value:
    x = _padded(x, padding)
    sizes = _ordered(_convolution(x, weight, stride, dilation, groups), "nyxgoabi")
    windows = x.at(sizes, "n", {"g": sizes["i"], "i": 1}, *_taps(stride, dilation))
    out = _summed(windows * weight.stored(KERNEL_ORDER).at(sizes, {"g": sizes["o"], "o": 1}, "i", "a", "b"), 3)
    return (out + bias if bias else out).transpose((0, 3, 1, 2))


def conv2d_backward(
    place: int,
    grad: Value,
    out: Value,
    x: Value,
    weight: Value,
    *bias: Value,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Value:
    padded, grad = _padded(x, padding), grad.stored(CHANNELS_LAST)
    sizes = _convolution(padded, weight, stride, dilation, groups)
    inputs, outputs = {"g": sizes["i"], "i": 1}, {"g": sizes["o"], "o": 1}
    if place == 2:
        return grad.sum((0, 2, 3)).reshape(weight.shape[0])
    if place == 1:
        sizes = _ordered(sizes, "abigonyx")
        terms = padded.at(sizes, "n", inputs, *_taps(stride, dilation)) * grad.at(sizes, "n", outputs, "y", "x")
        return _summed(terms, 3).transpose((3, 2, 0, 1))
    # Again a convolution, by the flipped kernel, of the gradient with zeros where the stride skipped.
    top, left = (max(0, dilation[k] * (weight.shape[2 + k] - 1) - padding[k]) for k in (0, 1))
    height, width = (max((grad.shape[2 + k] - 1) * stride[k] + 1, x.shape[2 + k] + padding[k]) for k in (0, 1))
    spread = _spread(grad, (top + height, left + width), (top, left), stride)
    sizes = _ordered(sizes | {"y": x.shape[2], "x": x.shape[3]}, "nyxgiabo")
    down, across = {"": top + padding[0], "y": 1, "a": -dilation[0]}, {"": left + padding[1], "x": 1, "b": -dilation[1]}
    kernel = weight.stored((2, 3, 0, 1)).at(sizes, outputs, "i", "a", "b")
    return _summed(spread.at(sizes, "n", outputs, down, across) * kernel, 3).transpose((0, 3, 1, 2))


def _windows(x: Value, kernel: Pair, stride: Pair, padding: Pair, background: float) -> Value:
    """With the axes n, y, x, a, b and c."""
    x = _padded(x, padding, background)
    sizes = {"n": x.shape[0], **_counts(x, kernel, stride), "a": kernel[0], "b": kernel[1], "c": x.shape[1]}
    return x.at(sizes, "n", "c", *_taps(stride))


def _as_images(pooled: Value) -> Value:
    return pooled.reshape(*pooled.shape[:3], pooled.shape[5]).transpose((0, 3, 1, 2))


def _as_windows(images: Value) -> Value:
    rows, channels, height, width = images.shape
    return images.transpose(CHANNELS_LAST).reshape(rows, height, width, 1, 1, channels)


def _scattered(shares: Value, x: Value, kernel: Pair, stride: Pair, padding: Pair) -> Value:
    """The gradient of x, from that of its windows."""
    sizes, (rows, channels, height, width) = dict(zip("nyxabc", shares.shape, strict=True)), x.shape
    shape, (down, across) = (rows, channels, height + 2 * padding[0], width + 2 * padding[1]), _taps(stride)
    if stride[0] >= kernel[0] and stride[1] >= kernel[1]:
        pieces, places = [shares], [affine_map(sizes, ("n", "c", down, across))]
    else:  # windows overlap, so each position in them is added in turn
        sizes, shares = _ordered(sizes, "nyxc"), shares.stored()
        taps = [({"": a}, {"": b}) for a in range(kernel[0]) for b in range(kernel[1])]
        pieces = [shares.at(sizes, "n", "y", "x", a, b, "c") for a, b in taps]
        places = [affine_map(sizes, ("n", "c", down | a, across | b)) for a, b in taps]
    covered = len(pieces) == 1 and shares.size == math.prod(shape)
    whole = placed(shape, CHANNELS_LAST, pieces, Placing(tuple(places), None if covered else 0, add=len(pieces) > 1))
    sizes = dict(zip("ncyx", x.shape, strict=True))
    return whole.at(sizes, "n", "c", {"": padding[0], "y": 1}, {"": padding[1], "x": 1})


def max_pool(x: Value, kernel: Pair, stride: Pair, padding: Pair) -> Value:
    return _as_images(_windows(x, kernel, stride, padding, -math.inf).max((3, 4)))


def max_pool_derivative(grad: Value, out: Value, x: Value, kernel: Pair, stride: Pair, padding: Pair) -> Value:
    """The first maximum of a window, row by row, takes its whole gradient."""
    windows = _windows(x, kernel, stride, padding, -math.inf)
    taps = (iota(windows.shape, 3) * kernel[1] + iota(windows.shape, 4)).to(x.dtype)
    winners = first_hit(windows.equals(_as_windows(out)), taps, (3, 4))
    return _scattered(where(taps.equals(winners), _as_windows(grad), 0), x, kernel, stride, padding)


def average_pool(x: Value, kernel: Pair, stride: Pair, padding: Pair) -> Value:
    return _as_images(_windows(x, kernel, stride, padding, 0).mean((3, 4)))


def average_pool_derivative(grad: Value, out: Value, x: Value, kernel: Pair, stride: Pair, padding: Pair) -> Value:
    share = _as_windows(grad / (kernel[0] * kernel[1]))
    return _scattered(share.broadcast((*share.shape[:3], *kernel, x.shape[1])), x, kernel, stride, padding)
