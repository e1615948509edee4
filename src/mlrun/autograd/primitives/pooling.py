"""Max and average pooling over images. The windows are first copied apart, so that all arithmetic is contiguous."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from mlrun.autograd.primitives.cores import spread
from mlrun.autograd.primitives.primitive import Array, Gradients, define, masked, register
from mlrun.autograd.primitives.windows import (
    Pair,
    channels_first,
    channels_last,
    chunks,
    out_size,
    packed,
    pad,
    runs,
    taps,
    unpad,
    windows,
)


def _pooled(x: Array, kernel: Pair, stride: Pair, padding: Pair) -> tuple[Array, list[slice]]:
    """Room for the channels-last result, and the chunks to make it in."""
    out = np.empty((len(x), *out_size(x.shape[2:], kernel, stride, padding), x.shape[1]), x.dtype)
    return out, _chunks(out, kernel)


def _chunks(out: Array, kernel: Pair) -> list[slice]:
    return chunks(len(out), out[:1].nbytes * kernel[0] * kernel[1])


def _by_tap(x: Array, kernel: Pair, stride: Pair, padding: Pair, fill: float) -> Array:
    """A copy of the windows, as (position in the window, N, out height, out width, C)."""
    view = windows(pad(channels_last(x), padding, fill), kernel, stride)
    return packed(view.transpose(3, 4, 0, 1, 2, 5)).reshape(-1, *view.shape[:3], x.shape[1])


def _scatter(
    shares: Callable[[slice], Iterable[Array]], parts: list[slice], x: Array, kernel: Pair, stride: Pair, padding: Pair
) -> Array:
    """The gradient of x. For each chunk, `shares` gives that of its windows, as `_by_tap` lays them out."""
    shape = (len(x), x.shape[2] + 2 * padding[0], x.shape[3] + 2 * padding[1], x.shape[1])
    whole = np.empty(shape, x.dtype)
    view = windows(whole, kernel, stride)
    overlap = stride[0] < kernel[0] or stride[1] < kernel[1]

    def fill(rows: slice) -> None:
        if overlap or view.size < whole.size:
            whole[rows] = 0
        for target, share in zip(taps(view[rows]), shares(rows), strict=True):
            runs(target)[...] = runs(packed(target) + share if overlap else share)

    spread(fill, parts)
    return channels_first(unpad(whole, padding))


def _max_pool(x: Array, kernel: Pair, stride: Pair, padding: Pair) -> tuple[Array, Array]:
    """The first maximum of a window, row by row, takes its whole gradient, as in torch."""
    out, parts = _pooled(x, kernel, stride, padding)
    winners = np.empty((kernel[0] * kernel[1], *out.shape), bool)

    def fill(rows: slice) -> None:
        values = _by_tap(x[rows], kernel, stride, padding, -np.inf)
        hits = np.equal(values, np.maximum.reduce(values, out=out[rows]), out=winners[:, rows])
        taken = hits[0]
        for hit in hits[1:]:
            np.greater(hit, taken, out=hit)
            taken = taken | hit

    spread(fill, parts)
    return channels_first(out), winners


def _max_pool_backward(
    grad: Array, needs: Sequence[bool], winners: Array, x: Array, kernel: Pair, stride: Pair, padding: Pair
) -> Gradients:
    def shares(rows: slice) -> Array:
        return masked(packed(channels_last(grad[rows])), winners[:, rows])

    return [_scatter(shares, _chunks(channels_last(grad), kernel), x, kernel, stride, padding)]


def _average_pool(x: Array, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    """Padding counts towards the divisor, as in torch."""
    out, parts = _pooled(x, kernel, stride, padding)
    spread(lambda rows: np.add.reduce(_by_tap(x[rows], kernel, stride, padding, 0), out=out[rows]), parts)
    return channels_first(out / (kernel[0] * kernel[1]))


def _average_pool_derivative(grad: Array, out: Array, x: Array, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    size = kernel[0] * kernel[1]
    share = packed(channels_last(grad)) / size
    return _scatter(lambda rows: [share[rows]] * size, _chunks(share, kernel), x, kernel, stride, padding)


register("max_pool2d", _max_pool, _max_pool_backward, saves=True)
define("avg_pool2d", _average_pool, _average_pool_derivative)
