"""Telling classes from quantities, and numbering the classes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlrun.data.dataset import DataRequest, TargetKind, slabs
from mlrun.errors import InputError

MAX_CLASSES = 1_000_000
_FEW = 20


@dataclass(frozen=True)
class Targets:
    task: TargetKind | None
    classes: tuple[Any, ...]
    arrays: dict[str, np.ndarray]  # by split
    ignore_index: int | None = None  # where the targets hold it


def understand(targets: dict[str, np.ndarray], wanted: DataRequest, source: str, renumber: bool) -> Targets:
    """Infers the task and the classes from the targets.

    With `renumber`, labels such as 1, 2, 5 become 0, 1, 2; without, whole numbers from 0 up stay as they are.
    """
    text = {y.dtype.kind in "US" for y in targets.values()}
    if len(text) > 1:
        raise InputError(f"{source}: the targets are text in one split and numbers in another. Save them alike.")
    if wanted.task != "classification" and _are_measurements(targets["train"]):
        return Targets("regression", (), {name: _floats(y, wanted.dtype) for name, y in targets.items()})
    whole = np.concatenate(list(targets.values()))
    if (ignoring := _ignoring(targets, whole, wanted, source)) is not None:
        return ignoring
    task = wanted.task or _infer(whole)
    if wanted.own_loss and not any(text) and not (task == "classification" and _are_class_numbers(whole)):
        return Targets(task if task == "regression" else None, (), targets)
    if task is None:
        raise InputError(
            f"{source}: the targets are {len(np.unique(whole)):,} different whole numbers, which could be classes or "
            f"quantities. Set {'data.task=classification or regression, or ' * renumber}loss=cross_entropy or loss=mse."
        )
    if task == "regression":
        if any(text):
            raise InputError(f"{source}: the targets are text, which regression cannot fit. Use loss=cross_entropy.")
        return Targets(task, (), {name: _floats(y, wanted.dtype) for name, y in targets.items()})
    if _are_flags(whole) and not (whole.sum(1) == 1).all():
        return Targets(task, (), {name: y.astype(wanted.dtype) for name, y in targets.items()})
    if _are_flags(whole):
        return Targets(task, tuple(range(whole.shape[1])), {name: y.argmax(1) for name, y in targets.items()})
    columns = {name: y[:, 0] if y.shape[1:] == (1,) and not wanted.own_loss else y for name, y in targets.items()}
    return _number(columns, whole, source, renumber and not wanted.own_loss)


def _ignoring(targets: dict[str, np.ndarray], whole: np.ndarray, wanted: DataRequest, source: str) -> Targets | None:
    """Where the targets are class numbers and `ignore_index`. They keep their numbers, so that it keeps its meaning."""
    index = wanted.ignore_index
    if index is None or wanted.task == "regression" or whole.dtype.kind not in "iuf":
        return None
    labels = whole[whole != index]
    if len(labels) == whole.size:
        return None
    if not len(labels):
        raise InputError(f"{source}: every target is {index}, which is loss.ignore_index. Label some rows.")
    if labels.min() < 0 or (labels != np.floor(labels)).any():
        return None
    if whole.size == len(whole) and (wanted.task or _infer(labels)) != "classification":
        return None
    if whole.dtype.kind == "f" and (wanted.own_loss or (wanted.task or _infer(labels)) != "classification"):
        return None
    columns = {name: y[:, 0] if y.shape[1:] == (1,) and not wanted.own_loss else y for name, y in targets.items()}
    return replace(_number(columns, labels, source, renumber=False), ignore_index=index)


def _number(targets: dict[str, np.ndarray], whole: np.ndarray, source: str, renumber: bool) -> Targets:
    labels = np.unique(whole)
    if labels.dtype.kind == "f" and (labels != np.floor(labels)).any():
        raise InputError(f"{source}: the targets have fractions, so they cannot be classes. Use loss=mse.")
    if labels.dtype.kind == "f" and np.abs(labels).max() >= np.float64(2**63):
        raise InputError(f"{source}: the targets are too large to be classes. Use loss=mse.")
    if len(labels) < 2:
        raise InputError(f"{source}: every target is {labels[0].item()!r}, so there are no classes to tell apart.")
    keep = labels.dtype.kind in "iuf" and labels[0] >= 0 and not (renumber and targets["train"].ndim == 1)
    count = int(labels[-1]) + 1 if keep else len(labels)
    if count > MAX_CLASSES:
        raise InputError(f"{source}: {count:,} classes are more than the {MAX_CLASSES:,} allowed. Is it a regression?")
    if keep:
        return Targets("classification", tuple(range(count)), {name: y.astype(np.int64) for name, y in targets.items()})
    numbered = {name: np.searchsorted(labels, y) for name, y in targets.items()}
    names = labels.astype(np.int64) if labels.dtype.kind == "f" else labels
    classes = [name.decode(errors="replace") if isinstance(name, bytes) else name for name in names.tolist()]
    return Targets("classification", tuple(classes), numbered)


def _are_measurements(y: np.ndarray) -> bool:
    """Whether targets are quantities, told from the first rows, since all of them may not fit in memory."""
    head = next(slabs(y))[1]
    return y.dtype.kind == "f" and bool((head != np.floor(head)).any())


def _floats(y: np.ndarray, dtype: str) -> np.ndarray:
    """Floats of any width stay where they are: a batch converts its own rows."""
    return y if y.dtype.kind == "f" else y.astype(dtype)


def _are_class_numbers(y: np.ndarray) -> bool:
    return y.dtype.kind in "iu" and y.min() >= 0 and 0 < y.max() < MAX_CLASSES and not _are_flags(y)


def _are_flags(y: np.ndarray) -> bool:
    """Several columns of 0 and 1: one-hot classes, or a yes or no for each column."""
    return y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "fiub" and bool(np.isin(y, (0, 1)).all())


def _infer(y: np.ndarray) -> TargetKind | None:
    if y.dtype.kind in "USb" or _are_flags(y):
        return "classification"
    if y.dtype.kind == "f" and (y.size != len(y) or (y != np.floor(y)).any()):
        return "regression"
    labels = np.unique(y)
    counted = labels[0] in (0, 1) and labels[-1] - labels[0] + 1 == len(labels) and 2 * len(labels) <= y.size
    if y.dtype.kind == "f":  # np.loadtxt gives class numbers as floats
        signs = labels.tolist() == [-1, 1]
        return "classification" if signs or (counted and 2 <= len(labels) <= _FEW) else "regression"
    return "classification" if counted or len(labels) <= _FEW else None
