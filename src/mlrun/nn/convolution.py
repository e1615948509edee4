"""Layers over images, which are (batch, channels, height, width)."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from mlrun.autograd import Tensor
from mlrun.autograd.tensor import as_tensor
from mlrun.nn.dense import Init, check_sizes, operands, weight_and_bias
from mlrun.nn.init import Rng
from mlrun.nn.module import Module

Size = int | Sequence[int]


def _pair(name: str, size: Size, least: int = 1) -> tuple[int, int]:
    sizes = size if isinstance(size, Sequence) else (size, size)
    if len(sizes) != 2 or not all(isinstance(each, int | np.integer) and each >= least for each in sizes):
        raise ValueError(f"{name} must be a whole number of at least {least}, or a pair of them, not {size!r}")
    return int(sizes[0]), int(sizes[1])


class Conv2d(Module):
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
        check_sizes(in_channels, out_channels)
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{groups} groups do not divide {in_channels} and {out_channels} channels")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, int(groups)
        self.kernel_size = _pair("kernel_size", kernel_size)
        self.stride, self.dilation = _pair("stride", stride), _pair("dilation", dilation)
        if isinstance(padding, str):
            reach = [(size - 1) * step for size, step in zip(self.kernel_size, self.dilation, strict=True)]
            if padding != "same" or self.stride != (1, 1) or any(each % 2 for each in reach):
                raise ValueError("padding is a number, or 'same' with an odd kernel and a stride of 1")
            padding = [each // 2 for each in reach]
        self.padding = _pair("padding", padding, least=0)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight, self.bias = weight_and_bias(shape, bias, init, rng)

    def forward(self, x: Any) -> Tensor:
        x, *parameters = operands(x, self.weight, self.bias)
        if x.ndim != 4 or x.shape[1] != self.in_channels:
            raise ValueError(f"Conv2d takes (batch, {self.in_channels}, height, width), but got shape {x.shape}")
        window = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return x._op("conv2d", *parameters, groups=self.groups, **window)


class _Pool2d(Module):
    _primitive: ClassVar[str]

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        self.kernel_size = _pair("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else _pair("stride", stride)
        self.padding = _pair("padding", padding, least=0)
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
