"""Batch, layer, group and RMS normalisation."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

import numpy as np

from mlrun.autograd import Tensor
from mlrun.autograd.context import FLOAT
from mlrun.autograd.tensor import as_tensor, common
from mlrun.nn.dense import check_sizes, operands
from mlrun.nn.init import Rng
from mlrun.nn.module import Module, Parameter

# Set for a row that is left over at the end of a batch. It has no statistics, so BatchNorm uses the running ones.
LEFTOVER_ROW: ContextVar[bool] = ContextVar("leftover_row", default=False)


class _Normalization(Module):
    def __init__(self, shape: tuple[int, ...], eps: float, affine: bool) -> None:
        check_sizes(*shape)
        if not eps >= 0:
            raise ValueError(f"eps must be at least 0, not {eps}")
        self._shape, self.eps = shape, float(eps)
        self.weight = Parameter(np.ones(shape, FLOAT.get())) if affine else None
        self.bias = Parameter(np.zeros(shape, FLOAT.get())) if affine else None

    def _operands(self, x: Any) -> list[Tensor]:
        if self.weight is None:
            return common(as_tensor(x), np.ones(self._shape), np.zeros(self._shape))
        return common(x, self.weight, np.zeros(self._shape) if self.bias is None else self.bias)


class _BatchNorm(_Normalization):
    _ranks: ClassVar[tuple[int, ...]]
    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True, *, rng: Rng = None
    ) -> None:
        super().__init__((num_features,), eps, affine)
        if momentum is None or not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be from 0 to 1, not {momentum}")
        self.num_features, self.momentum = num_features, momentum
        self.register_buffer("running_mean", np.zeros(num_features, FLOAT.get()))
        self.register_buffer("running_var", np.ones(num_features, FLOAT.get()))

    def forward(self, x: Any) -> Tensor:
        x, weight, bias = self._operands(x)
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            axes = " or ".join(map(str, self._ranks))
            raise ValueError(
                f"{type(self).__name__} takes {axes} axes, with {self.num_features} on axis 1, but got shape {x.shape}"
            )
        count = x.size // self.num_features
        if not self.training or (count == 1 and LEFTOVER_ROW.get()):
            scale = weight / (self.running_var + self.eps).sqrt()
            per_channel = (-1, *[1] * (x.ndim - 2))
            return x * scale.reshape(per_channel) + (bias - self.running_mean * scale).reshape(per_channel)
        if count < 2:
            raise ValueError("BatchNorm needs more than one row to train on: raise the batch or microbatch size")
        mean, variance = x.detach()._op("channel_moments")
        keep = 1 - self.momentum
        self.running_mean = self.running_mean * keep + mean * self.momentum
        self.running_var = self.running_var * keep + variance * (self.momentum * count / (count - 1))
        return x._op("batch_norm", weight, bias, eps=self.eps)


class BatchNorm1d(_BatchNorm):
    """For (batch, features) or (batch, features, length)."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """For (batch, channels, height, width)."""

    _ranks = (4,)


class LayerNorm(_Normalization):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        *,
        rng: Rng = None,
    ) -> None:
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        super().__init__(shape, eps, elementwise_affine)

    def forward(self, x: Any) -> Tensor:
        x, weight, bias = self._operands(x)
        if x.shape[-len(self._shape) :] != self._shape:
            raise ValueError(f"LayerNorm takes a shape that ends in {self._shape}, but got {x.shape}")
        rows = x.flatten(-len(self._shape))
        return rows._op("layer_norm", weight.flatten(), bias.flatten(), eps=self.eps).reshape(x.shape)


class RMSNorm(Module):
    """As in torch, `eps` defaults to the dtype's resolution."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        rng: Rng = None,
    ) -> None:
        self._shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        check_sizes(*self._shape)
        if eps is not None and not eps >= 0:
            raise ValueError(f"eps must be at least 0, not {eps}")
        self.eps = eps
        self.weight = Parameter(np.ones(self._shape, FLOAT.get())) if elementwise_affine else None

    def forward(self, x: Any) -> Tensor:
        x, *weight = operands(as_tensor(x).to_float(), self.weight)
        if x.shape[-len(self._shape) :] != self._shape:
            raise ValueError(f"RMSNorm takes a shape that ends in {self._shape}, but got {x.shape}")
        eps = float(np.finfo(x.dtype).eps) if self.eps is None else self.eps
        out = x / (x.square().mean(range(-len(self._shape), 0), keepdims=True) + eps).sqrt()
        return out * weight[0] if weight else out


class GroupNorm(_Normalization):
    """For (batch, channels, ...). Each row's groups of channels are normalised apart."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, rng: Rng = None
    ) -> None:
        super().__init__((num_channels,), eps, affine)
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"{num_groups} groups do not divide {num_channels} channels")
        self.num_groups, self.num_channels = num_groups, num_channels

    def forward(self, x: Any) -> Tensor:
        x, weight, bias = self._operands(x)
        if x.shape[1:2] != self._shape:
            raise ValueError(f"GroupNorm takes (batch, {self.num_channels}, ...), but got shape {x.shape}")
        groups = x.reshape(len(x), self.num_groups, -1)
        groups, ones, zeros = common(groups, np.ones(groups.shape[2]), np.zeros(groups.shape[2]))
        out = groups._op("layer_norm", ones, zeros, eps=self.eps).reshape(x.shape)
        per_channel = (-1, *[1] * (x.ndim - 2))
        return out if self.weight is None else out * weight.reshape(per_channel) + bias.reshape(per_channel)
