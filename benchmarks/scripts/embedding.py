"""A portable model that is nearly all one embedding, and random rows for it."""

import numpy as np

from mlrun import nn

ROWS, WIDTH = 200_000, 64


def model() -> nn.Module:
    return nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Flatten(), nn.Linear(4 * WIDTH, 2))


def data() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    ids = np.random.default_rng(0).integers(ROWS, size=(3, 256, 4))
    return {split: (x, x[:, 0] % 2) for split, x in zip(("train", "val", "test"), ids, strict=True)}
