"""The columns to predict: classes or quantities."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlrun.data.arrays import first_bad_weight
from mlrun.data.dataset import DataKind, TargetKind
from mlrun.data.listing import shown, some
from mlrun.data.table.chunk import Chunk
from mlrun.data.table.fitting import mean_and_std, warn_of_lookalikes
from mlrun.data.table.kinds import infer_kind, read_values, warn_of_bounds
from mlrun.data.table.labels import identity, in_order, numbered, read_labels
from mlrun.data.table.numbers import is_number, present_text
from mlrun.errors import InputError

log = logging.getLogger(__name__)

MAX_CLASSES = 50_000
_FEW = 20
_NOT_A_NUMBER = "Correct it or delete the row; or list it in data.missing; or set data.task=classification."


@dataclass(frozen=True)
class Target:
    names: Sequence[str]
    task: DataKind
    classes: tuple[Any, ...]
    y: np.ndarray  # for the rows of all files: class numbers, or float64 values
    known: np.ndarray  # whether each row has its target
    ignored: int | None = None  # a label that was taken for none
    parts: tuple["Target", ...] = ()  # each of mixed targets, alone
    units: dict[str, Any] = field(default_factory=dict)  # the style of each quantity that has a unit

    def without(self, label: int | None) -> "Target":
        """The target with the rows of `label`, a class number that stands for none, such as -100, unknown."""
        others = [each for each in self.classes if each != label]
        if label not in self.classes or len(others) < 2 or min(others) < 0:
            return self
        place = self.classes.index(label)
        y = np.where(self.y == place, -1, self.y - (self.y > place)).astype(self.y.dtype)
        return replace(self, classes=tuple(others), y=y, known=y >= 0, ignored=label)

    def scaled(self, rows: np.ndarray, table: Chunk) -> tuple[np.ndarray, dict[str, Any]]:
        """`y` in standard deviations of the training rows, and what undoes that."""
        mean, std = np.array([mean_and_std(values) for values in self.y[rows].reshape(len(rows), -1).T]).T
        if not std.all():
            name = shown(self.names[int(std.argmin())])
            raise InputError(f"{table.path}: the target {name} is the same in every training row. Check data.target.")
        return (self.y - mean) / std, {"mean": mean.tolist(), "std": std.tolist()}


def read_target(
    tables: Sequence[Chunk], names: Sequence[str], task: TargetKind | None, as_typed: bool = False
) -> Target:
    """Reads the target of all files, training's first. `as_typed` makes every cell a class, even NA."""
    if as_typed:
        return _classes(tables, names[0], numeric=False)
    columns = [infer_kind(tables[0], name) for name in names]
    if len(names) > 1 and (worded := next((each for each in columns if each["kind"] in ("category", "date")), None)):
        raise InputError(
            f"{tables[0].path}: the target {shown(worded['name'])} holds "
            f"{'dates' if worded['kind'] == 'date' else 'categories'}, but data.task or the loss asks for quantities. "
            "Remove that setting, or this target."
        )
    task = task or _infer_task(tables[0], columns)
    if task == "classification" and len(names) == 1:
        return _classes(tables, names[0], numeric=columns[0]["kind"] != "category")
    values = []
    for column in columns:
        warn_of_bounds(tables[0], column)
        parts = [read_values(table, as_quantity(column), _NOT_A_NUMBER if len(names) == 1 else "") for table in tables]
        if task == "classification":
            problem = "is not 0 or 1, as each of several class targets must be. Set data.task=regression."
            for table, part in zip(tables, parts, strict=True):
                table.refuse(column["name"], (part != 0) & (part != 1) & ~np.isnan(part), problem)
        values.append(np.concatenate(parts))
    y = np.stack(values, 1)
    known = ~np.isnan(y).any(1)
    y[~known] = 0
    units = {column["name"]: column for column in columns if "unit" in column}
    return Target(names, task, (), y[:, 0] if len(names) == 1 else y, known, units=units)


def as_quantity(column: dict[str, Any]) -> dict[str, Any]:
    return column if column["kind"] in ("boolean", "time") else {**column, "kind": "number"}


def read_weights(tables: Sequence[Chunk], name: str, known: np.ndarray, dtype: str) -> np.ndarray:
    """The sample weights of all the files' rows. A row whose target is not `known` needs none."""
    for table in tables:
        table.require(name, "data.weight")
    column, parts, start = as_quantity(infer_kind(tables[0], name)), [], 0
    for table in tables:
        parts.append(np.where(known[start : start + table.rows], read_values(table, column), 0))
        if (row := first_bad_weight(parts[-1], dtype)) is not None:
            raise table.fault(name, row, "is no weight. data.weight needs a number that is 0 or more in every row.")
        start += table.rows
    return np.concatenate(parts).astype(dtype)


