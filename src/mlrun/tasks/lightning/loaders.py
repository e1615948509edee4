"""mlrun's data as a LightningDataModule."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from mlrun.config.schema import Config
from mlrun.data.dataset import Dataset, Split, nest
from mlrun.data.keys import Key
from mlrun.settings import SettingError


class Loaders:
    """Mixed into the LightningDataModule of whichever Lightning package the module uses."""

    def __init__(self, data: Dataset, config: Config, batch_size: int, workers: int) -> None:
        super().__init__()
        for name, split in data.splits.items():
            rows, trains = _Rows(split, Key(config.seed, name, 0, 0)), name == "train"
            shuffle, drop_last = trains and config.trainer.shuffle is not False, trains and config.trainer.drop_last
            loader = DataLoader(
                rows, batch_size, shuffle, drop_last=bool(drop_last), num_workers=workers, collate_fn=_as_read
            )
            setattr(self, f"{name}_dataloader", _constant(loader))


class UsersLoaders:
    """The same, for the DataLoaders that a function of the user's returns."""

    def __init__(self, loaders: Mapping[str, Any]) -> None:
        super().__init__()
        for name, loader in loaders.items():
            if not isinstance(loader, DataLoader):
                raise SettingError("data", f"must give a DataLoader as {name} for a LightningModule. Wrap it in one.")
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
