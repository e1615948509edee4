"""Data that is already in arrays: an .npz file, or what a user's function returns."""

import dataclasses
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.data.dataset import SPLITS, ArraySplit, Dataset, Task, Wanted, flatten
from mlrun.data.holdout import DataSettings
from mlrun.data.targets import understand
from mlrun.errors import InputError, suggest
from mlrun.graph import Arrays
from mlrun.settings import FilePath


@dataclass(frozen=True, kw_only=True)
class ArraysFile(DataSettings):
    name = "arrays"
    path: FilePath
    task: Task | None = None

    def load(self, wanted: Wanted) -> Dataset:
        stored = read_npz(Path(self.path))
        known = [f"{part}_{split}" for split in SPLITS for part in "xy"]
        # X_train is how scikit-learn's users write it.
        arrays = {name.lower(): array for name, array in stored.items()}
        for name in stored:
            if name.lower() not in known or len(arrays) < len(stored):
                raise InputError(f"{self.path}: the array '{name}' would not be used. {suggest(name, known, 'names')}")
        pairs = {}
        for split in SPLITS:
            missing = [name for name in (f"x_{split}", f"y_{split}") if name not in arrays]
            if not missing:
                pairs[split] = arrays[f"x_{split}"], arrays[f"y_{split}"]
            elif len(missing) == 1 or split == "train":
                raise InputError(f"{self.path} has no array '{missing[0]}'. Add it to the call of np.savez.")
        return from_arrays(pairs, dataclasses.replace(wanted, task=self.task or wanted.task), self.path, self)


def read_npz(path: Path) -> Arrays:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path} is not a whole .npz file. Write one with np.savez(path, name=array, ...).")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                arrays = {name: archive[name] for name in archive.files}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory: {error}.") from error
    except Exception as error:  # zipfile and NumPy raise many kinds for a damaged file
        if "allow_pickle" in str(error):
            raise InputError(f"{path} holds Python objects. Save each array with .astype(float) or (str).") from error
        raise InputError(f"{path} is damaged ({error}). Save or copy it again.") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"{path} holds '{name}', which is no array. Write the file with np.savez.")
    return arrays


def from_arrays(
    pairs: Mapping[str, tuple[Any, Any]], wanted: Wanted, source: str, settings: DataSettings | None = None
) -> Dataset:
    """Checks `(x, y)` of each split. Without `settings` they come from the user's code, and are not split further."""
    flat = {split: _checked(x, y, split, wanted.dtype, source) for split, (x, y) in pairs.items()}
    shapes = {split: {name: array.shape[1:] for name, array in arrays.items()} for split, arrays in flat.items()}
    for split, shape in shapes.items():
        if shape != shapes["train"]:
            raise InputError(f"{source}: {split} rows are {shape}, but train rows are {shapes['train']}. Match them.")
    task: Task | None = None
    classes: tuple[Any, ...] = ()
    if "y" in flat["train"]:
        targets = understand({split: each["y"] for split, each in flat.items()}, wanted, source, settings is not None)
        task, classes = targets.task, targets.classes
        flat = {split: {**arrays, "y": targets.arrays[split]} for split, arrays in flat.items()}
    splits = {split: ArraySplit(arrays, wanted.dtype) for split, arrays in flat.items()}
    if settings:
        splits = settings.hold_out(splits, stratify=bool(classes) and flat["train"]["y"].ndim == 1)
    return Dataset(splits, task, classes)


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
        # The extremes show any NaN, without a copy of the array.
        largest = float(np.finfo(dtype).max)
        if array.dtype.kind == "f" and not -largest <= float(array.min()) <= float(array.max()) <= largest:
            row = np.argwhere(~(np.abs(array.astype(np.float64)) <= largest))[0][0]
            raise InputError(
                f"{source}: {name} of {split} has a missing or infinite value in row {row} (counting from 0). "
                "Fill it in or drop the row."
            )
    return arrays
