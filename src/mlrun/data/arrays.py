"""Data that is already in arrays: .npz and .npy files, or what a user's function returns."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.data.array_files import read_npy_set, read_npz
from mlrun.data.dataset import SPLITS, ArraySplit, DataRequest, Dataset, TargetKind, flatten, rarer_class, slabs
from mlrun.data.holdout import RowSettings
from mlrun.data.listing import shown, some
from mlrun.data.targets import understand
from mlrun.errors import InputError, suggest
from mlrun.graph import Arrays
from mlrun.settings import SettingError


@dataclass(frozen=True, kw_only=True)
class ArraysFile(RowSettings):
    name = "arrays"
    task: TargetKind | None = None
    """By default, it follows from the targets."""

    @property
    def fraction(self) -> float:
        return super().fraction if self.rules > 1 else self.val_fraction or 0.0

    def load(self, wanted: DataRequest) -> Dataset:
        pairs = _pairs(Path(self.path), SPLITS)
        for split, path in list(self.paths.items())[1:]:
            if split in pairs:
                raise SettingError(f"data.{split}_path", f"is set, but {self.path} has its own x_{split}. Remove one.")
            pairs |= _pairs(path, (split,))
        ordered = {split: pairs[split] for split in SPLITS if split in pairs}
        return from_arrays(ordered, dataclasses.replace(wanted, task=self.task or wanted.task), self.path, self)


def _pairs(path: Path, splits: tuple[str, ...]) -> dict[str, tuple[np.ndarray, ...]]:
    """Groups a file's arrays by split.

    The first of `splits` must be there, and is the one that a bare x, y and w mean.
    """
    known, arrays = [f"{part}_{split}" for split in splits for part in "xyw"], {}
    plain = os.path.isdir(path) or path.suffix.lower() == ".npy"
    for name, array in (read_npy_set if plain else read_npz)(path).items():
        # X_train is how scikit-learn's users write it.
        meant = f"{name.lower()}_{splits[0]}" if name.lower() in ("x", "y", "w") else name.lower()
        if meant not in known or meant in arrays:
            raise InputError(f"{path}: the array '{name}' would not be used. {suggest(name, known, 'names')}")
        arrays[meant] = array
    pairs = {}
    for split in splits:
        missing = [name for name in (f"x_{split}", f"y_{split}") if name not in arrays]
        if not missing:
            pairs[split] = tuple(arrays[f"{part}_{split}"] for part in "xyw" if f"{part}_{split}" in arrays)
        elif len(missing) == 1 or f"w_{split}" in arrays or split == splits[0]:
            fix = f"Save it as {missing[0]}.npy" if plain else "Add it to the call of np.savez"
            raise InputError(f"{path} has no array '{missing[0]}'. {fix}.")
    return pairs


def from_arrays(
    pairs: Mapping[str, Sequence[Any]], wanted: DataRequest, source: str, settings: RowSettings | None = None
) -> Dataset:
    """Checks `(x, y)` or `(x, y, w)` of each split. Those of user code have no `settings`, and stay whole."""
    flat = {split: _checked(x, y, split, wanted.dtype, source) for split, (x, y, *_) in pairs.items()}
    if any(len(given) > 2 for given in pairs.values()):
        for split, arrays in flat.items():
            rows = len(next(iter(arrays.values())))
            weights = pairs[split][2] if len(pairs[split]) > 2 else np.ones(rows)
            arrays["w"] = checked_weights(weights, rows, wanted.dtype, f"{source}: w of {split}")
    shapes = {split: {name: array.shape[1:] for name, array in arrays.items()} for split, arrays in flat.items()}
    for split, shape in shapes.items():
        if shape != shapes["train"]:
            raise InputError(f"{source}: {split} rows are {shape}, but train rows are {shapes['train']}. Match them.")
    task: TargetKind | None = None
    classes: tuple[Any, ...] = ()
    ignore_index = None if "y" in flat["train"] else wanted.ignore_index
    if "y" in flat["train"]:
        targets = understand({split: each["y"] for split, each in flat.items()}, wanted, source, settings is not None)
        task, classes, ignore_index = targets.task, targets.classes, targets.ignore_index
        flat = {split: {**arrays, "y": targets.arrays[split]} for split, arrays in flat.items()}
    splits = {split: ArraySplit(arrays, wanted.dtype) for split, arrays in flat.items()}
    if settings:
        if classes and settings.rules > 1:
            for split, arrays in flat.items():
                require_known_labels(arrays["y"], flat["train"]["y"], classes, f"{source}, y_{split}")
        splits = settings.hold_out(splits, stratify=bool(classes) and flat["train"]["y"].ndim == 1)
    require_weight(splits, source)
    y = flat["train"].get("y")
    if settings:
        positive = settings.positive_class(classes, y)
    else:
        positive = rarer_class(y) if y is not None and len(classes) == 2 else None
    return Dataset(splits, task, classes, positive=positive, ignore_index=ignore_index)


def require_known_labels(y: np.ndarray, trained: np.ndarray, classes: Sequence[Any], source: object) -> None:
    """Refuses a split that shares no class with training, since it can only score 0."""
    if y is trained:
        return
    labels = [np.unique(each[(each >= 0) & (each < len(classes))]) for each in (y, trained)]  # without ignored ones
    if len(labels[0]) and not np.isin(labels[0], labels[1]).any():
        ours, theirs = (some(shown(classes[label]) for label in each[:9]) for each in labels)
        raise InputError(f"{source}: none of its labels ({ours}) is a training label ({theirs}). Spell them alike.")


def checked_weights(given: Any, rows: int, dtype: str, what: str) -> np.ndarray:
    """Sample weights as `dtype`, of shape (rows,)."""
    weights = np.asarray(given)
    if weights.dtype.kind not in "fiub" or weights.shape not in ((rows,), (rows, 1)):
        raise InputError(f"{what} must be one number for each of {rows:,} rows, not {weights.dtype} {weights.shape}.")
    if (row := first_bad_weight(weights.reshape(rows), dtype)) is not None:
        raise InputError(f"{what} is negative, missing or infinite in row {row} (counting from 0). Correct it.")
    return weights.reshape(rows).astype(dtype)


def first_bad_weight(weights: np.ndarray, dtype: str) -> int | None:
    usable = (weights >= 0) & (weights.astype(np.float64) <= float(np.finfo(dtype).max))
    return None if usable.all() else int(usable.argmin())


def require_weight(splits: Mapping[str, ArraySplit], source: object) -> None:
    """Refuses a split whose weights are all 0, since it has no weighted mean."""
    for name, split in splits.items():
        if "w" in split.arrays and not split.arrays["w"][slice(None) if split.rows is None else split.rows].any():
            raise InputError(f"{source}: every {name} row has the weight 0. Give some a weight above 0.")


def _checked(x: Any, y: Any, split: str, dtype: str, source: str) -> Arrays:
    arrays = {name: np.asarray(value) for name, value in (flatten("x", x) | flatten("y", y)).items()}
    if "y" in arrays and arrays["y"].dtype == object and all(isinstance(label, str) for label in arrays["y"].flat):
        arrays["y"] = arrays["y"].astype(str)
    rows = {name: len(array) if array.ndim and array.size else 0 for name, array in arrays.items()}
    if len(set(rows.values())) > 1 or 0 in rows.values():
        counts = ", ".join(f"{name} has {count:,}" for name, count in rows.items())
        raise InputError(f"{source}: each array of {split} needs the same number of rows, at least one, but {counts}.")
    for name, array in arrays.items():
        if array.dtype.kind not in ("fiubUS" if name == "y" else "fiub"):
            raise InputError(f"{source}: {name} of {split} holds {array.dtype}, not numbers. Convert it first.")
        require_finite(array, dtype, f"{source}: {name} of {split}")
    return arrays


def require_finite(array: np.ndarray, dtype: str, what: str, first_row: int = 0) -> None:
    """Refuses a value that is not finite as `dtype`."""
    if array.dtype.kind != "f":
        return
    largest = float(np.finfo(dtype).max)
    for start, slab in slabs(array):
        if not -largest <= float(slab.min()) <= float(slab.max()) <= largest:  # the extremes show any NaN
            row = first_row + start + int(np.argwhere(~(np.abs(slab.astype(np.float64)) <= largest))[0][0])
            raise InputError(
                f"{what} has a missing or infinite value in row {row} (counting from 0). Fill it in or drop the row."
            )
