"""From a table's settings to a Dataset: read, split, fit on the training rows, apply to all."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mlrun.data.arrays import require_known_labels, require_weight
from mlrun.data.dataset import ArraySplit, DataRequest, Dataset
from mlrun.data.equal_rows import find_copies, warn_of_shared_rows
from mlrun.data.listing import natural, shown, some
from mlrun.data.table.chunk import Chunk, Reading
from mlrun.data.table.fitting import CODES, IDS, fit_column
from mlrun.data.table.leaks.scan import Findings, scan_table
from mlrun.data.table.leaks.splitting import choose_split
from mlrun.data.table.mixed import fit_mixed, read_mixed
from mlrun.data.table.preprocessor import Preprocessor
from mlrun.data.table.reader import read_table
from mlrun.data.table.schema import TableSchema, listed
from mlrun.data.table.target import Target, check_classes, read_target, read_weights, warn_of_rows_without
from mlrun.data.table.text import is_free_text
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.settings import SettingError

log = logging.getLogger(__name__)

MAX_INPUTS = 200_000
# The keys that may name a column that an earlier one does.
_ALSO = {
    "data.target": ("data.categorical",),
    "data.weight": ("data.ignore",),
    "data.group_by": ("data.ignore", "data.keep", "data.categorical", "data.text"),
    "data.time_by": ("data.ignore", "data.keep", "data.categorical"),
    "data.keep": ("data.categorical",),
}


def load_table(settings: TableSchema, wanted: DataRequest) -> Dataset:
    data = _load(settings, wanted)
    pa.default_memory_pool().release_unused()  # the cells are gone, but pyarrow would keep their memory
    return data


def _load(settings: TableSchema, wanted: DataRequest) -> Dataset:
    table = read_table(settings.paths["train"], _reading(settings))
    roles = _roles(settings, table)
    if "text" in settings.detect:
        roles |= {name: "data.text" for name in table.columns if name not in roles and is_free_text(table, name)}
    alike = dataclasses.replace(table.reading, usual_decimal=table.decimal, shared=True)
    files = {split: table if split == "train" else read_table(path, alike) for split, path in settings.paths.items()}
    tables = list(files.values())
    target = _target(settings, tables, roles, wanted)
    rows = _rows_with_targets(settings, files, target)
    found = scan_table(table, roles, target, rows["train"]) if settings.rules > 1 else None
    how: dict[str, Any] = {}
    if settings.holds_out("val" in rows):
        usable = rows.pop("train")
        classes = next((each.y[usable] for each in target.parts or [target] if each.classes), None)
        (kept, held), how = choose_split(settings, table, usable, classes, found, roles)
        rows = {"train": usable[kept], "val": usable[held], **rows}
    if target.classes:
        check_classes(target, rows["train"], table)

    preprocessing = _fit(settings, table, roles, rows["train"], target, found, how.get("columns", []))
    y, scaled = target.y, target.task == "regression" and not wanted.own_loss
    if scaled:
        y, scaling = target.scaled(rows["train"], table)
        preprocessing["target"] |= scaling
    elif target.parts:
        y, meaning = fit_mixed(target, rows["train"], table, scales=not wanted.own_loss)
        preprocessing["target"] |= meaning
    preprocessor = Preprocessor(preprocessing, wanted.dtype)
    if not preprocessor.width:
        raise InputError(
            f"{table.path} gives 0 inputs, since every column but the target is left out. Check data.ignore, or name "
            "the columns to use in data.keep."
        )
    if preprocessor.width > MAX_INPUTS:
        raise InputError(
            f"{table.path} gives {preprocessor.width:,} inputs, but a model needs from 1 to {MAX_INPUTS:,}. "
            "Check its columns, and data.ignore."
        )
    arrays = {**preprocessor.compact(tables), "y": y}
    if settings.weight:
        preprocessing["weight"] = table.require(settings.weight)
        arrays["w"] = read_weights(tables, preprocessing["weight"], target.known, wanted.dtype)
    if len(files) > 1:
        _check_overlap(files, arrays, rows)
    whole = ArraySplit(arrays, wanted.dtype, transform=preprocessor.expand)
    splits = {split: whole.subset(numbers) for split, numbers in rows.items()}
    require_weight(splits, table.path)
    positive = settings.positive_class(target.classes, target.y[: table.rows])
    decode = preprocessor.decode if scaled else None
    split = how if found else {}
    return Dataset(splits, target.task, target.classes, preprocessing, decode, positive, split, units=target.units)


def _reading(settings: TableSchema) -> Reading:
    targets = listed(settings.target)
    labels = (*listed(settings.categorical), *listed(settings.text), *filter(None, [settings.group_column]))
    return Reading(**settings.reading, version=settings.rules, expected=targets, verbatim=(*targets, *labels))


def _roles(settings: TableSchema, table: Chunk) -> dict[str, str]:
    """The key that names each column that one does. Where two may, it is the one that says whether it is an input."""
    roles: dict[str, str] = {}
    named = vars(settings) | {"group_by": settings.group_column, "time_by": settings.time_column}
    for field in ("target", "weight", "group_by", "time_by", "ignore", "keep", "categorical", "text"):
        key = f"data.{field}"
        for name in listed(named[field] or ()):
            column = table.require(name, key)
            earlier = roles.setdefault(column, key)
            if earlier != key and key not in _ALSO.get(earlier, ()):
                raise SettingError(key, f"names {shown(name)}, as {earlier} does. Remove it from one.")
            if earlier != "data.target":
                roles[column] = key
    return roles


def _target(settings: TableSchema, tables: list[Chunk], roles: dict[str, str], wanted: DataRequest) -> Target:
    task = settings.task or wanted.task
    names = [name for name, key in roles.items() if key == "data.target"]
    for other in tables[1:]:
        for name in names:
            other.require(name, "data.target")
    as_typed = set(names) & {tables[0].find(name) for name in listed(settings.categorical)}
    if as_typed and task == "regression":
        raise SettingError("data.categorical", "names a target, which is only for a column of classes. Remove it.")
    if mixed := read_mixed(tables, names, task, as_typed, flags="mixed_targets" in settings.detect):
        return mixed
    target = read_target(tables, names, task, bool(as_typed))
    if as_typed or settings.rules == 1:
        return target
    target = target.without(wanted.ignore_index)
    if target.ignored is not None:
        message = "%s: the label %d is loss.ignore_index, so it counts as no target. Change that to keep it as a class."
        log.warning(message, tables[0].path, target.ignored)
    return target


def _rows_with_targets(settings: TableSchema, files: dict[str, Chunk], target: Target) -> dict[str, np.ndarray]:
    """The rows of each split that have a target, numbered through all the files."""
    rows, start = {}, 0
    for split, table in files.items():
        known = target.known[start : start + table.rows]
        if not known.any():
            raise InputError(f"{table.path}: no row has a value for {some(target.names)}. Check data.target.")
        warn_of_rows_without(table, target.names, known, fix=bool(target.classes))
        rows[split], start = start + np.flatnonzero(known), start + table.rows
        for each in target.parts or [target]:
            if each.classes and split != "train" and settings.rules > 1:
                require_known_labels(each.y[rows[split]], each.y[rows["train"]], each.classes, table.path)
    return rows


def _check_overlap(files: dict[str, Chunk], arrays: Arrays, rows: dict[str, np.ndarray]) -> None:
    others = [split for split in files if split != "train"]
    ends = np.cumsum([len(rows[split]) for split in ("train", *others)])
    y = arrays["y"].reshape(len(arrays["y"]), -1)
    rarest = [terms[:, :8] for name, terms in arrays.items() if name.startswith("terms/")]  # they tell texts apart
    columns = [column.__getitem__ for part in (arrays["dense"], arrays["codes"], *rarest, y) for column in part.T]
    copies = find_copies(np.concatenate([rows[split] for split in ("train", *others)]), columns)
    places = {str(files[split].path): np.arange(ends[index], ends[index + 1]) for index, split in enumerate(others)}
    warn_of_shared_rows(copies, ends[0], places)


def _fit(
    settings: TableSchema,
    table: Chunk,
    roles: dict[str, str],
    rows: np.ndarray,
    target: Target,
    found: Findings | None,
    split_by: list[str],
) -> dict[str, Any]:
    columns, kinds = [], dict[str, list[str]]()
    inputs = (None, "data.categorical", "data.text", "data.keep", *(["data.time_by"] if found else []))
    codes = found.codes if found else []
    for name in table.columns:
        role = roles.get(name)
        if found and not role and found.is_id(name):
            kinds.setdefault("left out, as it decides the split" if name in split_by else IDS, []).append(name)
        elif role in inputs:
            trends = bool(found and name in found.trending)
            role = CODES if name in codes else role
            column, kind = fit_column(table, name, role, rows, trends, robust="outliers" in settings.detect)
            columns += [column] if column else []
            known = column and column.get("categories", column.get("terms"))
            kinds.setdefault(kind, []).append(f"{name} ({len(known):,})" if known else name)
        elif role != "data.target":
            kinds.setdefault(f"left out by {role}", []).append(name)
    if ids := kinds.pop(IDS, None):
        message = (
            "%s: left out what looks like an id or free text: %s. data.keep uses it; data.ignore says it is so; "
            "data.text reads its words."
        )
        log.warning(message, table.path, some(map(shown, ids), 40))
    if coded := [column["name"] for column in columns if column.get("codes")]:
        message = "%s: took the numbers in %s for codes, and so for categories. data.keep leaves them numbers."
        log.warning(message, table.path, some(map(shown, coded), 40))
    _announce(table, kinds, target)
    reading = table.reading
    read = {"decimal": table.decimal, "encoding": reading.encoding, "missing": list(reading.missing)}
    return {
        "kind": "table",
        "reading": read | ({"version": reading.version} if found else {}),
        # By name, so that weights still fit a file whose columns have been moved.
        "columns": sorted(columns, key=lambda column: natural(column["name"])),
        "target": {"names": list(target.names)} | ({} if target.ignored is None else {"ignored": target.ignored}),
    }


def _announce(table: Chunk, kinds: dict[str, list[str]], target: Target) -> None:
    lines = [f"{table.path.name}: {table.rows:,} rows, {len(table.columns):,} columns ({table.form})"]
    lines += [f"  {kind}: {some(names, 40)}" for kind, names in kinds.items()]
    for each in target.parts or [target]:
        what = "regression" if each.task == "regression" else "a yes or no for each"
        if each.classes:
            what = f"{len(each.classes):,} classes: {_counted(each.classes, each.y[target.known])}"
        lines.append(f"  target: {some(each.names)}; {what}")
    log.info("%s", "\n".join(lines))


def _counted(classes: Sequence[Any], y: np.ndarray) -> str:
    return some((f"{label} ({count:,})" for label, count in zip(classes, np.bincount(y), strict=False)), 20)
