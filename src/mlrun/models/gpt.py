"""`gpt`: a small decoder-only transformer that predicts the next token at every position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.errors import InputError
from mlrun.models.builtin import ModelSettings, Width
from mlrun.settings import Fraction, Range, SettingError

_NEEDS_TEXT = "model=gpt needs a sequence of token numbers as each input. Use data=text, or another model."


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, causal=True, init="torch")
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width, init="torch"), nn.GELU(), nn.Linear(4 * width, width, init="torch")
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class _Transformer(nn.Module):
    def __init__(self, settings: "GPT", context: int, vocabulary: int) -> None:
        width = settings.width
        self.tokens, self.positions = nn.Embedding(vocabulary, width, std=0.1), nn.Embedding(context, width, std=0.1)
        self.blocks = nn.Sequential(*(_Block(width, settings.heads, settings.dropout) for _ in range(settings.layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, init="torch")

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype.kind == "f":
            raise InputError(_NEEDS_TEXT)
        return self.head(self.norm(self.blocks(self.tokens(x) + self.positions.weight[: x.shape[1]])))


@dataclass(frozen=True, kw_only=True)
class GPT(ModelSettings):
    name = "gpt"
    width: Width = 64
    """Features for each token."""
    layers: Annotated[int, Range(at_least=1, at_most=100)] = 2
    """Transformer blocks."""
    heads: Width = 4
    """Attention heads in each block."""
    dropout: Fraction = 0.0
    """On what attention and the MLP add to the residual stream."""

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise SettingError("heads", f"is {self.heads}, which must divide model.width, {self.width}.")

    def build(self, input_shape: Sequence[int], num_outputs: int) -> nn.Module:
        if len(input_shape) != 1:
            raise InputError(_NEEDS_TEXT)
        return _Transformer(self, input_shape[0], num_outputs)
