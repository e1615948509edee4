import os
import random
import time

import numpy as np
import torch


class Noisy(torch.utils.data.Dataset):
    """Three classes, augmented from all three global generators."""

    def __init__(self, rows, seed, noise=0.1):
        generator = np.random.default_rng(seed)
        self.targets = np.arange(rows) % 3
        self.x = torch.tensor(generator.normal(size=(rows, 4)) + np.eye(4)[self.targets] * 2, dtype=torch.float32)
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        if os.path.exists("slow"):
            time.sleep(0.002)
        return self.x[row] + self.noise * (torch.randn(4) + random.random() - np.random.rand()), self.targets[row]


def noisy(train=67, val=5):
    return {"train": Noisy(train, 0), "val": Noisy(val, 1), "test": Noisy(9, 2)}


def plain():
    return {split: (data.x, data.targets) for split, data in noisy().items()}


def ones(rows):
    return {"train": (np.ones((rows, 1)), np.zeros(rows))}


class Faulty(Noisy):
    def __init__(self, fault):
        super().__init__(64, 0)
        self.fault = fault

    def __getitem__(self, row):
        if row == 40 and self.fault == "raises":
            raise KeyError("no such image")
        if row == 40 and self.fault == "dies":
            os._exit(1)
        return (torch.zeros(5), 0) if row == 40 else super().__getitem__(row)


def faulty(fault):
    return {"train": Faulty(fault)}


def sentences():
    samples = [{"words": [1 + row % 2] * (1 + row % 5), "label": row % 2} for row in range(40)]
    return {"train": samples, "val": samples[:9]}


def pad(samples):
    words = [torch.tensor(sample["words"]) for sample in samples]
    labels = torch.tensor([sample["label"] for sample in samples])
    return {"words": torch.nn.utils.rnn.pad_sequence(words, batch_first=True)}, labels


def pad_with_labels(samples):
    inputs, labels = pad(samples)
    return {**inputs, "labels": labels}
