"""Max and average pooling over images."""

import functools

import numpy as np

from mlrun.autograd.primitives.primitive import Array, bits, define, masked
from mlrun.autograd.primitives.windows import Pair, channels_first, channels_last, chunks, pad, taps, unpad, windows


def _max_pool(x: Array, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    view = windows(pad(channels_last(x), padding, -np.inf), kernel, stride)
    # Down first: that pass runs along whole window rows.
    columns = functools.reduce(np.maximum, (view[:, :, :, down] for down in range(kernel[0])))
    out = functools.reduce(np.maximum, (columns[:, :, :, across] for across in range(kernel[1])))
    return channels_first(np.ascontiguousarray(out))


def _max_pool_derivative(grad: Array, out: Array, x: Array, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    """The first maximum of a window, row by row, takes its whole gradient, as in torch."""
    padded = pad(channels_last(x), padding, -np.inf)
    whole = np.zeros_like(padded)
    grad, out = channels_last(grad), channels_last(out)
    sources, targets = windows(padded, kernel, stride), windows(whole, kernel, stride)
    overlap = stride[0] < kernel[0] or stride[1] < kernel[1]
    for rows in chunks(len(x), 2 * padded[:1].nbytes):
        unspent = grad[rows].copy()
        for source, target in zip(taps(sources[rows]), taps(targets[rows]), strict=True):
            share = masked(unspent, np.ascontiguousarray(source) == out[rows])
            bits(unspent)[...] -= bits(share)
            target[...] = target + share if overlap else share
    return channels_first(unpad(whole, padding))


def _average_pool(x: Array, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    """Padding counts towards the divisor, as in torch."""
    total = functools.reduce(np.add, taps(windows(pad(channels_last(x), padding), kernel, stride)))
    return channels_first(total / (kernel[0] * kernel[1]))


def _average_pool_derivative(grad: Array, out: Array, x: Array, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    whole = np.zeros((len(x), x.shape[2] + 2 * padding[0], x.shape[3] + 2 * padding[1], x.shape[1]), x.dtype)
    share = channels_last(grad) / (kernel[0] * kernel[1])
    for target in taps(windows(whole, kernel, stride)):
        target += share
    return channels_first(unpad(whole, padding))


define("max_pool2d", _max_pool, _max_pool_derivative)
define("avg_pool2d", _average_pool, _average_pool_derivative)
