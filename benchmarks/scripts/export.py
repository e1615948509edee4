"""Writes mlrun's own training and validation rows as float tensors, so that the peers need not import it."""

import sys
from pathlib import Path

import numpy as np

from mlrun.data.builtin import Digits, FashionMNIST
from mlrun.data.dataset import DataRequest
from mlrun.data.keys import Key

if __name__ == "__main__":
    for data in (Digits(), FashionMNIST()):
        if data.name in sys.argv[2:]:
            splits = data.load(DataRequest("float32")).splits
            for name in ("train", "val"):
                for key, array in splits[name].take(np.arange(len(splits[name])), Key(0, "val", 0, 0)).items():
                    np.save(Path(sys.argv[1], f"{data.name}_{name}_{key}.npy"), array)
