"""From a table's settings to a Dataset: read, split, fit on the training rows, apply to all."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mlrun.data.arrays import require_weight
from mlrun.data.dataset import ArraySplit, Dataset, Wanted
from mlrun.data.holdout import Division
from mlrun.data.listing import natural, shown, some
from mlrun.data.table.chunk import Chunk, Reading
from mlrun.data.table.fitting import IDS, fit_column, infer_kind
from mlrun.data.table.labels import identity, numbered, read_labels
from mlrun.data.table.preprocessor import Preprocessor, read_values
from mlrun.data.table.reader import read_table
from mlrun.data.table.settings import Table, listed
from mlrun.data.table.target import Target, check_classes, read_target, read_weights
from mlrun.errors import InputError
from mlrun.settings import SettingError

log = logging.getLogger(__name__)

MAX_INPUTS = 200_000


def load_table(settings: Table, wanted: Wanted) -> Dataset:
    data = _load(settings, wanted)
    pa.default_memory_pool().release_unused()  # the cells are gone, but pyarrow would keep their memory
    return data


def _load(settings: Table, wanted: Wanted) -> Dataset:
    table = read_table(settings.paths["train"], _reading(settings))
    roles = _roles(settings, table)
    alike = dataclasses.replace(table.reading, usual_decimal=table.decimal, shared=True)
    files = {split: table if split == "train" else read_table(path, alike) for split, path in settings.paths.items()}
    tables = list(files.values())
    targets = [name for name, key in roles.items() if key == "data.target"]
    for other in tables[1:]:
        for name in targets:
            other.require(name, "data.target")
    target = read_target(tables, targets, settings.task or wanted.task)
    rows = _split(settings, files, target)
    if target.classes:
        check_classes(target, rows["train"], table)

    preprocessing = _fit(table, roles, rows["train"], target)
    y, scaled = target.y, target.task == "regression" and not wanted.own_loss
    if scaled:
        y, scaling = target.scaled(rows["train"], table)
        preprocessing["target"] |= scaling
    preprocessor = Preprocessor(preprocessing, wanted.dtype)
    if not 0 < preprocessor.width <= MAX_INPUTS:
        raise InputError(
            f"{table.path} gives {preprocessor.width:,} inputs, but a model needs from 1 to {MAX_INPUTS:,}. "
            "Check its columns, and data.ignore."
        )
    arrays = {**preprocessor.compact(tables), "y": y}
    if settings.weight:
        preprocessing["weight"] = table.require(settings.weight)
        arrays["w"] = read_weights(tables, preprocessing["weight"], target.known, wanted.dtype)
    whole = ArraySplit(arrays, wanted.dtype, transform=preprocessor.expand)
    splits = {split: whole.subset(numbers) for split, numbers in rows.items()}
    require_weight(splits, table.path)
    positive = settings.positive_class(target.classes, target.y[: table.rows])
    decode = preprocessor.decode if scaled else None
    return Dataset(splits, target.task, target.classes, preprocessing, decode, positive)


def _reading(settings: Table) -> Reading:
    targets = listed(settings.target)
    labels = (*listed(settings.categorical), *filter(None, [settings.group_by]))
    return Reading(
        separator=settings.separator_mark,
        encoding=settings.encoding,
        decimal=None if settings.decimal is None else "," if settings.decimal in ("comma", ",") else ".",
        header=settings.header,
        sheet=settings.sheet,
        day_first=settings.day_first,
        missing=listed(settings.missing),
        expected=targets,
        verbatim=(*targets, *labels),
    )


def _roles(settings: Table, table: Chunk) -> dict[str, str]:
    """The key that names each column that one does."""
    roles: dict[str, str] = {}
    for field in ("target", "weight", "group_by", "time_by", "ignore", "categorical"):
        key = f"data.{field}"
        for name in listed(getattr(settings, field) or ()):
            earlier = roles.setdefault(table.require(name, key), key)
            if earlier != key and not (field == "ignore" and earlier != "data.target"):
                raise SettingError(key, f"names {shown(name)}, as {earlier} does. Remove it from one.")
    return roles


def _split(settings: Table, files: dict[str, Chunk], target: Target) -> dict[str, np.ndarray]:
    """Each split's rows, numbered through all the files."""
    rows, start = {}, 0
    for split, table in files.items():
        known = target.known[start : start + table.rows]
        if not known.any():
            raise InputError(f"{table.path}: no row has a value for {some(target.names)}. Check data.target.")
        if not known.all():
            count, first = np.count_nonzero(~known), table.locate(int(known.argmin()))
            log.warning("%s: left out %d of its rows for having no target, the first at %s.", table.path, count, first)
        rows[split], start = start + np.flatnonzero(known), start + table.rows
    if not settings.holds_out("val" in rows):
        return rows
    usable = rows.pop("train")
    kept, held = _divide(settings, files["train"], usable, target.y[usable] if target.classes else None)
    return {"train": usable[kept], "val": usable[held], **rows}


