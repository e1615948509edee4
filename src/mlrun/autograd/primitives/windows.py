"""Sliding windows over images.

Images are (N, C, H, W) to the user but are kept channels-last in memory, where a window's rows are contiguous.
NumPy's elementwise ops preserve that order, so it is paid for once, at the first layer.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from mlrun.autograd.primitives.primitive import Array

Pair = tuple[int, int]
# Smaller chunks would stay nearer the core, but spend more than that saves on calls and on handing over the GIL.
CHUNK_BYTES = 2**21


def channels_last(x: Array) -> Array:
    """A view."""
    return x.transpose(0, 2, 3, 1)


def channels_first(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2)


def pad(x: Array, padding: Pair, fill: float = 0) -> Array:
    """Pads channels-last images. The result is contiguous."""
    if padding == (0, 0):
        return np.ascontiguousarray(x)
    shape = (*x.shape[:-3], x.shape[-3] + 2 * padding[0], x.shape[-2] + 2 * padding[1], x.shape[-1])
    padded = np.full(shape, fill, x.dtype) if fill else np.zeros(shape, x.dtype)
    unpad(padded, padding)[...] = x
    return padded


def unpad(x: Array, padding: Pair) -> Array:
    return x[..., padding[0] : x.shape[-3] - padding[0], padding[1] : x.shape[-2] - padding[1], :]


@functools.lru_cache(1024)
def out_size(image: Pair, kernel: Pair, stride: Pair, padding: Pair = (0, 0), dilation: Pair = (1, 1)) -> Pair:
    """How many windows fit down and across."""
    height, width = (size + 2 * margin for size, margin in zip(image, padding, strict=True))
    tall, wide = ((size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True))
    if tall > height or wide > width:
        raise ValueError(f"a {tall}x{wide} window does not fit in a {height}x{width} image")
    return (height - tall) // stride[0] + 1, (width - wide) // stride[1] + 1


def windows(x: Array, kernel: Pair, stride: Pair, dilation: Pair = (1, 1)) -> Array:
    """A view of contiguous channels-last images as (..., out height, out width, kernel height, kernel width, C)."""
    *leading, down, across, channel = x.strides
    shape = (*x.shape[:-3], *out_size(x.shape[-3:-1], kernel, stride, (0, 0), dilation), *kernel, x.shape[-1])
    strides = (*leading, down * stride[0], across * stride[1], down * dilation[0], across * dilation[1], channel)
    return np.ndarray(shape, x.dtype, x, 0, strides)


def taps(view: Array) -> Iterator[Array]:
    """For each position in the window, row by row, the (..., out height, out width, C) elements there."""
    return (view[..., down, across, :] for down in range(view.shape[-3]) for across in range(view.shape[-2]))


def runs(x: Array) -> Array:
    """A view in which the contiguous last axis is one element. NumPy copies short runs twice as fast that way."""
    return x.view(f"V{x.shape[-1] * x.itemsize}")


def packed(view: Array) -> Array:
    """np.ascontiguousarray, for a view whose last axis may be short."""
    if view.strides[-1] != view.itemsize or view.flags.c_contiguous:
        return np.ascontiguousarray(view)
    return runs(view).copy().view(view.dtype)


def chunks(rows: int, bytes_per_row: int, least_bytes: int = 0) -> list[slice]:
    """Runs of rows whose working set stays in the cache. A power of two of them shares out evenly among threads."""
    count = 2 ** round(math.log2(max(1, rows * bytes_per_row / max(CHUNK_BYTES, least_bytes))))
    size = max(1, -(-rows // count))
    return [slice(start, start + size) for start in range(0, rows, size)]
