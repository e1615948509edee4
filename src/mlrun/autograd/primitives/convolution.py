"""Two-dimensional convolution as matrix products over unfolded windows (im2col)."""

from collections.abc import Sequence

import numpy as np

from mlrun.autograd.primitives.primitive import Array, Gradients, register
from mlrun.autograd.primitives.windows import Pair, channels_first, channels_last, chunks, pad, taps, unpad, windows


def _unfold(view: Array, groups: int) -> Array:
    """Copies windows into (groups, positions, kernel height * kernel width * channels of a group)."""
    split = view.reshape(*view.shape[:5], groups, -1)
    positions = view.shape[0] * view.shape[1] * view.shape[2]
    # Copy along whichever is longer: a window's row or, with few channels, an image's row.
    if split.shape[-1] >= 4:
        return split.transpose(5, 0, 1, 2, 3, 4, 6).reshape(groups, positions, -1)
    return split.transpose(5, 3, 4, 6, 0, 1, 2).reshape(groups, -1, positions).swapaxes(1, 2)


def _by_group(images: Array, groups: int) -> Array:
    """A view of contiguous channels-last images as (groups, positions, channels of a group)."""
    return images.reshape(-1, groups, images.shape[-1] // groups).swapaxes(0, 1)


def _matrices(weight: Array, groups: int) -> Array:
    """The weight as (groups, kernel height * kernel width * inputs of a group, outputs of a group)."""
    split = weight.reshape(groups, -1, *weight.shape[1:])
    return np.ascontiguousarray(split.transpose(0, 3, 4, 2, 1)).reshape(groups, -1, split.shape[1])


def _correlate(view: Array, weight: Array, groups: int) -> Array:
    matrices = _matrices(weight, groups)
    out = np.empty((*view.shape[:3], len(weight)), view.dtype)
    for rows in chunks(len(view), view[:1].nbytes):
        np.matmul(_unfold(view[rows], groups), matrices, out=_by_group(out[rows], groups))
    return out


def _conv2d(
    x: Array, weight: Array, bias: Array | None = None, *, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> tuple[Array, Array]:
    view = windows(pad(channels_last(x), padding), (weight.shape[2], weight.shape[3]), stride, dilation)
    out = _correlate(view, weight, groups)
    if bias is not None:
        out.reshape(-1, out.shape[2] * len(bias))[...] += np.tile(bias, out.shape[2])
    return channels_first(out), view


def _weight_gradient(grad: Array, view: Array, weight: Array, groups: int) -> Array:
    total = np.zeros((groups, weight[0].size, len(weight) // groups), weight.dtype)
    for rows in chunks(len(view), view[:1].nbytes):
        total += _unfold(view[rows], groups).swapaxes(1, 2) @ _by_group(grad[rows], groups)
    split = total.reshape(groups, *weight.shape[2:], weight.shape[1], -1)
    return np.ascontiguousarray(split.transpose(0, 4, 3, 1, 2)).reshape(weight.shape)


def _input_gradient(
    grad: Array, x: Array, weight: Array, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Array:
    kernel = (weight.shape[2], weight.shape[3])
    margin = (dilation[0] * (kernel[0] - 1) - padding[0], dilation[1] * (kernel[1] - 1) - padding[1])
    split = weight.reshape(groups, -1, *weight.shape[1:])
    if stride == (1, 1) and min(margin) >= 0:
        # Without a stride this is again a convolution, by the flipped kernel.
        flipped = split.swapaxes(1, 2)[..., ::-1, ::-1].reshape(x.shape[1], -1, *kernel)
        return _correlate(windows(pad(grad, margin), kernel, stride, dilation), flipped, groups)
    padded = np.zeros((len(x), x.shape[2] + 2 * padding[0], x.shape[3] + 2 * padding[1], x.shape[1]), x.dtype)
    by_tap = np.ascontiguousarray(split.transpose(3, 4, 0, 1, 2)).reshape(-1, *split.shape[:3])
    for tap, matrices in zip(taps(windows(padded, kernel, stride, dilation)), by_tap, strict=True):
        tap += (_by_group(grad, groups) @ matrices).swapaxes(0, 1).reshape(tap.shape)
    return unpad(padded, padding)


def _conv2d_backward(
    grad: Array,
    needs: Sequence[bool],
    view: Array,
    x: Array,
    weight: Array,
    *bias: Array,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
) -> Gradients:
    grad = channels_last(grad)
    return [
        channels_first(_input_gradient(grad, x, weight, stride, padding, dilation, groups)) if needs[0] else None,
        _weight_gradient(grad, view, weight, groups) if needs[1] else None,
        grad.sum(0).sum(0).sum(0) if bias and needs[2] else None,
    ]


register("conv2d", _conv2d, _conv2d_backward, saves=True)
