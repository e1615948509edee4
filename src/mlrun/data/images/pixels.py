"""From stored bytes to a model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.data.keys import Key, uniform_rows
from mlrun.graph import Arrays

_MEASURED_VALUES = 20_000_000


def measure(images: np.ndarray, rows: np.ndarray) -> tuple[list[float], list[float]]:
    """Each channel's mean and deviation over a spread of the rows, where white is 1."""
    count = min(len(rows), max(200, _MEASURED_VALUES // images[0].size))
    counts = np.zeros((images.shape[1], 256), np.int64)
    for part in np.array_split(rows[np.linspace(0, len(rows) - 1, count, dtype=int)], min(count, 200)):
        counts += [np.bincount(channel.ravel(), minlength=256) for channel in images[part].swapaxes(0, 1)]
    shares, levels = counts / counts[0].sum(), np.arange(256) / 255
    mean = (shares * levels).sum(1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    return mean.tolist(), np.where(std > 0, std, 1).tolist()


@dataclass(frozen=True)
class Pixels:
    """Made from the JSON of a run's preprocessing."""

    saved: Mapping[str, Any]
    dtype: str = "float32"

    def __call__(self, batch: Arrays, key: Key) -> Arrays:
        images = batch["x"]
        if key.split == "train" and self.saved["augment"]:
            images = augmented(images, self.saved["augment"], key)
        return {**batch, "x": self._scaled(images)}

    def inputs(self, files: Sequence[Path]) -> np.ndarray:
        """`x` for new images."""
        from mlrun.data.images.decoding import decode, own_limits

        with own_limits():
            return self._scaled(np.stack([decode(file, tuple(self.saved["shape"])) for file in files]))

    def _scaled(self, images: np.ndarray) -> np.ndarray:
        mean, std = (255 * np.array(self.saved[name], self.dtype)[:, None, None] for name in ("mean", "std"))
        x = images.astype(self.dtype, order="C")
        x -= mean
        x /= std
        return x


def augmented(images: np.ndarray, kinds: Sequence[str], key: Key) -> np.ndarray:
    """Each image's draws follow from its place in the step's batch, however that is cut into microbatches."""
    rows, _, height, width = images.shape
    draws = uniform_rows(key, "augment", (rows, 3), rows)
    if "crop" in kinds:
        pads = max(1, height // 8), max(1, width // 8)
        padded = np.pad(images, ((0, 0), (0, 0), *((pad, pad) for pad in pads)), mode="reflect")
        top, left = (draws[:, :2] * (2 * np.array(pads) + 1)).astype(int).T
        images = np.lib.stride_tricks.sliding_window_view(padded, (height, width), (2, 3))[
            np.arange(rows), :, top, left
        ]
    if "flip" in kinds:
        images = np.where(draws[:, 2, None, None, None] < 0.5, images[..., ::-1], images)
    return images
