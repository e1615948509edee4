"""A model written with mlrun.nn, which every engine can train."""

import math

from mlrun import nn


class GatedBlock(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.value, self.gate = nn.Linear(width, width, init="torch"), nn.Linear(width, width, init="torch")

    def forward(self, x):
        normal = self.norm(x)
        return x + self.dropout(self.value(normal) * self.gate(normal).sigmoid())


class GatedNet(nn.Module):
    def __init__(self, input_shape, classes, width=64, depth=2, dropout=0.1):
        super().__init__()
        self.embed = nn.Linear(math.prod(input_shape), width, init="torch")
        self.blocks = nn.Sequential(*(GatedBlock(width, dropout) for _ in range(depth)))
        self.head = nn.Linear(width, classes, init="torch")

    def forward(self, x):
        return self.head(self.blocks(self.embed(x.flatten(1))))
