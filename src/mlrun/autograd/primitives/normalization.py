"""Batch and layer normalisation, kept whole because their composed derivatives make many more passes over memory."""

from collections.abc import Callable, Sequence

import numpy as np

from mlrun.autograd.primitives.cores import spread
from mlrun.autograd.primitives.primitive import Array, Gradients, define, register
from mlrun.autograd.primitives.windows import chunks

Kept = tuple[Array, Array]  # the centred input, and one over its standard deviation


class _Channels:
    """Arrays shaped as x, (N, C, ...), laid out as (N, positions * C): NumPy is slow when its inner loop is C long."""

    def __init__(self, x: Array) -> None:
        self._shape, self._channels = (len(x), *x.shape[2:], x.shape[1]), x.shape[1]
        self.count = x.size // x.shape[1]  # of the values in a channel
        self.parts = chunks(len(x), x[:1].nbytes)

    def wide(self, x: Array) -> Array:
        return np.ascontiguousarray(x.transpose(0, *range(2, x.ndim), 1)).reshape(len(x), -1)

    def narrow(self, wide: Array) -> Array:
        return wide.reshape(self._shape).transpose(0, -1, *range(1, len(self._shape) - 1))

    def row(self, per_channel: Array) -> Array:
        return per_channel[None].repeat(self.count // self._shape[0], 0).reshape(-1)

    def total(self, column_sums: Callable[[slice], Array]) -> Array:
        """For each channel, over all the chunks."""
        sums = np.concatenate(spread(column_sums, self.parts))
        return sums.reshape(-1, self._channels).sum(0, dtype=np.float64).astype(sums.dtype)


def _centre(x: Array, channels: _Channels) -> tuple[Array, Array, Array]:
    wide = channels.wide(x)
    mean = channels.total(lambda rows: wide[rows].sum(0)) / channels.count
    centred, means = np.empty_like(wide), channels.row(mean)

    def squares(rows: slice) -> Array:
        part = np.subtract(wide[rows], means, out=centred[rows])
        return np.einsum("ij,ij->j", part, part)

    return centred, mean, channels.total(squares) / channels.count


def _batch_norm(x: Array, weight: Array, bias: Array, eps: float) -> tuple[Array, Kept]:
    channels = _Channels(x)
    centred, _, variance = _centre(x, channels)
    inverse = 1 / np.sqrt(variance + eps)
    out, scale, shift = np.empty_like(centred), channels.row(weight * inverse), channels.row(bias)

    def fill(rows: slice) -> None:
        part = np.multiply(centred[rows], scale, out=out[rows])
        part += shift

    spread(fill, channels.parts)
    return channels.narrow(out), (centred, inverse)


def _batch_norm_backward(
    grad: Array, needs: Sequence[bool], kept: Kept, x: Array, weight: Array, bias: Array, eps: float
) -> Gradients:
    (centred, inverse), channels = kept, _Channels(x)
    grad = channels.wide(grad)
    bias_grad = channels.total(lambda rows: grad[rows].sum(0))
    weight_grad = channels.total(lambda rows: np.einsum("ij,ij->j", grad[rows], centred[rows])) * inverse
    if not needs[0]:
        return [None, weight_grad, bias_grad]
    x_grad, scale = np.empty_like(centred), channels.row(weight * inverse)
    slope, shift = channels.row(weight_grad * inverse / -channels.count), channels.row(bias_grad / channels.count)

    def fill(rows: slice) -> None:
        part = np.multiply(centred[rows], slope, out=x_grad[rows])
        part += grad[rows]
        part -= shift
        part *= scale

    spread(fill, channels.parts)
    return [channels.narrow(x_grad), weight_grad, bias_grad]


def _layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> tuple[Array, Kept]:
    centred = x - x.mean(-1, keepdims=True)
    inverse = 1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps)
    return centred * inverse * weight + bias, (centred, inverse)


def _layer_norm_backward(
    grad: Array, needs: Sequence[bool], kept: Kept, x: Array, weight: Array, bias: Array, eps: float
) -> Gradients:
    centred, inverse = kept
    normal, scaled = centred * inverse, grad * weight
    along = normal * (scaled * normal).mean(-1, keepdims=True)
    return [(scaled - scaled.mean(-1, keepdims=True) - along) * inverse, grad * normal, grad]


# By the batch's own mean and biased variance, per channel (axis 1).
register("batch_norm", _batch_norm, _batch_norm_backward, saves=True)
# That mean and variance, as (2, C), for the running statistics. It has no gradient.
define("channel_moments", lambda x: np.stack(_centre(x, _Channels(x))[1:]))
# Over the last axis.
register("layer_norm", _layer_norm, _layer_norm_backward, saves=True)
