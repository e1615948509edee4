"""Layers over images, which are (batch, channels, height, width), and over (batch, channels, length)."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from mlrun.autograd import Tensor, concat
from mlrun.autograd.tensor import as_tensor
from mlrun.nn import init as initial
from mlrun.nn.dense import Init, check_sizes, operands, weight_and_bias
from mlrun.nn.init import Rng
from mlrun.nn.module import Module, Parameter

Size = int | Sequence[int]
_NUMPYS_PADDING: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _sizes(name: str, size: Size, axes: int = 2, least: int = 1) -> tuple[int, ...]:
    sizes = size if isinstance(size, Sequence) else (size,) * axes
    if len(sizes) != axes or not all(isinstance(each, int | np.integer) and each >= least for each in sizes):
        or_pair = ", or a pair of them" if axes == 2 else ""
        raise ValueError(f"{name} must be a whole number of at least {least}{or_pair}, not {size!r}")
    return tuple(map(int, sizes))


class _Convolution(Module):
    _axes: ClassVar[tuple[str, ...]] = ("height", "width")
    weight: Parameter
    bias: Parameter | None

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size, stride: Size, dilation: Size, groups: int
    ) -> None:
        check_sizes(in_channels, out_channels)
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{groups} groups do not divide {in_channels} and {out_channels} channels")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, int(groups)
        axes = len(self._axes)
        self.kernel_size = _sizes("kernel_size", kernel_size, axes)
        self.stride, self.dilation = _sizes("stride", stride, axes), _sizes("dilation", dilation, axes)

    def _operands(self, x: Any) -> list[Tensor]:
        x, *parameters = operands(x, self.weight, self.bias)
        if x.ndim != 2 + len(self._axes) or x.shape[1] != self.in_channels:
            wanted = f"(batch, {self.in_channels}, {', '.join(self._axes)})"
            raise ValueError(f"{type(self).__name__} takes {wanted}, but got shape {x.shape}")
        return [x, *parameters]


class Conv1d(_Convolution):
    _axes = ("length",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | Literal["same", "valid"] = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        *,
        init: Init = "he",
        rng: Rng = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode not in ("zeros", *_NUMPYS_PADDING):
            raise ValueError(f"padding_mode must be zeros, reflect, replicate or circular, not {padding_mode!r}")
        self.padding_mode = padding_mode
        if isinstance(padding, str):
            if padding != "valid" and (padding != "same" or self.stride != (1,)):
                raise ValueError("padding is a number, 'valid', or 'same' with a stride of 1")
            reach = (self.kernel_size[0] - 1) * self.dilation[0] if padding == "same" else 0
        else:
            padding = _sizes("padding", padding, axes=1, least=0)
            reach = 2 * padding[0]
        self.padding, self._margins = padding, (reach // 2, reach - reach // 2)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight, self.bias = weight_and_bias(shape, bias, init, rng)

    def forward(self, x: Any) -> Tensor:
        x, weight, *bias = self._operands(x)
        left, right = self._margins
        if self.padding_mode != "zeros":
            places = np.pad(np.arange(x.shape[2]), self._margins, _NUMPYS_PADDING[self.padding_mode])
            x, left, right = x._op("take", Tensor(places), axis=2), 0, 0
        window = {"stride": (1, *self.stride), "padding": (0, right), "dilation": (1, *self.dilation)}
        out = x.unsqueeze(2)._op("conv2d", weight.unsqueeze(2), *bias, groups=self.groups, **window)
        return out[:, :, 0, right - left :]  # an even kernel's 'same' has one zero fewer on the left


class Conv2d(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | Literal["same"] = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        init: Init = "he",
        rng: Rng = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if isinstance(padding, str):
            reach = [(size - 1) * step for size, step in zip(self.kernel_size, self.dilation, strict=True)]
            if padding != "same" or self.stride != (1, 1) or any(each % 2 for each in reach):
                raise ValueError("padding is a number, or 'same' with an odd kernel and a stride of 1")
            padding = [each // 2 for each in reach]
        self.padding = _sizes("padding", padding, least=0)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight, self.bias = weight_and_bias(shape, bias, init, rng)

    def forward(self, x: Any) -> Tensor:
        x, *parameters = self._operands(x)
        window = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return x._op("conv2d", *parameters, groups=self.groups, **window)


class ConvTranspose2d(_Convolution):
    """One convolution gives each place within a stride as a channel, so no zeros are put between the pixels."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        *,
        init: Init = "he",
        rng: Rng = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        self.padding = _sizes("padding", padding, least=0)
        self.output_padding = _sizes("output_padding", output_padding, least=0)
        if any(
            extra >= max(steps) for extra, *steps in zip(self.output_padding, self.stride, self.dilation, strict=True)
        ):
            raise ValueError(f"output_padding {output_padding} must be less than the stride or the dilation")
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        if init == "torch":  # which takes the second axis for the inputs here too
            bound = 1 / math.sqrt(math.prod(shape[1:]))
            weight = initial.uniform(shape, bound, rng)
            offsets = Parameter(initial.uniform((out_channels,), bound, rng)) if bias else None
        else:
            drawn, offsets = weight_and_bias((out_channels, in_channels // groups, *shape[2:]), bias, init, rng)
            # An output meets only one weight in each stride.
            weight = drawn.data.reshape(shape) * math.sqrt(math.prod(self.stride))
        self.weight, self.bias = Parameter(weight), offsets

    def forward(self, x: Any) -> Tensor:
        x, weight, *bias = self._operands(x)
        (down, across), taps, kept = self.stride, [], []
        for axis in (0, 1):
            stride, margin = self.stride[axis], self.padding[axis]
            span, beyond = (self.kernel_size[axis] - 1) * self.dilation[axis] + 1, self.output_padding[axis] - margin
            taps.append(math.ceil((span + max(beyond, 0)) / stride))
            kept.append(slice(margin, (x.shape[2 + axis] - 1) * stride + span + beyond))
            if kept[-1].stop <= margin:
                raise ValueError(f"padding {self.padding} leaves no output for an input of shape {x.shape}")
            weight = _by_phase(weight, 2 + axis, stride, self.dilation[axis], taps[-1])
        inputs = self.in_channels // self.groups
        weight = weight.reshape(self.groups, inputs, -1, down, taps[0], across, taps[1]).permute(0, 2, 3, 5, 1, 4, 6)
        window = {"stride": (1, 1), "padding": (taps[0] - 1, taps[1] - 1), "dilation": (1, 1)}
        out = x._op("conv2d", weight.reshape(-1, inputs, *taps), groups=self.groups, **window)
        rows, _, height, width = out.shape
        out = out.reshape(rows, -1, down, across, height, width).permute(0, 1, 4, 2, 5, 3)
        out = out.reshape(rows, -1, height * down, width * across)[..., *kept]
        return out + bias[0].reshape(-1, 1, 1) if bias else out


def _by_phase(weight: Tensor, axis: int, stride: int, dilation: int, taps: int) -> Tensor:
    """A kernel's axis as `taps` weights, last first, for each place within a stride. Zeros fill the gaps."""
    parts = weight.chunk(weight.shape[axis], axis)
    by_offset, zeros = {index * dilation: part for index, part in enumerate(parts)}, np.zeros(parts[0].shape)
    offsets = (tap * stride + phase for phase in range(stride) for tap in reversed(range(taps)))
    return concat([by_offset.get(offset, zeros) for offset in offsets], axis)


class _Pool2d(Module):
    _primitive: ClassVar[str]

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        self.kernel_size = _sizes("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else _sizes("stride", stride)
        self.padding = _sizes("padding", padding, least=0)
        if any(2 * margin > size for margin, size in zip(self.padding, self.kernel_size, strict=True)):
            raise ValueError(f"padding {padding} is more than half of the kernel {kernel_size}")

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x).to_float()
        if x.ndim != 4:
            raise ValueError(f"{type(self).__name__} takes (batch, channels, height, width), but got shape {x.shape}")
        return x._op(self._primitive, kernel=self.kernel_size, stride=self.stride, padding=self.padding)


class MaxPool2d(_Pool2d):
    """Of tied maxima, the first in the window takes the gradient."""

    _primitive = "max_pool2d"


class AvgPool2d(_Pool2d):
    """Padding counts as zeros in the average."""

    _primitive = "avg_pool2d"
