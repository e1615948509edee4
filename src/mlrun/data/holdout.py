"""Setting rows aside for validation: a fraction of them, or one fold."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from mlrun.data.dataset import ArraySplit, Dataset, Wanted
from mlrun.data.keys import stream
from mlrun.settings import Fraction, Index, Range, Seed, SettingError


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The `data` section. The split follows from `split_seed` alone, so the model's seed does not move it."""

    name: ClassVar[str]
    default_val_fraction: ClassVar[float] = 0.0
    val_fraction: Fraction | None = None
    folds: Annotated[int, Range(at_least=2)] | None = None
    fold: Index = 0
    split_seed: Seed = 0

    def __post_init__(self) -> None:
        if self.folds and self.val_fraction is not None:
            raise SettingError("folds", "and data.val_fraction both choose the validation rows. Set one to null.")
        if self.fold >= (self.folds or 1):
            raise SettingError("fold", f"is {self.fold}, which needs data.folds above that: folds count from 0.")

    def load(self, wanted: Wanted) -> Dataset:
        raise NotImplementedError

    def hold_out(self, splits: dict[str, ArraySplit], stratify: bool) -> dict[str, ArraySplit]:
        """The splits, with validation rows taken from `train` unless the data has its own."""
        key = "data.folds" if self.folds else "data.val_fraction"
        if "val" in splits:
            if self.folds or self.val_fraction is not None:
                raise SettingError(key, "does not apply, since the data has its own validation split. Remove it.")
            return splits
        fraction = self.default_val_fraction if self.val_fraction is None else self.val_fraction
        if not self.folds and not fraction:
            return splits
        train = splits["train"]
        order = stream(self.split_seed, "split").permutation(len(train))
        if stratify:  # dealing evenly from rows sorted by class gives each side its share of every class
            order = order[np.argsort(train.targets()[order], kind="stable")]
        place = np.arange(len(order))
        if self.folds:
            held = place % self.folds == self.fold
        else:
            held = np.floor((place + 1) * fraction + 0.5) > np.floor(place * fraction + 0.5)
        if held.all() or not held.any() or (self.folds or 0) > len(order):
            raise SettingError(key, f"leaves a split empty, as there are only {len(order)} rows. Change it.")
        parts = {"train": train.subset(np.sort(order[~held])), "val": train.subset(np.sort(order[held]))}
        return parts | {name: split for name, split in splits.items() if name != "train"}
