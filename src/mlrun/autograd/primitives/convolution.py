"""Two-dimensional convolution as matrix products over unfolded windows (im2col), a cache-sized tile at a time.

Here images are (groups, N, H, W, channels of a group), as views of channels-last memory.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlrun.autograd.primitives.cores import spread
from mlrun.autograd.primitives.primitive import Array, Gradients, register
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

Tile = tuple[slice, slice]  # of groups, and of images
# Up to this many multiplications OpenBLAS reads its operands in place, which for few channels is a third faster.
_SMALL_PRODUCT = 10**6


class _Window(NamedTuple):
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair


def _by_group(images: Array, groups: int) -> Array:
    return images.reshape(*images.shape[:3], groups, images.shape[3] // groups).transpose(3, 0, 1, 2, 4)


def _tiles(out: Array, depth: int) -> list[Tile]:
    """For products that read `depth` values for each position of `out`."""
    groups, rows, height, width, outputs = out.shape
    image = height * width * (depth + outputs) * out.itemsize
    # Every tile reads its weights and makes a gradient of their size, so it must be larger than they are.
    parts = chunks(rows, image, least_bytes=2 * depth * outputs * out.itemsize)
    return [(some, part) for some in chunks(groups, image * rows) for part in parts]


@functools.lru_cache(1024)
def _block(positions: int, weights: int) -> int:
    """How many positions go into one product."""
    sizes = range(min(positions, _SMALL_PRODUCT // weights), 48, -1)
    return next((size for size in sizes if positions % size == 0), positions)


def _unfold(images: Array, window: _Window, outputs: int) -> Array:
    """Copies the windows into (groups, blocks, positions, kernel height * kernel width * channels)."""
    view = windows(pad(images, window.padding), window.kernel, window.stride, window.dilation)
    groups, rows, height, width, down, across, channels = view.shape
    depth = down * across * channels
    block = _block(rows * height * width, depth * outputs)
    # Copy along whichever is longer: a window's row or, with few channels, an image's row.
    if channels < 3:
        return packed(view.transpose(0, 4, 5, 6, 1, 2, 3)).reshape(groups, depth, -1, block).transpose(0, 2, 3, 1)
    if window.dilation[1] == 1:
        view = view.reshape(*view.shape[:5], -1)
    return packed(view).reshape(groups, -1, block, depth)


def _correlate(x: Array, weight: Array, bias: Array | None, window: _Window) -> Array:
    """Channels-last images, by a weight of (groups, outputs, inputs, kernel height, kernel width)."""
    groups, outputs = weight.shape[:2]
    matrices = np.ascontiguousarray(weight.transpose(0, 3, 4, 2, 1)).reshape(groups, 1, -1, outputs)
    height, width = out_size(x.shape[1:3], *window)
    out = np.empty((len(x), height, width, groups * outputs), x.dtype)
    sources, targets = _by_group(x, groups), _by_group(out, groups)
    # As long as an image: NumPy is slow when its inner loop is only as long as the channels.
    shift = None if bias is None else np.repeat(bias.reshape(groups, 1, outputs), height * width, 1)

    def fill(tile: Tile) -> None:
        columns, target = _unfold(sources[tile], window, outputs), targets[tile]
        result = target if groups == 1 else np.empty(target.shape, target.dtype)
        np.matmul(columns, matrices[tile[0]], out=result.reshape(*columns.shape[:3], outputs))
        if shift is not None:
            result += shift[tile[0]].reshape(-1, 1, height, width, outputs)
        if result is not target:
            runs(target)[...] = runs(result)

    spread(fill, _tiles(targets, matrices.shape[2]))
    return out


def _conv2d(
    x: Array, weight: Array, bias: Array | None = None, *, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Array:
    window = _Window(weight.shape[2:], stride, padding, dilation)
    return channels_first(_correlate(channels_last(x), weight.reshape(groups, -1, *weight.shape[1:]), bias, window))


def _parameter_gradients(grad: Array, x: Array, weight: Array, biased: bool, window: _Window) -> tuple[Array, Array]:
    groups, outputs, inputs = weight.shape[:3]
    sources, grads, depth = _by_group(x, groups), _by_group(grad, groups), weight[0, 0].size

    def sum_over(tile: Tile) -> tuple[Array, Array | int]:
        columns = _unfold(sources[tile], window, outputs)
        rows = packed(grads[tile]).reshape(*columns.shape[:3], outputs)
        products = columns.swapaxes(2, 3) @ rows
        return np.add.reduce(products, 1), (np.ones(rows.shape[2], rows.dtype) @ rows).sum(1) if biased else 0

    total, bias = np.zeros((groups, depth, outputs), weight.dtype), np.zeros((groups, outputs), weight.dtype)
    tiles = _tiles(grads, depth)
    for (some, _), (of_weight, of_bias) in zip(tiles, spread(sum_over, tiles), strict=True):
        total[some] += of_weight
        bias[some] += of_bias
    split = total.reshape(groups, *window.kernel, inputs, outputs).transpose(0, 4, 3, 1, 2)
    return np.ascontiguousarray(split).reshape(-1, *weight.shape[2:]), bias.reshape(-1)


def _input_gradient(grad: Array, x: Array, weight: Array, window: _Window) -> Array:
    kernel, stride, padding, dilation = window
    margin = (dilation[0] * (kernel[0] - 1) - padding[0], dilation[1] * (kernel[1] - 1) - padding[1])
    if stride == (1, 1) and min(margin) >= 0:
        # Without a stride this is again a convolution, by the flipped kernel.
        return _correlate(grad, weight.swapaxes(1, 2)[..., ::-1, ::-1], None, window._replace(padding=margin))
    groups, outputs, inputs = weight.shape[:3]
    by_tap = np.ascontiguousarray(weight.transpose(3, 4, 0, 1, 2)).reshape(-1, groups, outputs, inputs)
    out = np.empty(x.shape, x.dtype)
    grads, targets = _by_group(grad, groups), _by_group(out, groups)

    def fill(tile: Tile) -> None:
        part = packed(grads[tile])
        padded = np.zeros((*part.shape[:2], x.shape[1] + 2 * padding[0], x.shape[2] + 2 * padding[1], inputs), x.dtype)
        shares = part.reshape(len(part), -1, outputs) @ by_tap[:, tile[0]]
        for tap, share in zip(taps(windows(padded, kernel, stride, dilation)), shares, strict=True):
            tap += share.reshape(tap.shape)
        targets[tile] = unpad(padded, padding)

    spread(fill, _tiles(grads, weight[0, 0].size))
    return out


def _conv2d_backward(
    grad: Array,
    needs: Sequence[bool],
    out: Array,
    x: Array,
    weight: Array,
    *bias: Array,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Gradients:
    window = _Window(weight.shape[2:], stride, padding, dilation)
    operands = channels_last(grad), channels_last(x), weight.reshape(groups, -1, *weight.shape[1:])
    return [
        channels_first(_input_gradient(*operands, window)) if needs[0] else None,
        *(_parameter_gradients(*operands, bool(bias), window) if any(needs[1:]) else (None, None)),
    ]


register("conv2d", _conv2d, _conv2d_backward)
