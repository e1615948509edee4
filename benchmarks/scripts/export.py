"""Writes mlrun's own training and validation rows as float tensors, so that the peers need not import it."""

import sys
from pathlib import Path

import numpy as np
from tasks import GPT, TASKS

from mlrun.data.builtin import Digits, FashionMNIST
from mlrun.data.dataset import DataRequest
from mlrun.data.keys import Key
from mlrun.data.text import Text


def export_text(folder: str) -> None:
    """The training text whole, and as many validation windows as mlrun scores."""
    train, val = map(Text(unit="chars", context=GPT.context).load(DataRequest("float32")).splits.get, ("train", "val"))
    count = min(len(val), GPT.validation_batches * TASKS["gpt"].batch_size)
    windows = val.take(np.linspace(0, len(val) - 1, count, dtype=int), Key(0, "val", 0, 0))
    for key in "xy":
        np.save(Path(folder, f"text_train_{key}.npy"), train.tokens.astype(np.int64))
        np.save(Path(folder, f"text_val_{key}.npy"), windows[key])


if __name__ == "__main__":
    if "text" in sys.argv[2:]:
        export_text(sys.argv[1])
    for data in (Digits(), FashionMNIST()):
        if data.name in sys.argv[2:]:
            splits = data.load(DataRequest("float32")).splits
            for name in ("train", "val"):
                for key, array in splits[name].take(np.arange(len(splits[name])), Key(0, "val", 0, 0)).items():
                    np.save(Path(sys.argv[1], f"{data.name}_{name}_{key}.npy"), array)
