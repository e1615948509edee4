"""Multi-head self-attention."""

import math
from typing import Any

import numpy as np

from mlrun.autograd import Tensor
from mlrun.nn.dense import Dropout, Init, Linear
from mlrun.nn.init import Rng
from mlrun.nn.module import Module


class MultiheadAttention(Module):
    """Self-attention over (batch, length, features). With `causal`, no position sees a later one."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        causal: bool = False,
        init: Init = "xavier",
        rng: Rng = None,
    ) -> None:
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"{num_heads} heads do not divide {embed_dim} features")
        self.num_heads, self.causal = num_heads, causal
        self.query = Linear(embed_dim, embed_dim, bias, init=init, rng=rng)
        # Softmax cancels a bias on the keys. Its gradient would be pure rounding, which Adam amplifies.
        self.key = Linear(embed_dim, embed_dim, bias=False, init=init, rng=rng)
        self.value = Linear(embed_dim, embed_dim, bias, init=init, rng=rng)
        self.out = Linear(embed_dim, embed_dim, bias, init=init, rng=rng)
        self.dropout = Dropout(dropout, rng=rng)

    def forward(self, x: Any) -> Tensor:
        if x.ndim != 3:
            raise ValueError(f"MultiheadAttention takes (batch, length, features), but got shape {x.shape}")
        rows, length, _ = x.shape
        query, key, value = (
            project(x).reshape(rows, length, self.num_heads, -1).swapaxes(1, 2)
            for project in (self.query, self.key, self.value)
        )
        scores = (query * (1 / math.sqrt(key.shape[-1]))) @ key.swapaxes(-1, -2)
        if self.causal:
            scores = scores + np.triu(np.full((length, length), -np.inf), 1)
        mixed = self.dropout(scores.softmax()) @ value
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))
