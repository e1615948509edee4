"""Layers over features: Linear, Embedding, Dropout and Flatten."""

import math
from typing import Any, Literal

import numpy as np

from mlrun.autograd import Tensor
from mlrun.autograd.tensor import as_tensor, common
from mlrun.nn import init as initial
from mlrun.nn.init import Rng
from mlrun.nn.module import Module, Parameter
from mlrun.nn.random import rand

Init = Literal["he", "xavier", "torch"]


def check_sizes(*sizes: Any) -> None:
    if not sizes or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise ValueError(f"a layer's sizes must be whole numbers above 0, not {sizes}")


def weight_and_bias(shape: tuple[int, ...], bias: bool, init: Init, rng: Rng) -> tuple[Parameter, Parameter | None]:
    """He and Xavier start the bias at zero. "torch" is that library's default: all uniform in 1/sqrt(fan in)."""
    check_sizes(*shape)
    if init == "torch":
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        weight, offsets = initial.uniform(shape, bound, rng), initial.uniform(shape[:1], bound, rng)
    elif init in ("he", "xavier"):
        weight = (initial.he_normal if init == "he" else initial.xavier_uniform)(shape, rng)
        offsets = np.zeros(shape[0], weight.dtype)
    else:
        raise ValueError(f"init must be 'he', 'xavier' or 'torch', not {init!r}")
    return Parameter(weight), Parameter(offsets) if bias else None


def operands(x: Any, *parameters: Tensor | None) -> list[Tensor]:
    return common(x, *(each for each in parameters if each is not None))


class Linear(Module):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, init: Init = "he", rng: Rng = None
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = weight_and_bias((out_features, in_features), bias, init, rng)

    def forward(self, x: Any) -> Tensor:
        x, *parameters = operands(x, self.weight, self.bias)
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ValueError(f"Linear takes {self.in_features} features on the last axis, but got shape {x.shape}")
        return x._op("linear", *parameters)


class Embedding(Module):
    def __init__(self, num_embeddings: int, embedding_dim: int, *, std: float = 1.0, rng: Rng = None) -> None:
        check_sizes(num_embeddings, embedding_dim)
        self.weight = Parameter(initial.normal((num_embeddings, embedding_dim), std, rng))

    def forward(self, indices: Any) -> Tensor:
        return self.weight._op("take", as_tensor(indices)._as_index(len(self.weight)), axis=0)


class Dropout(Module):
    """While training, zeroes each element with probability p and scales the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5, *, rng: Rng = None) -> None:
        if not 0 <= p < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {p}")
        self.p, self._rng = p, rng

    def forward(self, x: Any) -> Tensor:
        x = as_tensor(x).to_float()
        if not self.training or self.p == 0:
            return x
        return x * ((rand(x.shape, self._rng) >= self.p).to(x.dtype) * (1 / (1 - self.p)))


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Any) -> Tensor:
        return as_tensor(x).flatten(self.start_dim, self.end_dim)
