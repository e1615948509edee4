"""Activation functions as modules."""

import math
from typing import Any, Literal

from mlrun.autograd import Tensor, where
from mlrun.autograd.tensor import as_tensor
from mlrun.nn.module import Module


class Identity(Module):
    def forward(self, x: Any) -> Any:
        return x


class ReLU(Module):
    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).relu()


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x)
        return where(x > 0, x, x * self.negative_slope)


class ELU(Module):
    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x)
        # Clipped, because an overflow in the unused branch would still turn the gradient to NaN.
        return where(x > 0, x, (x.clip(max=0).exp() - 1) * self.alpha)


class GELU(Module):
    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
        self.approximate = approximate

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x)
        if self.approximate == "none":
            return x.gelu()
        return x * 0.5 * (1 + ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).tanh())


class SiLU(Module):
    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).sigmoid() * x


class Sigmoid(Module):
    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).sigmoid()


class Tanh(Module):
    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).tanh()


class Softplus(Module):
    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).softplus()


class LogSoftmax(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).log_softmax(self.dim)


class Softmax(Module):
    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).softmax(self.dim)
