"""Models as people write them or take them from a library. None has a fault unless one is asked for."""

import time

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def tokens():
    """Rows of unequal length, padded with token 0."""
    ids = np.random.default_rng(0).integers(1, 11, (40, 5))
    ids[::2, 3:] = 0
    rows = {"input_ids": ids, "attention_mask": (ids > 0).astype(int), "labels": np.where(ids > 0, ids, -100)}
    samples = [{name: torch.tensor(each[row]) for name, each in rows.items()} for row in range(40)]
    return {"train": Listed(samples[:32]), "val": Listed(samples[32:])}


class Listed(list, torch.utils.data.Dataset):
    pass


def series():
    x = np.random.default_rng(0).normal(size=(40, 3, 4))
    return {"train": (x[:32], x[:32, 0, 0] > 0), "val": (x[32:], x[32:, 0, 0] > 0)}


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.float().mul(2).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2.02


class Faulty(nn.Module):
    def forward(self, x):
        return Steep.apply(x)


class Hooked(nn.Module):
    def forward(self, x):
        x = x * 2
        if x.requires_grad:
            x.register_hook(lambda grad: grad * 1.01)
        return x


def transformer(kind, fault=None):
    import transformers as hf

    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes["initializer_range"] = 0.3  # or attention's gradients are too small to measure
    if kind == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, n_positions=5, bos_token_id=0, eos_token_id=0))
        if fault:
            model.transformer.h[0].mlp.act = {"function": Faulty, "hook": Hooked}[fault]()
        return model
    if kind == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, intermediate_size=8))
    if kind == "mixtral":
        return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, intermediate_size=8, num_key_value_heads=2))
    if kind == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(**sizes, intermediate_size=8, max_position_embeddings=5))
    config = hf.T5Config(vocab_size=11, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)


class Carrying(nn.Module):
    def __init__(self, fault=False):
        super().__init__()
        self.cell, self.out, self.state = nn.LSTM(4, 3, batch_first=True), nn.Linear(3, 2), None
        self.act = Hooked() if fault else nn.Identity()

    def forward(self, x):
        fits = self.state is not None and self.state[0].shape[1] == len(x)
        output, state = self.cell(x, self.state if fits else None)
        self.state = tuple(each.detach() for each in state)
        return self.out(self.act(output[:, -1]))


class Small(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.first, self.out = kind, nn.Linear(4, 4), nn.Linear(12, 2)
        if kind == "complex":
            self.gain = nn.Parameter(torch.full([4], 1 + 0.5j))
            self.register_buffer("turn", torch.polar(torch.ones(3, 2), torch.arange(6.0).reshape(3, 2)))
        if kind == "bfloat16":
            self.frozen = nn.Linear(4, 4).bfloat16().requires_grad_(False)
        if kind == "padding":
            self.table = nn.Embedding(2, 4, padding_idx=0)
        if kind == "momentum":
            self.slow = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x):
        return self.out(getattr(self, f"_{self.kind}")(self.first(x)).flatten(1))

    def _complex(self, h):
        turned = torch.view_as_complex(h.float().unflatten(-1, (2, 2))) * self.turn
        return (torch.view_as_real(turned).flatten(-2).type_as(h) * self.gain).abs()

    def _bfloat16(self, h):
        return self.frozen(h.bfloat16()).to(h.dtype)

    def _padding(self, h):
        return h + self.table(torch.tensor([0, 1, 0]))

    def _momentum(self, h):
        with torch.no_grad():
            self.slow.weight.lerp_(self.first.weight, 0.1)
            target = self.first(h).tanh()
        return h * target + self.slow(h)

    def _recomputed(self, h):
        return checkpoint(lambda h: self.first(h).float().tanh().to(h.dtype), h, use_reentrant=False)

    def _timed(self, h):
        self.began = time.time()
        return h
