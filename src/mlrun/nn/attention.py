"""Multi-head attention."""

import math
from typing import Any

import numpy as np

from mlrun.autograd import Tensor, concat
from mlrun.autograd.tensor import as_tensor
from mlrun.nn.dense import Dropout, Init, Linear
from mlrun.nn.init import Rng
from mlrun.nn.module import Module


class MultiheadAttention(Module):
    """Attention over (batch, length, features). With `causal`, no position sees a later one.

    With `rotary`, queries and keys are turned by their positions, pairing each head's two halves as Llama does.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        causal: bool = False,
        rotary: bool = False,
        rotary_base: float = 10_000.0,
        init: Init = "xavier",
        rng: Rng = None,
    ) -> None:
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"{num_heads} heads do not divide {embed_dim} features")
        if rotary and (embed_dim // num_heads % 2 or not rotary_base > 0):
            raise ValueError("rotary positions need an even number of features in a head, and a rotary_base above 0")
        self.num_heads, self.causal, self.rotary, self.rotary_base = num_heads, causal, rotary, rotary_base
        self.query = Linear(embed_dim, embed_dim, bias, init=init, rng=rng)
        # Softmax cancels a bias on the keys. Its gradient would be pure rounding, which Adam amplifies.
        self.key = Linear(kdim or embed_dim, embed_dim, bias=False, init=init, rng=rng)
        self.value = Linear(vdim or embed_dim, embed_dim, bias, init=init, rng=rng)
        self.out = Linear(embed_dim, embed_dim, bias, init=init, rng=rng)
        self.dropout = Dropout(dropout, rng=rng)

    def forward(self, x: Any, key: Any = None, value: Any = None, mask: Any = None) -> Tensor:
        """`key` defaults to x, and `value` to `key`. `mask` is true for the keys that may be seen.

        It has shape (batch, keys), (batch, queries, keys) or (batch, heads, queries, keys).
        """
        key = x if key is None else key
        value = key if value is None else value
        if not x.ndim == key.ndim == value.ndim == 3 or key.shape[:2] != value.shape[:2] or len(key) != len(x):
            shapes = " and ".join(map(str, dict.fromkeys(each.shape for each in (x, key, value))))
            raise ValueError(
                f"MultiheadAttention takes (batch, length, features), with a value for each key, but got {shapes}"
            )
        query, key, value = (
            project(each).reshape(*each.shape[:2], self.num_heads, -1).swapaxes(1, 2)
            for project, each in ((self.query, x), (self.key, key), (self.value, value))
        )
        if self.rotary:
            query, key = _rotated(query, self.rotary_base), _rotated(key, self.rotary_base)
        scores = (query * (1 / math.sqrt(key.shape[-1]))) @ key.swapaxes(-1, -2)
        mixed = self.dropout(self._weights(scores, mask)) @ value
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))

    def _weights(self, scores: Tensor, mask: Any) -> Tensor:
        if mask is None:
            return (scores + np.triu(np.full(scores.shape[2:], -np.inf), 1) if self.causal else scores).softmax()
        seen = _for_scores(as_mask(mask), scores.shape)
        if self.causal:
            seen = seen & np.tril(np.ones(scores.shape[2:], bool))
        # A query that sees no key takes nothing, where a softmax over none would be NaN.
        sees_any = seen.to(scores.dtype).sum(-1, keepdims=True) > 0
        return scores.masked_fill(~seen & sees_any, -np.inf).softmax() * sees_any.to(scores.dtype)


def as_mask(mask: Any) -> Tensor:
    tensor = as_tensor(mask)
    if tensor.dtype.kind == "f":  # it might be one that is added to the scores, where 0 means the opposite
        raise TypeError("a mask holds booleans or whole numbers, and is true where there is no padding. Use mask > 0.")
    return tensor if tensor.dtype.kind == "b" else tensor != 0


def _for_scores(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    wide = mask.reshape(len(mask), *[1] * (4 - mask.ndim), *mask.shape[1:]) if mask.ndim in (2, 3, 4) else None
    if (
        wide is None
        or wide.shape[3] != shape[3]
        or any(a not in (1, b) for a, b in zip(wide.shape, shape, strict=True))
    ):
        rows, _, queries, keys = shape
        raise ValueError(f"mask must have shape {(rows, keys)}, {(rows, queries, keys)} or {shape}, not {mask.shape}")
    return wide


def _rotated(x: Tensor, base: float) -> Tensor:
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = np.outer(np.arange(length), base ** (-np.arange(half) / half))
    cos, sin, (first, second) = np.cos(angles), np.sin(angles), x.chunk(2, -1)
    return concat([first * cos - second * sin, second * cos + first * sin], -1)
