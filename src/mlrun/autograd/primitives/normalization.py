"""Batch and layer normalisation, kept whole because their composed derivatives make many more passes over memory."""

from collections.abc import Sequence

import numpy as np

from mlrun.autograd.primitives.primitive import Array, Gradients, define, register

Kept = tuple[Array, Array]  # the centred input, and one over its standard deviation


def _wide(x: Array) -> Array:
    """(N, C, ...) as (N, positions * C), channels last: NumPy is slow when its inner loop is only C long."""
    return np.ascontiguousarray(np.moveaxis(x, 1, -1)).reshape(len(x), -1)


def _narrow(wide: Array, like: Array) -> Array:
    return np.moveaxis(wide.reshape(len(like), *like.shape[2:], like.shape[1]), -1, 1)


def _per_channel(columns: Array, channels: int) -> Array:
    return columns.reshape(-1, channels).sum(0, dtype=np.float64).astype(columns.dtype)


def _centre(x: Array) -> tuple[Array, Array, Array]:
    wide, channels = _wide(x), x.shape[1]
    count = x.size // channels
    mean = _per_channel(wide.sum(0), channels) / count
    centred = wide - np.tile(mean, count // len(x))
    return centred, mean, _per_channel(np.einsum("ij,ij->j", centred, centred), channels) / count


def _batch_norm(x: Array, weight: Array, bias: Array, eps: float) -> tuple[Array, Kept]:
    centred, _, variance = _centre(x)
    inverse = 1 / np.sqrt(variance + eps)
    positions = centred.shape[1] // len(weight)
    out = centred * np.tile(weight * inverse, positions)
    out += np.tile(bias, positions)
    return _narrow(out, x), (centred, inverse)


def _batch_norm_backward(
    grad: Array, needs: Sequence[bool], kept: Kept, x: Array, weight: Array, bias: Array, eps: float
) -> Gradients:
    centred, inverse = kept
    grad, channels = _wide(grad), len(weight)
    count, positions = x.size // channels, centred.shape[1] // channels
    bias_grad = _per_channel(grad.sum(0), channels)
    weight_grad = _per_channel(np.einsum("ij,ij->j", grad, centred), channels) * inverse
    if not needs[0]:
        return [None, weight_grad, bias_grad]
    x_grad = centred * np.tile(weight_grad * inverse / -count, positions)
    x_grad += grad
    x_grad -= np.tile(bias_grad / count, positions)
    x_grad *= np.tile(weight * inverse, positions)
    return [_narrow(x_grad, x), weight_grad, bias_grad]


def _layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> tuple[Array, Kept]:
    centred = x - x.mean(-1, keepdims=True)
    inverse = 1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps)
    return centred * inverse * weight + bias, (centred, inverse)


def _layer_norm_backward(
    grad: Array, needs: Sequence[bool], kept: Kept, x: Array, weight: Array, bias: Array, eps: float
) -> Gradients:
    centred, inverse = kept
    normal, scaled = centred * inverse, grad * weight
    spread = normal * (scaled * normal).mean(-1, keepdims=True)
    return [(scaled - scaled.mean(-1, keepdims=True) - spread) * inverse, grad * normal, grad]


# By the batch's own mean and biased variance, per channel (axis 1).
register("batch_norm", _batch_norm, _batch_norm_backward, saves=True)
# That mean and variance, as (2, C), for the running statistics. It has no gradient.
define("channel_moments", lambda x: np.stack(_centre(x)[1:]))
# Over the last axis.
register("layer_norm", _layer_norm, _layer_norm_backward, saves=True)
