"""Telling what each column holds, and fitting its scaling or vocabulary on the training rows."""

import logging
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from mlrun.data.listing import shown
from mlrun.data.table.chunk import Chunk
from mlrun.data.table.dates import are_day_numbers, find_day_first, holds_dates, is_date
from mlrun.data.table.header import unnamed
from mlrun.data.table.labels import Labels, identity, in_order, lookalikes, numbered, read_labels
from mlrun.data.table.numbers import FALSE, TRUE, common_unit, holds_numbers, is_number, present_text
from mlrun.data.table.preprocessor import CYCLES, read_values
from mlrun.errors import InputError

log = logging.getLogger(__name__)

IDS = "left out as ids"
MAX_CATEGORIES = 50_000
_FEW_CATEGORIES = 100  # with more, one that occurs once is not worth an input
_SAMPLE = 2_000
_ENOUGH_ROWS = 20  # to say that a column is an id, or the target again
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr|number|uuid)$|^id[\W_])|[a-z]I[dD]$")
_DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datum|fecha|when|timestamp)($|[\W_]))|[a-z]Date$")
_NOT_A_NUMBER = (
    "Correct it or delete the row; or list it in data.missing; or add the column to data.categorical or data.ignore."
)


class Fitted(NamedTuple):
    column: dict[str, Any] | None  # None if it is of no use as an input
    kind: str  # in words


def spread(count: int) -> np.ndarray:
    """A sample of row numbers, at an irrational stride so that no pattern in the rows lines up with it."""
    if count <= _SAMPLE:
        return np.arange(count)
    return np.unique((np.arange(_SAMPLE) * 0.6180339887498949 % 1 * count).astype(np.int64))


def infer_kind(chunk: Chunk, name: str) -> dict[str, Any]:
    """By what most cells are. Reading the column then refuses any cell that is not."""
    cells = chunk.cells(name)
    if holds_numbers(cells):
        return {"name": name, "kind": "number"}
    if holds_dates(cells):
        return {"name": name, "kind": "date", "day_first": chunk.reading.day_first}
    present = present_text(chunk, name).drop_null()
    if not len(present):
        return {"name": name, "kind": "number"}
    sample = Counter(present.take(spread(len(present))).to_pylist())

    def mostly(fitting: list[str]) -> bool:
        rows = sum(sample[cell] for cell in fitting) / sample.total()
        return rows >= 0.95 or (rows >= 0.5 and 2 * len(fitting) >= len(sample))

    if mostly([cell for cell in sample if is_date(cell)]):
        return {"name": name, "kind": "date", "day_first": find_day_first(chunk, name)}
    unit = common_unit(sample)
    if mostly([cell for cell in sample if is_number(cell, unit)]):
        return {"name": name, "kind": "number", **({"unit": unit} if unit else {})}
    words = (cell.lower() in TRUE + FALSE for cell in present.unique()[:100].to_pylist())
    return {"name": name, "kind": "boolean" if all(words) else "category"}


def fit_column(chunk: Chunk, name: str, categorical: bool, rows: np.ndarray, y: np.ndarray) -> Fitted:
    """`rows` are the training rows, and `y` is the first target of every row."""
    if categorical or (column := infer_kind(chunk, name))["kind"] == "category":
        return _fit_categories(chunk, name, categorical, rows, y)
    values = read_values(chunk, column, _NOT_A_NUMBER)
    if column["kind"] == "number" and "unit" not in column and _DATE_NAME.search(name) and are_day_numbers(values):
        column = {"name": name, "kind": "date", "day_first": chunk.reading.day_first}
        values = read_values(chunk, column)
    if name == unnamed(0) and unnamed(1) not in chunk.columns and _are_distinct_whole(values):
        return Fitted(None, "left out as row numbers")  # pandas and R write them under no name
    known = values[rows]
    missing = np.isnan(known)
    known = known[~missing] if missing.any() else known
    if not len(known):
        return Fitted(None, "left out as empty")
    mean, std = mean_and_std(known)
    if not std and not missing.any():
        return Fitted(None, "left out as constant")
    column |= {"mean": mean, "std": std or 1.0, "flag_missing": bool(missing.any())}
    if column["kind"] == "date":
        column["cycles"] = [cycle for cycle, period in CYCLES.items() if _turns(known, period)]
    elif _is_id(name, values):
        _warn(chunk, name, "looks like an id")
    elif code := _first_code(chunk, name):
        message = "%s: the column %s is read as numbers. If %s is a code, add it to data.categorical."
        log.warning(message, chunk.path, shown(name), shown(code))
    sample = rows[spread(len(rows))]
    if column["kind"] != "date" and _is_copy(values[sample], y[sample], column["kind"] == "number"):
        _warn(chunk, name, "looks like a copy of the target")
    return Fitted(column, f"{column['kind']}s")


