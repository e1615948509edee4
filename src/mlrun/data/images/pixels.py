"""From stored bytes to a model's inputs."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.data.keys import Key, uniform_rows
from mlrun.errors import InputError
from mlrun.graph import Arrays

log = logging.getLogger(__name__)

_MEASURED_VALUES = 20_000_000


def measure(images: np.ndarray, rows: np.ndarray) -> tuple[list[float], list[float]]:
    """Each channel's mean and deviation over a spread of the rows, where white is 1."""
    count = min(len(rows), max(200, _MEASURED_VALUES // images[0].size))
    parts = np.array_split(rows[np.linspace(0, len(rows) - 1, count, dtype=int)], min(count, 200))
    if images.dtype != np.uint8:
        mean = np.concatenate([images[part].mean((2, 3), np.float64) for part in parts]).mean(0)
        squares = sum(np.square(images[part] - mean[:, None, None]).mean((2, 3)).sum(0) for part in parts)
        std = np.sqrt(squares / count) / 255
        return (mean / 255).tolist(), np.where(std > 0, std, 1).tolist()
    counts = np.zeros((images.shape[1], 256), np.int64)
    for part in parts:
        counts += [np.bincount(channel.ravel(), minlength=256) for channel in images[part].swapaxes(0, 1)]
    shares, levels = counts / counts[0].sum(), np.arange(256) / 255
    mean = (shares * levels).sum(1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    return mean.tolist(), np.where(std > 0, std, 1).tolist()


def fit_scaling(
    images: np.ndarray, rows: np.ndarray, given: Mapping[str, Sequence[float]], version: int
) -> dict[str, Any]:
    """What Pixels needs: the `mean` and `std` that were given, or else those of the training rows."""
    if version > 1 and len(rows) > 1 and all(np.array_equal(images[row], images[rows[0]]) for row in rows[1:]):
        raise InputError("The training images are all the same once they are loaded. Check the files, and data.size.")
    mean, std = measure(images, rows)
    if "std" in given and not 0.05 < max(std) / max(given["std"]) < 20:
        message = "The images' deviation is %.3g, but data.std is %.3g. Set data.mean and data.std to null to measure."
        log.warning(message, max(std), max(given["std"]))
    scaling = {"mean": mean, "std": std} | {key: list(values) for key, values in given.items()}
    return {**scaling, "version": version} if version > 1 else scaling


@dataclass(frozen=True)
class Pixels:
    """Scales and augments images, as the JSON of a run's preprocessing says."""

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

        shape, version = tuple(self.saved["shape"]), self.saved.get("version", 1)
        with own_limits():
            return self._scaled(np.stack([decode(file, shape, version) for file in files]))

    def _scaled(self, images: np.ndarray) -> np.ndarray:
        mean, std = (255 * np.array(self.saved[name], self.dtype)[:, None, None] for name in ("mean", "std"))
        x = images.astype(self.dtype, order="C")
        x -= mean
        x /= std
        return x


def augmented(images: np.ndarray, kinds: Sequence[str], key: Key) -> np.ndarray:
    """Crops and flips. Each image's draws follow from its place in the batch, whatever the microbatches."""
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