def _divide(settings: Table, table: Chunk, rows: np.ndarray, classes: np.ndarray | None) -> Division:
    name = settings.group_by or settings.time_by
    if not name:
        return settings.divide(len(rows), classes)
    if settings.group_by:
        labels = read_labels(table, name)
        values = numbered(labels, sorted(set(map(identity, labels.typed)) - {""}))[rows]
        missing = values < 0
    else:
        column = infer_kind(table, name)
        column["kind"] = "date" if column["kind"] == "date" else "number"
        values = read_values(table, column, "data.time_by needs dates or numbers.")[rows]
        missing = np.isnan(values)
    if missing.any():
        raise table.fault(name, int(rows[missing.argmax()]), "leaves the row's split unknown. Fill it in.")
    return settings.divide_by_group(values, classes) if settings.group_by else settings.divide_by_time(values)


def _fit(table: Chunk, roles: dict[str, str], rows: np.ndarray, target: Target) -> dict[str, Any]:
    first_target = target.y.reshape(len(target.y), -1)[:, 0]
    columns, kinds = [], dict[str, list[str]]()
    for name in table.columns:
        role = roles.get(name)
        if role in (None, "data.categorical"):
            column, kind = fit_column(table, name, role is not None, rows, first_target)
            columns += [column] if column else []
            size = f" ({len(column['categories']):,})" if column and "categories" in column else ""
            kinds.setdefault(kind, []).append(name + size)
        elif role != "data.target":
            kinds.setdefault(f"left out by {role}", []).append(name)
    if ids := kinds.pop(IDS, None):
        message = "%s: left out what looks like an id or free text: %s. Add it to data.ignore to say so."
        log.warning(message, table.path, some(map(shown, ids), 40))
    _announce(table, kinds, target)
    reading = table.reading
    return {
        "kind": "table",
        "reading": {"decimal": table.decimal, "encoding": reading.encoding, "missing": list(reading.missing)},
        # By name, so that weights still fit a file whose columns have been moved.
        "columns": sorted(columns, key=lambda column: natural(column["name"])),
        "target": {"names": list(target.names)},
    }


def _announce(table: Chunk, kinds: dict[str, list[str]], target: Target) -> None:
    lines = [f"{table.path.name}: {table.rows:,} rows, {len(table.columns):,} columns ({table.form})"]
    lines += [f"  {kind}: {some(names, 40)}" for kind, names in kinds.items()]
    what = "regression" if target.task == "regression" else "a yes or no for each"
    if target.classes:
        what = f"{len(target.classes):,} classes: {_counted(target.classes, target.y[target.known])}"
    log.info("%s", "\n".join([*lines, f"  target: {some(target.names)}; {what}"]))


def _counted(classes: Sequence[Any], y: np.ndarray) -> str:
    return some((f"{label} ({count:,})" for label, count in zip(classes, np.bincount(y), strict=False)), 20)
