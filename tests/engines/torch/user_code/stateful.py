"""Modules that keep state between batches, and loaders with settings of their own."""

import os
import signal

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, default_collate


def counting(rows=16):
    x = torch.arange(float(rows))[:, None].repeat(1, 4)
    return {split: (x, torch.arange(rows) % 3) for split in ("train", "val", "test")}


class Queue(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("queue", torch.full((16,), -1.0))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        if self.training:
            self.queue[self.pointer : self.pointer + len(x)] = x[:, 0]
            self.pointer = (self.pointer + len(x)) % 16
        return super().forward(x)


class Annealed(nn.Linear):
    """It counts its calls in plain attributes, and can signal its own process in one that scores."""

    def __init__(self, signal_at=None):
        super().__init__(4, 3)
        self.seen, self.scored, self.signal_at = 0, 0, signal_at

    def forward(self, x):
        self.seen += self.training * len(x)
        self.scored += not self.training
        if self.scored == self.signal_at and os.path.exists("armed") and os.environ.get("RANK", "0") == "0":
            os.remove("armed")
            os.kill(os.getpid(), signal.SIGUSR2)
        if not self.training:
            with open("scored", "a") as file:
                file.write(".")
        return super().forward(x / 16) * min(1, self.seen / 100) + torch.arange(3) * self.scored / 100


class Dropping(nn.Module):
    def __init__(self, where):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 3)
        if where == "frozen":
            self.body.requires_grad_(False)
        (self if where == "whole" else self.body).eval()

    def forward(self, x):
        return self.head(self.body(x))


class Normed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(4), nn.Linear(4, 3))


class Ordered(pl.LightningDataModule):
    def __init__(self, replacement=False):
        super().__init__()
        self.samples, self.replacement = list(zip(*counting(14)["train"], strict=True)), replacement

    def train_dataloader(self):
        sampler = RandomSampler(self.samples, replacement=True) if self.replacement else None
        return DataLoader(self.samples, 4, sampler=sampler, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.samples, 4, collate_fn=lambda samples: [each * 0 for each in default_collate(samples)])
