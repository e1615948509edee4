"""Telling whether a file that is scored has rows that the model was trained on."""

import filecmp
import logging
from pathlib import Path

import numpy as np

from mlrun.checks.progress import quietly
from mlrun.data.dataset import ArraySplit, Split
from mlrun.data.equal_rows import find_copies
from mlrun.data.holdout import FileSettings
from mlrun.inference.ensemble import Ensemble
from mlrun.inference.splits import training_data

log = logging.getLogger(__name__)

_MOST_COMPARED = 1000  # columns of an array
_FIX = "Without a FILE, eval scores only rows that were held out."


def warn_if_trained_on(model: Ensemble, path: Path, rows: Split | None) -> None:
    """Between them, an ensemble's folds have trained on all their rows, so for an ensemble each is looked for."""
    data = model.first.config.data
    if not isinstance(data, FileSettings) or not Path(data.path).exists():
        return
    if path.samefile(data.path) or filecmp.cmp(path, data.path, shallow=False):
        log.warning("%s is the training data, and the score of rows that were trained on is too good. %s", path, _FIX)
    elif not model.is_single and isinstance(rows, ArraySplit) and (count := _copies(_trained_on(model), rows)):
        message = "%s: %s of its %s rows were also trained on, so its scores are too good. %s"
        log.warning(message, path, f"{count:,}", f"{len(rows):,}", _FIX)


def _trained_on(model: Ensemble) -> list[ArraySplit]:
    """As the first member prepared them. None, if they have changed or are not stored as a new file's are."""
    first = model.first
    with quietly():
        data = None if first.data_kind == "images" else training_data(first)
    if data is None:
        return []
    split_alike = all(member.run.record.fingerprint == first.run.record.fingerprint for member in model.members)
    names = ["train"] if split_alike else ["train", "val"]
    return [split for name in names if isinstance(split := data.splits.get(name), ArraySplit)]


def _copies(known: list[ArraySplit], new: ArraySplit) -> int:
    """How many of the `new` rows are copies of `known` ones, rather than equal by chance."""
    if not known:
        return 0
    splits, columns = [*known, new], []
    for name in sorted(new.arrays.keys() - {"w"}):
        values = np.concatenate([_compared(split, name) for split in splits])
        columns += [column.__getitem__ for column in values.T]
    rows = sum(map(len, splits))
    copies = find_copies(np.arange(rows), columns)
    return 0 if copies is None else int(np.count_nonzero(copies[-len(new) :] < rows - len(new)))


def _compared(split: ArraySplit, name: str) -> np.ndarray:
    flat = split.arrays[name].reshape(len(split.arrays[name]), -1)
    spread = flat[:, :: flat.shape[1] // _MOST_COMPARED + 1]
    return spread[slice(None) if split.rows is None else split.rows].astype(np.float32)
