"""A data set whose splits are read by torch's DataLoaders. Of each, only a few rows are at hand."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlrun.data.dataset import Dataset
from mlrun.data.keys import Key
from mlrun.data.user_datasets import SampleSplit
from mlrun.graph import Arrays


@dataclass(frozen=True, kw_only=True)
class LoaderSplit(SampleSplit):
    """Its `samples` are those few rows, which stand for it in the fingerprint and in checks."""

    loader: Any  # of tasks/loaders
    size: int | None  # the samples in a pass, where that is known
    read_targets: Callable[[], np.ndarray]

    def take(self, rows: np.ndarray, key: Key) -> Arrays:
        return {name: np.stack([self.samples[row][name] for row in rows]) for name in self.samples[0]}

    def targets(self) -> np.ndarray:
        """Of a stream, only the first ones."""
        return self.read_targets()

    def digest(self) -> bytes:
        return super().digest() + str(self.size).encode()


@dataclass(frozen=True)
class LoaderDataset(Dataset):
    def fingerprint(self) -> str:
        """Without the classes, whose number may follow from the model."""
        digests = (name.encode() + self.splits[name].digest() for name in sorted(self.splits))
        return hashlib.sha256(b"".join(digests)).hexdigest()

    def document(self) -> dict[str, Any]:
        return super().document() | {"rows": self._sizes}

    def __str__(self) -> str:
        sizes = (f"{size:,} {name}" if size else f"streamed {name}" for name, size in self._sizes.items())
        return f"{', '.join(sizes)} rows{super().__str__().partition(' rows')[2]}"

    @property
    def _sizes(self) -> dict[str, int | None]:
        return {name: getattr(split, "size", None) for name, split in self.splits.items()}
