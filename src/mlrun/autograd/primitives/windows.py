"""Sliding windows over images.

Images are (N, C, H, W) to the user but are kept channels-last in memory, where a window's rows are contiguous.
NumPy's elementwise ops preserve that order, so it is paid for once, at the first layer.
"""

from collections.abc import Iterator

import numpy as np

from mlrun.autograd.primitives.primitive import Array

Pair = tuple[int, int]


def channels_last(x: Array) -> Array:
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1))


def channels_first(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2)


def pad(x: Array, padding: Pair, fill: float = 0) -> Array:
    """Pads a channels-last batch."""
    if padding == (0, 0):
        return x
    rows, height, width, channels = x.shape
    padded = np.full((rows, height + 2 * padding[0], width + 2 * padding[1], channels), fill, x.dtype)
    unpad(padded, padding)[...] = x
    return padded


def unpad(x: Array, padding: Pair) -> Array:
    return x[:, padding[0] : x.shape[1] - padding[0], padding[1] : x.shape[2] - padding[1]]


def windows(x: Array, kernel: Pair, stride: Pair, dilation: Pair = (1, 1)) -> Array:
    """A view of a padded channels-last batch as (N, out height, out width, kernel height, kernel width, C)."""
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    if spans[0] > x.shape[1] or spans[1] > x.shape[2]:
        raise ValueError(f"a {spans[0]}x{spans[1]} window does not fit in a {x.shape[1]}x{x.shape[2]} image")
    height, width = ((x.shape[axis + 1] - spans[axis]) // stride[axis] + 1 for axis in range(2))
    row, down, across, channel = x.strides
    return np.lib.stride_tricks.as_strided(
        x,
        (len(x), height, width, *kernel, x.shape[3]),
        (row, down * stride[0], across * stride[1], down * dilation[0], across * dilation[1], channel),
    )


def taps(view: Array) -> Iterator[Array]:
    """For each position in the window, row by row, the (N, out height, out width, C) elements there."""
    for down, across in np.ndindex(view.shape[3:5]):
        yield view[:, :, :, down, across]


def chunks(rows: int, bytes_per_row: int) -> Iterator[slice]:
    """Runs of rows whose working set stays in a core's cache."""
    size = max(1, 2**19 // max(1, bytes_per_row))
    return (slice(start, start + size) for start in range(0, rows, size))
