"""Rows of unequal length, whose class is their last token, and portable models for them."""

import numpy as np

from mlrun import nn


def rows(width=8, filler=0):
    """Padding holds `filler`, which is a token like any other, so only the mask tells where a row ends."""
    generator = np.random.default_rng(0)
    tokens, lengths = generator.integers(4, size=(640, 8)), generator.integers(1, 9, 640)
    mask = np.arange(width) < lengths[:, None]
    tokens = np.where(mask, np.pad(tokens, [(0, 0), (0, width - 8)]), filler)
    y = tokens[np.arange(640), lengths - 1]
    parts = {"train": slice(512), "val": slice(512, None)}
    return {name: ({"tokens": tokens[part], "mask": mask[part]}, y[part]) for name, part in parts.items()}


class Recurrent(nn.Module):
    def __init__(self):
        self.embed, self.lstm, self.head = nn.Embedding(4, 8), nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, tokens, mask):
        _, (h, _) = self.lstm(self.embed(tokens), lengths=mask.sum(1))
        return self.head(h[-1])


class Transformer(nn.Module):
    def __init__(self):
        self.embed, self.norm, self.head = nn.Embedding(4, 16), nn.RMSNorm(16), nn.Linear(16, 4)
        self.attention, self.pool = nn.MultiheadAttention(16, 2, rotary=True), nn.MultiheadAttention(16, 2)
        self.mlp = nn.Sequential(nn.RMSNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.query = nn.Parameter(nn.init.normal((1, 1, 16)))

    def forward(self, tokens, mask):
        x = self.embed(tokens)
        x = x + self.attention(self.norm(x), mask=mask)
        x = x + self.mlp(x)
        return self.head(self.pool(self.query.broadcast_to(len(x), 1, 16), x, mask=mask)[:, 0])


class Everything(Transformer):
    def __init__(self):
        super().__init__()
        self.recurrent, self.gru = Recurrent(), nn.GRU(16, 2, 2, dropout=0.1, bidirectional=True)
        self.conv, self.groups = nn.Conv1d(16, 4, 2, padding="same", padding_mode="circular"), nn.GroupNorm(2, 4)
        self.up = nn.ConvTranspose2d(4, 4, 3, 2, 1, 1)

    def forward(self, tokens, mask):
        x = self.embed(tokens)
        image = self.up(self.groups(self.conv(x.swapaxes(1, 2))).reshape(len(x), 4, 2, -1))
        last = self.gru(x.swapaxes(0, 1), mask=mask)[0].mean(0)
        return super().forward(tokens, mask) + self.recurrent(tokens, mask) + image.tanh().mean((2, 3)) + last
