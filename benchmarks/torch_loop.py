"""The peer: a tight hand-written torch loop over Fashion-MNIST, with fused Adam and all tensors in memory.

Prints the seconds at the end of each epoch, and the last validation accuracy, as JSON.
"""

import json
import sys
import time

import numpy as np
import torch
from torch import nn

from mlrun.data.dataset import Wanted
from mlrun.data.keys import Key
from mlrun.data.shipped import FashionMNIST


def tensors(split) -> tuple[torch.Tensor, torch.Tensor]:
    batch = split.take(np.arange(len(split)), Key(0, "val", 0, 0))
    return torch.from_numpy(batch["x"]), torch.from_numpy(batch["y"])


def network(name: str) -> nn.Module:
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    first = (nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU())
    second = (nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU())
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def main(name: str, epochs: int, threads: int) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    splits = FashionMNIST().load(Wanted("float32")).splits
    (x, y), (x_val, y_val) = tensors(splits["train"]), tensors(splits["val"])
    model = network(name)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    ends = []
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.index_select(0, rows)), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            predicted = torch.cat([model(part).argmax(1) for part in x_val.split(128)])
        ends.append(time.perf_counter())
    print(json.dumps({"ends": ends, "accuracy": (predicted == y_val).float().mean().item()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
