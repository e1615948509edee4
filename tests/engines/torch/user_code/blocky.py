"""Models made of blocks, with what makes sharding and recomputing hard."""

import os
import random
import signal

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def tokens():
    """Rows 8 to 11 have no target, so in order they make a microbatch without a loss."""
    ids = np.random.default_rng(0).integers(0, 7, (60, 6))
    x, y = ids[:, :-1], ids[:, 1:].copy()
    y[8:12], y[::3, 0] = -100, -100
    return {"train": (x[:43], y[:43]), "val": (x[43:52], y[43:52]), "test": (x[52:], y[52:])}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, width), nn.Linear(width, 6)
        self.expert, self.one_row = nn.Linear(6, 6), nn.Linear(6, 1)
        self.gate = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, ids):
        if ids[0, 0] == 3:  # so in some steps one rank uses it, and in others none
            x = x + self.expert(x)
        hidden = functional.dropout(self.up(self.norm(x)).tanh(), 0.1, self.training)
        return self.down(hidden * self.gate * self.one_row(x).sigmoid())


class Tangled(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.embed, self.head = nn.Embedding(7, 6), nn.Linear(6, 7, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList([Block(5), Block(9), nn.GRU(6, 6, batch_first=True)])
        self.blocks[0].up.requires_grad_(False)
        self.table = nn.Parameter(torch.randn(2**17, 2) / 10, requires_grad=False)  # large enough to be spilled
        self.aliases = [self.blocks[1].down.bias]

    def forward(self, ids):
        if self.fault == "raises" and os.environ["SLURM_PROCID"] == "3" and torch.distributed.is_initialized():
            raise ArithmeticError("planted")
        x = self.embed(ids) + self.table[:3].reshape(6)
        for block in self.blocks[:2]:
            if self.fault != "skips" or ids[0, 0] > 2:
                change = block(x, ids=ids)
                change += x  # in place, to what Linear returns as a view
                x = change
        x = x + (self.aliases[0] if self.fault == "alias" else self.blocks[1].norm.bias)
        return self.head(self.blocks[2](x)[0])


class Restless(nn.Module):
    """Each call changes a buffer and a counter, and draws from every generator."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.count = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), 0

    def forward(self, x):
        Restless.calls += 1
        self.count += self.training
        noise = torch.randn(4) + random.random() + np.random.rand()
        return (self.norm(self.linear(x)) * (1 + 0.1 * noise) / (1 + self.count / 50)).tanh()


def restless():
    return nn.Sequential(Restless(), Restless(), nn.Linear(4, 3))


def matrices():
    return nn.Sequential(nn.Linear(4, 7, bias=False), nn.Tanh(), nn.Linear(7, 3, bias=False))


def on_meta():
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Linear(7, 3))


class Mortal(Tangled):
    """Dies at its 12th training call, on the rank that the file `victim` names."""

    def forward(self, ids):
        Restless.calls += self.training
        if Restless.calls == 12 and os.path.exists(victim := f"victim-{os.environ.get('RANK', 0)}"):
            os.remove(victim)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(ids)


def token_loss(logits, y):
    return functional.cross_entropy(logits.flatten(0, 1), y.flatten())


def causal_tokens():
    return {split: ({"input_ids": x}, x) for split, (x, _) in tokens().items()}


def lora_gpt2():
    import peft
    import transformers

    config = transformers.GPT2Config(
        vocab_size=7, n_positions=5, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return peft.get_peft_model(transformers.GPT2LMHeadModel(config), peft.LoraConfig(r=2, fan_in_fan_out=True))
