"""mlrun's data as a LightningDataModule."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from mlrun.config.schema import Config
from mlrun.data.dataset import Dataset, Split, nest
from mlrun.data.keys import Key
from mlrun.engines.torch.trainer import lightning_for, with_mixin
from mlrun.settings import SettingError


def loaders_of(data: Dataset, config: Config, batch_size: int, workers: int) -> dict[str, DataLoader[Any]]:
    loaders = {}
    for name, split in data.splits.items():
        rows, trains = _Rows(split, Key(config.seed, name, 0, 0)), name == "train"
        shuffle, drop_last = trains and config.trainer.shuffle is not False, trains and bool(config.trainer.drop_last)
        loaders[name] = DataLoader(
            rows, batch_size, shuffle, drop_last=drop_last, num_workers=workers, collate_fn=_as_read
        )
    return loaders


def datamodule_of(loaders: Mapping[str, Any], module: Any) -> Any:
    """From whichever Lightning package the module uses."""
    return with_mixin(_Loaders, lightning_for([module]).LightningDataModule)(loaders)


class _Loaders:
    def __init__(self, loaders: Mapping[str, Any]) -> None:
        super().__init__()
        for name, loader in loaders.items():
            if not isinstance(loader, DataLoader):
                raise SettingError("data", f"must give a DataLoader as {name} for a LightningModule. Wrap it in one.")
            setattr(self, f"{name}_dataloader", lambda loader=loader: loader)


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