def _infer_task(table: Chunk, columns: list[dict[str, Any]]) -> TargetKind:
    if len(columns) > 1:
        return "classification" if all(is_yes_or_no(table, each) for each in columns) else "regression"
    column, name = columns[0], columns[0]["name"]
    if column["kind"] == "date":
        raise InputError(
            f"{table.path}: the target {shown(name)} holds dates. Make it a number, such as days from now."
        )
    if column["kind"] not in ("number", "time"):
        return "classification"
    distinct = present_text(table, name).drop_null().unique()
    if column["kind"] == "time":
        return "classification" if len(distinct) <= min(_FEW, table.rows / 2) else "regression"
    few = table.reading.version < 2 and len(distinct) <= _FEW  # since then, such a column is of categories
    if few and not all(is_number(cell, column.get("unit")) for cell in distinct.to_pylist()):
        return "classification"  # such as 1, 2 and 3+
    values = read_values(table, column, _NOT_A_NUMBER)
    values = values[~np.isnan(values)]
    if (values != np.floor(values)).any():
        return "regression"
    labels = np.unique(values)
    repeated = 2 * len(labels) <= len(values)
    if len(labels) <= 2 or (len(labels) <= _FEW and repeated):
        return "classification"
    if repeated and labels[0] in (0, 1) and labels[-1] - labels[0] + 1 == len(labels):
        raise InputError(
            f"{table.path}: the target {shown(name)} has each whole number from {labels[0]:.0f} to {labels[-1]:.0f}, "
            "which could be classes or quantities. Set data.task=classification or data.task=regression."
        )
    return "regression"


def is_yes_or_no(table: Chunk, column: dict[str, Any]) -> bool:
    cells = present_text(table, column["name"]).drop_null().unique()[:9].to_pylist()
    return column["kind"] == "boolean" or set(map(identity, cells)) <= {"0", "1"}


def _classes(tables: Sequence[Chunk], name: str, numeric: bool) -> Target:
    """Reads a target of classes. Among words, NA and None are labels; among numbers they mark a missing one."""
    parts, path = [read_labels(table, name) for table in tables], tables[0].path
    spellings: dict[str, str] = {}
    for label in (label for part in parts for label in part.typed):
        if label and not (numeric and label.lower() in tables[0].reading.missing_marks):
            spellings.setdefault(identity(label), label)
    if len(spellings) > MAX_CLASSES:
        raise InputError(
            f"{path}: the target {shown(name)} has {len(spellings):,} classes, above the limit of {MAX_CLASSES:,}. "
            "Is it the right column, and not a quantity?"
        )
    labels = in_order(set(spellings.values()))
    y = np.concatenate([numbered(part, labels) for part in parts])
    warn_of_lookalikes(tables[0], name, labels)
    for label in (label for label in labels if label.lower() in ("na", "n/a", "#n/a", "nan", "null", "?")):
        log.warning("%s: %s counts as a class. If it marks a missing one, list it in data.missing.", path, shown(label))
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", label) for label in labels)
    return Target([name], "classification", tuple(map(int, labels) if whole else labels), y, y >= 0)


def warn_of_rows_without(table: Chunk, names: Sequence[str], known: np.ndarray, fix: bool = False) -> None:
    """Names the marks that were taken for a missing target. With `fix`, says how to make classes of them."""
    if known.all():
        return
    cells = (table.text(name).filter(~known).unique()[:100].to_pylist() for name in names)
    marks = sorted(
        {cell.strip() for each in cells for cell in each if cell.strip().lower() in table.reading.missing_marks} - {""}
    )
    text = f"{table.path}: left out {np.count_nonzero(~known)} of its rows for having no target, the first at "
    text += f"{table.locate(int(known.argmin()))}."
    if marks:
        text += f" That includes those marked {some(map(shown, marks))}."
    if marks and fix:
        text += f" If those are classes, keep them by adding {shown(names[0])} to data.categorical."
    log.warning("%s", text)


def check_classes(target: Target, rows: np.ndarray, table: Chunk) -> None:
    """Refuses training rows of one class, and warns of classes that they lack."""
    counts, name = np.bincount(target.y[rows], minlength=len(target.classes)), shown(target.names[0])
    if np.count_nonzero(counts) < 2:
        raise InputError(
            f"{table.path}: the target {name} has one class only, {shown(target.classes[counts.argmax()])}, in the "
            "training rows. Add rows of another, or check data.target."
        )
    if not counts.all():
        absent = some(target.classes[index] for index in np.flatnonzero(counts == 0))
        log.warning("%s: no training row has the class %s, so the model cannot learn it.", table.path, absent)