def mean_and_std(values: np.ndarray) -> tuple[float, float]:
    mean = float(values.mean())
    # Compared, because the deviation of equal values can round to just above 0.
    if values[0] == values[-1] and (values == values[0]).all():
        return float(values[0]), 0.0
    centred = values - mean
    return mean, float(np.sqrt(np.square(centred, out=centred).mean()))


def warn_of_lookalikes(chunk: Chunk, name: str, labels: list[str]) -> None:
    if pair := lookalikes(labels):
        first, second = map(shown, pair)
        log.warning("%s: %s and %s in the column %s count as different.", chunk.path, first, second, shown(name))


def _fit_categories(chunk: Chunk, name: str, asked: bool, rows: np.ndarray, y: np.ndarray) -> Fitted:
    labels = read_labels(chunk, name)
    counts: Counter[str] = Counter()
    for label, count in zip(labels.typed, np.bincount(labels.which[rows]).tolist(), strict=False):
        if count:
            counts[identity(label)] += count
    filled = len(rows) - counts[""]
    if not asked and filled >= _ENOUGH_ROWS and len(counts) > 0.9 * filled:
        return Fitted(None, IDS)
    if len(counts) < 2:
        return Fitted(None, "left out as constant")
    kept = {label for label, count in counts.items() if count > 1 or len(counts) <= _FEW_CATEGORIES}
    if len(kept) > MAX_CATEGORIES:
        raise InputError(
            f"{chunk.path}: the column {shown(name)} has {len(kept):,} categories, above the limit of "
            f"{MAX_CATEGORIES:,}. Add it to data.ignore."
        )
    if not kept:
        return Fitted(None, IDS)
    categories = in_order(kept)
    warn_of_lookalikes(chunk, name, categories)
    sample = rows[spread(len(rows))]
    if _is_copy(numbered(Labels(labels.typed, labels.which[sample]), categories), y[sample], False):
        _warn(chunk, name, "looks like a copy of the target")
    return Fitted({"name": name, "kind": "category", "categories": categories}, "categories")


def _warn(chunk: Chunk, name: str, finding: str) -> None:
    log.warning("%s: the column %s %s. If it is one, add it to data.ignore.", chunk.path, shown(name), finding)


def _turns(seconds: np.ndarray, period: float) -> bool:
    """Whether the dates cover the cycle, and lie at more than one place in it."""
    return bool(np.ptp(seconds) >= 0.9 * period and np.ptp(seconds % period) > 0)


def _are_distinct_whole(values: np.ndarray) -> bool:
    head = values[:_SAMPLE]
    return bool((head == np.floor(head)).all()) and len(np.unique(head)) == len(head)


def _is_id(name: str, values: np.ndarray) -> bool:
    if len(values) < _ENOUGH_ROWS or not _are_distinct_whole(values):
        return False
    return bool(_ID_NAME.search(name)) or bool(np.ptp(values) < 1.5 * len(values))


def _first_code(chunk: Chunk, name: str) -> str | None:
    """A cell such as the postal code 02139."""
    sample = [] if holds_numbers(chunk.cells(name)) else chunk.text(name).take(spread(chunk.rows)).to_pylist()
    return next((cell for cell in sample if re.fullmatch(r"0[0-9]{2,}", cell)), None)


def _is_copy(values: np.ndarray, y: np.ndarray, ordered: bool) -> bool:
    """The same up to a change of units, or up to renaming."""
    values, y = values[~np.isnan(values)], y[~np.isnan(values)]
    if len(y) < _ENOUGH_ROWS:
        return False
    (one, first), (other, second) = (np.unique(each, return_inverse=True) for each in (values, y))
    if len(one) < 2 or len(other) < 2:
        return False
    if len(one) == len(other) <= len(y) / 4 and len(np.unique(first * len(other) + second)) == len(one):
        return True
    return ordered and bool(abs(np.corrcoef(values, y)[0, 1]) > 0.9999)
