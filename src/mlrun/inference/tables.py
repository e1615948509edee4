"""New tables, from a file or from memory, read by a run's saved preprocessing."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from mlrun.config.schema import load_config
from mlrun.data.arrays import require_weight
from mlrun.data.dataset import ArraySplit
from mlrun.data.listing import shown, some
from mlrun.data.table.chunk import Chunk
from mlrun.data.table.kinds import infer_kind, read_values
from mlrun.data.table.labels import identity, numbered, read_labels
from mlrun.data.table.preprocessor import Preprocessor
from mlrun.data.table.settings import Table
from mlrun.data.table.target import as_quantity, read_weights, warn_of_rows_without
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.tasks.saved_run import SavedRun
from mlrun.wording import plural

log = logging.getLogger(__name__)

_MOST_NOTES = 8


def table_parts(
    saved: SavedRun, source: Any, rows: int, keep: Sequence[str], settings: Sequence[str]
) -> Iterator[tuple[Arrays, dict[str, Any]]]:
    """The inputs of `rows` rows at a time, with their cells in the columns to `keep`."""
    preprocessor = Preprocessor(saved.preprocessing, saved.config.dtype)
    gaps, waiting, kept = _Gaps(saved.preprocessing["columns"]), dict[str, np.ndarray](), dict[str, Any]()

    def part(start: int) -> tuple[Arrays, dict[str, Any]]:
        x = preprocessor.expand({name: array[start : start + rows] for name, array in waiting.items()})
        return x, {name: cells[start : start + rows] for name, cells in kept.items()}

    # Rounding follows a batch's size, so batches are cut alike wherever the file's chunks happen to end.
    for chunk in _chunks(saved, preprocessor, source, keep, settings):
        for name in keep:
            cells = chunk.text(name if chunk.sparse else chunk.require(name, "--keep"))
            pieces = [*getattr(kept.get(name), "chunks", ()), *getattr(cells, "chunks", [cells])]
            kept[name] = pa.chunked_array(pieces, pa.string())
        compact = preprocessor.compact([chunk])
        gaps.add(chunk, compact["codes"])
        waiting = {name: np.concatenate([waiting.get(name, new[:0]), new]) for name, new in compact.items()}
        whole = len(waiting["codes"]) // rows * rows
        yield from map(part, range(0, whole, rows))
        waiting, kept = ({name: cells[whole:] for name, cells in each.items()} for each in (waiting, kept))
    if len(waiting.get("codes", ())):
        yield part(0)
    gaps.warn()


class _Gaps:
    """Cells that the model has to do without, or cannot take as they are, which would otherwise pass unnoticed."""

    def __init__(self, columns: Sequence[Mapping[str, Any]]) -> None:
        self._categories = [each["name"] for each in columns if each["kind"] == "category"]
        self._numbers = [each for each in columns if "mean" in each]
        self._counts, self._first = Counter[tuple[str, str, str]](), dict[tuple[str, str, str], str]()

    def add(self, chunk: Chunk, codes: np.ndarray) -> None:
        for name, unseen in zip(self._categories, (codes < 0).T, strict=True):
            self._count(chunk, unseen, name, "a category that training did not use", "none of the known ones")
        for column in self._numbers:
            name, values = column["name"], read_values(chunk, column)
            if not column["flag_missing"]:
                self._count(chunk, np.isnan(values), name, "no value", "the training mean")
            if "limits" in column:
                lowest, low, high, highest = column["limits"]
                wild, beyond = (values < lowest) | (values > highest), (values < low) | (values > high)
                self._count(chunk, wild, name, "a value far outside training's range", "the training mean")
                self._count(chunk, beyond & ~wild, name, "a value outside training's range", "one near its edge")

    def _count(self, chunk: Chunk, rows: np.ndarray, name: str, what: str, taken: str) -> None:
        if rows.any():
            self._counts[name, what, taken] += int(rows.sum())
            self._first.setdefault((name, what, taken), chunk.text(name)[int(rows.argmax())].as_py())

    def warn(self) -> None:
        for (name, what, taken), count in self._counts.most_common(_MOST_NOTES):
            rows, first = plural(count, "row"), self._first[name, what, taken]
            example = f", such as {shown(first)}" if first else ""
            log.warning("%s has %s in %s%s. That counts as %s.", shown(name), what, rows, example, taken)
        if len(self._counts) > _MOST_NOTES:
            log.warning("%d more columns have such cells.", len(self._counts) - _MOST_NOTES)


def labelled_table(saved: SavedRun, path: Path, settings: Sequence[str]) -> ArraySplit:
    preprocessor, target = Preprocessor(saved.preprocessing, saved.config.dtype), saved.preprocessing["target"]
    parts: list[dict[str, np.ndarray]] = []
    weight, gaps = saved.preprocessing.get("weight"), _Gaps(saved.preprocessing["columns"])
    for chunk in _chunks(saved, preprocessor, path, target["names"], settings):
        if not chunk.sparse:
            for name in target["names"]:
                chunk.require(name, "the run's data.target")
        y, labelled = _targets(saved, chunk, target)
        arrays = {**preprocessor.compact([chunk]), "y": y}
        gaps.add(chunk, arrays["codes"])
        if weight and not parts and chunk.find(weight) is None:
            log.warning("%s has no column %s, so its rows all weigh the same.", path, shown(weight))
            weight = None
        if weight:
            arrays["w"] = read_weights([chunk], weight, labelled, saved.config.dtype)
        parts.append({name: array[labelled] for name, array in arrays.items()})
        warn_of_rows_without(chunk, target["names"], labelled)
    gaps.warn()
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    if not len(arrays["y"]):
        raise InputError(f"{path}: no row has a value for {some(target['names'])}. Use `mlrun predict`.")
    split = ArraySplit(arrays, saved.config.dtype, transform=preprocessor.expand)
    require_weight({"scored": split}, path)
    return split


def _targets(saved: SavedRun, chunk: Chunk, target: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """`y` as training had it, and whether each row has all of it."""
    if "parts" not in target:
        return _classes(chunk, target, saved.classes) if saved.classes else _quantities(saved, chunk, target)
    alone = [{"names": [part["name"]], **part} for part in target["parts"]]
    found = [
        _classes(chunk, each, each["classes"]) if "classes" in each else _quantities(saved, chunk, each)
        for each in alone
    ]
    return np.stack([y for y, _ in found], 1, dtype=float), np.all([labelled for _, labelled in found], 0)


def _classes(chunk: Chunk, target: Mapping[str, Any], classes: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    name = target["names"][0]
    labels = read_labels(chunk, name)
    y = numbered(labels, list(map(str, classes)))
    missing = (*chunk.reading.missing_marks, str(target.get("ignored", "")))
    strange = (y < 0) & ~np.array([identity(label).lower() in missing for label in labels.typed])[labels.which]
    problem = f"is none of the model's classes: {some(classes, 20)}. Correct it or delete the row."
    chunk.refuse(name, strange, problem)
    return y.astype(np.int64), y >= 0


def _quantities(saved: SavedRun, chunk: Chunk, target: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    units = saved.described.get("units", {})
    columns = [units.get(name) or as_quantity(infer_kind(chunk, name)) for name in target["names"]]
    y = np.stack([read_values(chunk, column) for column in columns], 1)
    y = (y - np.array(target.get("mean", 0.0))) / np.array(target.get("std", 1.0))
    return y[:, 0] if len(columns) == 1 else y, ~np.isnan(y).any(1)


def _chunks(
    saved: SavedRun, preprocessor: Preprocessor, source: Any, keep: Sequence[str], settings: Sequence[str]
) -> Iterator[Chunk]:
    if isinstance(source, Path):
        return preprocessor.chunks(source, keep, **_reading(saved, settings))
    try:
        table = pa.Table.from_pylist(_alike(source)) if isinstance(source, list) else pa.table(source)
    except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            "This model takes a table: a path, a DataFrame, a dict of columns or a list of dicts, with one type in "
            f"each column ({error})."
        ) from error
    columns = dict(zip(table.column_names, table.columns, strict=True))
    chunk = Chunk(Path("The input"), preprocessor.reading, columns, len(table), lambda row: f"row {row}", "in memory")
    return iter([chunk] if chunk.rows else [])


def _alike(rows: list[Any]) -> list[dict[str, Any]]:
    """pyarrow takes its columns from the first row alone."""
    names = dict.fromkeys(name for row in rows for name in row.keys())  # noqa: SIM118
    return [names | row for row in rows]


def _reading(saved: SavedRun, settings: Sequence[str]) -> dict[str, Any]:
    """The fields of Reading that the user has set for this file."""
    table, keys = saved.config.data, [setting.partition("=")[0] for setting in settings]
    assert isinstance(table, Table)
    allowed = [f"data.{name}" for name in table.reading]
    for key in keys:
        if key not in allowed:
            raise InputError(f"{key} cannot be set for a new file. These can: {', '.join(allowed)}.")
    if settings:
        table = cast(Table, load_config(str(saved.run.dir / "config.yaml"), settings)[0].data)
    # Columns that training knew by position can only be found that way again.
    inherited = {"header": False, "shared": True} if table.header is False else {}
    return inherited | {name: value for name, value in table.reading.items() if f"data.{name}" in keys}
