"""Ordinary torch models, losses and data, which a plain loop can train as well as mlrun."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, LENGTH, RARE = 7, 6, 13


def tokens(rows, seed):
    """Rows of unequal length, padded with -100. Rows 2 and 3 have no label at all."""
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randint(VOCABULARY, (2, rows, LENGTH), generator=generator)
    y[torch.arange(LENGTH) >= torch.randint(2, LENGTH + 1, (rows, 1), generator=generator)] = -100
    y[2:4] = -100
    return x, y


def data():
    return {"train": tokens(21, 0), "val": tokens(11, 1)}


class Experts(nn.Module):
    """Each expert takes the rows that begin with its token, so many batches leave one without a gradient."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.never = nn.Linear(4, 4)

    def forward(self, h, x):
        out = h.clone()
        for token, expert in enumerate(self.experts):
            if (rows := x[:, 0] == token).any():
                out[rows] = expert(h[rows])
        return out


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(LENGTH, 2), torch.arange(LENGTH * 2.0).view(-1, 2)))
        self.gain = nn.Parameter(torch.randn(2, dtype=torch.complex64))

    def forward(self, h, x):
        return torch.view_as_real(torch.view_as_complex(h.unflatten(-1, (2, 2))) * self.turns * self.gain).flatten(-2)


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = nn.Sequential(nn.BatchNorm1d(LENGTH), nn.Dropout(0.5)).requires_grad_(False).eval()
        self.table = nn.Embedding(VOCABULARY, 4).requires_grad_(False).bfloat16()

    def forward(self, h, x):
        return self.part(h) + self.table(x).to(h.dtype)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))

    def forward(self, h, x):
        return self.layer(h)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = nn.GRU(4, 4, batch_first=True), nn.LayerNorm(4)

    def forward(self, h, x):
        return self.norm(self.cell(h)[0])


class Thawing(nn.Linear):
    """Frozen from its first training batch to its fifth, or from when it was built."""

    def __init__(self, built_frozen=False):
        super().__init__(4, 4)
        self.requires_grad_(not built_frozen)
        self.seen = 0

    def forward(self, h, x):
        self.seen += self.training
        if self.training and self.seen in (1, 5):
            self.requires_grad_(self.seen == 5)
        return super().forward(h)


BLOCKS = {each.__name__: each for each in (Experts, Rotary, Frozen, Spectral, Recurrent)}
THAWING = {"Thawing": Thawing, "BuiltFrozen": lambda: Thawing(True)}
WEIGHTS = [0.5, 1, 2, 0, 4, 1, 9]


class Tagger(nn.Module):
    def __init__(self, blocks=(), loss=None, sparse=False):
        super().__init__()
        self.embedding, self.out = nn.Embedding(VOCABULARY, 4, sparse=sparse), nn.Linear(4, VOCABULARY)
        self.blocks, self.loss = nn.ModuleList({**BLOCKS, **THAWING}[name]() for name in blocks), loss

    def forward(self, x, y=None):
        h = self.embedding(x)
        for block in self.blocks:
            h = block(h, x)
        return self.out(h) if y is None else globals()[self.loss](self.out(h), y)


def mean(logits, y):
    return functional.cross_entropy(logits.flatten(0, 1), y.flatten())


def weighted(logits, y):
    weight = torch.tensor(WEIGHTS, dtype=logits.dtype, device=logits.device)
    return functional.cross_entropy(logits.transpose(1, 2), y, weight, label_smoothing=0.1)


def shifted(logits, y):
    return functional.nll_loss(logits[:, :-1].log_softmax(-1).flatten(0, 1), y[:, 1:].flatten())


def masked(logits, y):
    mask = y > 1
    return 2 * ((logits[..., 0] - y).square() * mask).sum() / mask.sum()


def selected(logits, y):
    return functional.mse_loss(logits[y > 1][:, 0], y[y > 1].to(logits.dtype)) / 3


def clamped(logits, y):
    return ((logits[..., 0] - y).square() * (y > 1)).sum() / (y > 1).sum().clamp(min=1)


def reciprocal(logits, y):
    return ((logits[..., 0] - y).square() * (y > 1)).sum() * (1 / (y > 1).sum().to(logits.dtype))


def not_nan(logits, y):
    return (logits[..., 0].square() + torch.where(y > 1, 0, torch.nan)).nanmean()


def two_heads(logits, y):
    return mean(logits, y) + 1e-3 * functional.cross_entropy(logits[:, 0], y[:, 0].clamp(min=0))


def rarely_two(logits, y):
    """The two counts differ only in the row whose tokens are RARE, which the launch does not look at."""
    first = y[:, 0].clamp(min=0)
    second = first.masked_fill((y == data()["train"][1][RARE]).all(1), -100)
    return functional.cross_entropy(logits[:, 0], first) + functional.cross_entropy(logits[:, 1], second)


def root(logits, y):
    return functional.mse_loss(logits[:, 0, 0], y[:, 0].clamp(min=0).to(logits.dtype)).sqrt()


def per_token(logits, y):
    return functional.cross_entropy(logits.transpose(1, 2), y, reduction="none")


def stated(logits, y):
    odd = logits[y % 2 == 1].logsumexp(-1)
    return {"loss": odd.sum() * (1 / max(len(odd), 1)), "loss_count": len(odd)}


def two_means(logits, y):
    return mean(logits, y) + 5 * logits[:, 0].square().mean()


def hidden_count(logits, y):
    counts = torch.arange(1, VOCABULARY + 1)[y[:, 0].clamp(min=0)].to(logits.dtype)
    return logits[:, 0, 0].square() @ functional.normalize(counts, p=1, dim=0)


def contrastive(logits, y):
    return functional.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(y)))
