"""Several targets that are not all of one kind: each is classes or a quantity, and `y` has a column for each."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from mlrun.data.dataset import TargetKind, rarer_class
from mlrun.data.listing import shown
from mlrun.data.table.chunk import Chunk
from mlrun.data.table.kinds import infer_kind
from mlrun.data.table.target import Target, check_classes, is_yes_or_no, read_target
from mlrun.errors import InputError


def read_mixed(
    tables: Sequence[Chunk], names: Sequence[str], task: TargetKind | None, as_typed: Collection[str], flags: bool
) -> Target | None:
    """None if the targets are all quantities, or all yes or no. Without `flags`, a yes or no may be a quantity."""
    if len(names) < 2 or task == "regression":
        return None
    columns = {name: infer_kind(tables[0], name) for name in names}
    if dates := [name for name, column in columns.items() if column["kind"] == "date" and name not in as_typed]:
        raise InputError(f"{tables[0].path}: the target {shown(dates[0])} holds dates. Make it a number of days.")
    worded = {name for name, column in columns.items() if column["kind"] == "category" or name in as_typed}
    binary = {name for name, column in columns.items() if is_yes_or_no(tables[0], column)}
    if not worded and not (flags and not task and 0 < len(binary) < len(names)):
        return None
    parts = tuple(
        read_target(
            tables, [name], "classification" if task or name in worded | binary else "regression", name in as_typed
        )
        for name in names
    )
    y, known = np.stack([part.y for part in parts], 1, dtype=float), np.all([part.known for part in parts], 0)
    units = {name: style for part in parts for name, style in part.units.items()}
    return Target(names, "mixed", (), np.where(known[:, None], y, 0), known, parts=parts, units=units)


def fit_mixed(target: Target, rows: np.ndarray, table: Chunk, scales: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """`y`, with its quantities in standard deviations of the training `rows` if it `scales`, and what it means."""
    y, described = target.y.copy(), []
    for index, part in enumerate(target.parts):
        meaning: dict[str, Any] = {"name": part.names[0], "task": part.task}
        if part.classes:
            check_classes(part, rows, table)
            meaning["classes"] = list(part.classes)
            if len(part.classes) == 2:
                meaning["positive"] = rarer_class(part.y[: table.rows])
        elif scales:
            y[:, index], scaling = part.scaled(rows, table)
            meaning |= {key: value for key, (value,) in scaling.items()}
        described.append(meaning)
    return y, {"parts": described}
