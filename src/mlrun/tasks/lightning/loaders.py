"""Between mlrun's data and Lightning's loaders, in both directions."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from mlrun.data.dataset import SPLITS, Dataset, Split, nest
from mlrun.data.keys import Key
from mlrun.engines.torch.trainer import package_of


def defines(instance: Any, hook: str) -> bool:
    """Whether the user's class has a hook of its own, rather than Lightning's placeholder."""
    home = getattr(getattr(instance, hook, None), "__module__", None) or ""
    return (hasattr(instance, hook) and not home.startswith(f"{package_of(instance)}.core.")) or hook in vars(instance)


def loaders_of(datamodule: Any) -> dict[str, DataLoader[Any]]:
    """By split. Each must be a plain DataLoader, since only its Dataset and collate_fn will be used."""
    datamodule.prepare_data()
    datamodule.setup("fit")
    if defines(datamodule, "test_dataloader"):
        datamodule.setup("test")
    hooks = {split: f"{split}_dataloader" for split in SPLITS}
    loaders = {
        split: getattr(datamodule, hook)()
        for split, hook in hooks.items()
        if split == "train" or defines(datamodule, hook)
    }
    for split, loader in loaders.items():
        plain = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        if not plain or not loader.batch_size or not _takes_each_row_once(loader):
            raise TypeError(
                f"{hooks[split]} must give one DataLoader over a map-style Dataset, without a sampler of its own. "
                "Other loaders need a LightningModule."
            )
    return loaders


def is_shuffled(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.sampler, RandomSampler)


def _takes_each_row_once(loader: DataLoader[Any]) -> bool:
    sampler: Any = loader.sampler
    plain = type(sampler) in (RandomSampler, SequentialSampler) and not getattr(sampler, "replacement", False)
    return plain and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]


class Loaders:
    """mlrun's data as a DataModule."""

    def __init__(self, data: Dataset, seed: int, batch_size: int, shuffle: bool, drop_last: bool, workers: int) -> None:
        super().__init__()
        for name, split in data.splits.items():
            rows = _Rows(split, Key(seed, name, 0, 0))
            loader = DataLoader(
                rows,
                batch_size,
                shuffle and name == "train",
                drop_last=drop_last and name == "train",
                num_workers=workers,
                collate_fn=_as_read,
            )
            setattr(self, f"{name}_dataloader", _constant(loader))


def _constant(loader: DataLoader[Any]) -> Any:
    return lambda: loader


def _as_read(batch: Any) -> Any:
    return batch


class _Rows(torch.utils.data.Dataset[Any]):
    def __init__(self, split: Split, key: Key) -> None:
        self._split, self._key = split, key

    def __len__(self) -> int:
        return len(self._split)

    def __getitems__(self, rows: list[int]) -> Any:
        draw = int(torch.randint(2**31, ())) if self._key.split == "train" else 0
        arrays = self._split.take(np.array(rows), self._key._replace(step=draw, row=rows[0]))
        tensors = {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}
        x, y = nest("x", tensors), nest("y", tensors)
        return x if y is None else (x, y)
