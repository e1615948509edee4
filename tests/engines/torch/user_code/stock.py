"""Stock architectures from transformers and timm with tiny configs, and padded rows for them."""

import importlib.abc
import importlib.machinery
import sys
from unittest import mock

import torch
import transformers

_BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
_DRY = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_LLAMA = {**_BERT, "num_key_value_heads": 1}
TEXT_MODELS = {
    "gpt2": ("CausalLM", {"n_embd": 8, "n_layer": 1, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "llama": ("CausalLM", _LLAMA),
    "mixtral": ("CausalLM", {**_LLAMA, "num_local_experts": 4, "num_experts_per_tok": 1}),
    "bert": ("MaskedLM", {**_BERT, **_DRY}),
    "t5": ("Seq2SeqLM", {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}),
}
IMAGE_MODELS = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_vit": {"img_size": 32, "depth": 1},
}


def text_model(kind):
    if kind == "distilgpt2":
        dry = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **dry)
    head, sizes = TEXT_MODELS[kind]
    special = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=50, **sizes, **special)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def texts():
    """Rows of 3 to 40 tokens. Every other row begins with a prompt that has no labels."""
    generator, samples = torch.Generator().manual_seed(0), []
    for row, length in enumerate([3, 4, 30, 40, 9, 5, 21, 4] * 3):
        ids = torch.randint(1, 50, (length,), generator=generator)
        samples.append(
            {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < row % 2 * length // 2, -100)}
        )
    return {"train": samples[:16], "val": samples[16:], "collate_fn": pad}


def pad(samples):
    def padded(name, value):
        return torch.nn.utils.rnn.pad_sequence([each[name] for each in samples], True, value)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": padded("labels", -100)}


class _NoTorchvision(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """timm imports torchvision for its data tools, and torchvision has no build for every CPU-only torch."""

    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("torchvision") else None

    def exec_module(self, module):
        module.__getattr__ = _placeholder


def _placeholder(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return mock.MagicMock() if name == "InterpolationMode" else type(name, (torch.nn.Module,), {})


def image_model(kind):
    with mock.patch.object(sys, "meta_path", [*sys.meta_path, _NoTorchvision()]):
        import timm
    for name in [name for name, module in sys.modules.items() if isinstance(_loader(module), _NoTorchvision)]:
        del sys.modules[name]
    return timm.create_model(kind, num_classes=3, **IMAGE_MODELS[kind])


def _loader(module):
    return getattr(vars(module).get("__spec__"), "loader", None) if hasattr(module, "__dict__") else None


def images():
    x = torch.randn(22, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    return {"train": (x[:16], torch.arange(16) % 3), "val": (x[16:], torch.arange(6) % 3)}
