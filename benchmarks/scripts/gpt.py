"""A GPT in plain torch, and random tokens for it."""

import torch
from torch import nn
from torch.nn import functional

SIZES = {"10M": (384, 5, 4096), "25M": (512, 7, 6000), "100M": (768, 12, 20_000)}  # width, layers and vocabulary


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    """If `frozen`, about 1% is trained: the vectors of every layer, and one matrix."""

    def __init__(self, size: str, frozen: bool = False) -> None:
        super().__init__()
        width, layers, vocabulary = SIZES[size]
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(128, width)
        self.blocks, self.norm = nn.Sequential(*(Block(width) for _ in range(layers))), nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        for parameter in self.parameters():
            parameter.requires_grad_(not frozen or parameter.ndim == 1 or parameter is self.blocks[-1].out.weight)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.places.weight[: ids.shape[1]]
        return functional.linear(self.norm(self.blocks(x)), self.tokens.weight)


def tokens(size: str, rows: int, length: int, scored: int) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    generator, splits = torch.Generator().manual_seed(0), {}
    for split, count in (("train", rows), ("val", scored), ("test", scored)):
        ids = torch.randint(SIZES[size][2], (count, length + 1), generator=generator)
        splits[split] = ids[:, :-1], ids[:, 1:]
    return splits
