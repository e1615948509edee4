"""Fitting each column's scaling or vocabulary on the training rows."""

import logging
import re
import unicodedata
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from mlrun.data.listing import shown
from mlrun.data.table.chunk import Chunk
from mlrun.data.table.header import unnamed
from mlrun.data.table.kinds import ENOUGH_ROWS, infer_input, read_values, sample_rows, warn_of_bounds
from mlrun.data.table.labels import identity, in_order
from mlrun.data.table.numbers import holds_numbers
from mlrun.data.table.preprocessor import CYCLES, caseless, read_categories
from mlrun.data.table.text import fit_text
from mlrun.errors import InputError

log = logging.getLogger(__name__)

IDS = "left out as ids"
CODES = "codes"  # in place of a key, for a column of numbers that was found to be categories
MAX_CATEGORIES = 50_000
_FEW_CATEGORIES = 100  # with more, one that occurs once is not worth an input
_WILD = 20  # a deviation of this many ranges between quartiles comes from a few values alone
_ROUNDING = 1.2e-7  # float32's
_NOT_A_NUMBER = (
    "Correct it or delete the row; or list it in data.missing; or add the column to data.categorical or data.ignore."
)


class Fitted(NamedTuple):
    column: dict[str, Any] | None  # None if it is of no use as an input
    kind: str  # in words


def fit_column(chunk: Chunk, name: str, role: str | None, rows: np.ndarray, trends: bool, robust: bool) -> Fitted:
    """Fits one column on the training `rows`. `role` is the key that names the column, if one does."""
    if role == "data.text":
        text = fit_text(chunk, name, rows)
        return Fitted(text, "text" if text else "left out as text in which nothing repeats")
    if role in ("data.categorical", CODES) or (column := infer_input(chunk, name))["kind"] == "category":
        return _fit_categories(chunk, name, role, rows)
    values = read_values(chunk, column, _NOT_A_NUMBER)
    if not role and name == unnamed(0) and unnamed(1) not in chunk.columns and _are_distinct_whole(values):
        return Fitted(None, "left out as row numbers")  # pandas and R write them under no name
    known = values[rows]
    missing = np.isnan(known)
    known = known[~missing] if missing.any() else known
    if not len(known):
        return Fitted(None, "left out as empty")
    mean, std = mean_and_std(known)
    low, high = float(known.min()), float(known.max())
    if chunk.reading.version > 1 and column["kind"] == "number" and not role and _is_rounding(low, high):
        std, low, high = 0.0, mean, mean
    if not std and not missing.any():
        return Fitted(None, "left out as constant")
    warn_of_bounds(chunk, column)
    column |= {"mean": mean, "std": std or 1.0, "flag_missing": bool(missing.any())}
    if robust and column["kind"] == "number":
        column |= _scaling_without_outliers(known, std)
    if column["kind"] == "date":
        column["cycles"] = [cycle for cycle, period in CYCLES.items() if _turns(known, period)]
    elif column["kind"] == "time":
        column["cycles"] = ["day"] if column.get("clock") else []
    elif not role and (code := _first_code(chunk, name)):
        message = "%s: the column %s is read as numbers. If %s is a code, add it to data.categorical."
        log.warning(message, chunk.path, shown(name), shown(code))
    if chunk.reading.version > 1 and column["kind"] != "boolean":
        column["limits"] = _limits(low, high, std, column["kind"] == "date" or trends)
    return Fitted(column, f"{column['kind']}s")


def _scaling_without_outliers(known: np.ndarray, std: float) -> dict[str, float]:
    """The median and the quartiles' range, where a few wild values would leave the rest equal in float32."""
    low, median, high = np.quantile(known[:: len(known) // 100_000 + 1], [0.25, 0.5, 0.75]).tolist()
    return {"mean": median, "std": high - low} if 0 < _WILD * (high - low) < std else {}


def _is_rounding(low: float, high: float) -> bool:
    """Whether values differ only as 0.3 and 0.1 + 0.2 do. Scaling would blow that up into a signal."""
    size = max(abs(low), abs(high))
    if size < 1e-12:  # what is left of a subtraction of numbers near 1 is a multiple of a small power of two
        return (low * 2**60).is_integer() and (high * 2**60).is_integer()
    return high - low <= _ROUNDING * size and high - low < 0.5


def _limits(low: float, high: float, std: float, trends: bool) -> list[float]:
    """Four bounds: beyond the inner two, a value counts as the nearer of them; beyond the outer two, as the mean.

    A network extrapolates without bound, so one slip of a decimal point would give an absurd prediction. There is more
    room for what grows with time, and for a column with a long tail, whose next record may be far beyond its last.
    """
    width = high - low
    near = 3 * width if trends else width / 4
    far = 100 * width if trends or width > 15 * std else 2 * width
    return [low - far, low - near, high + near, high + far]


def mean_and_std(values: np.ndarray) -> tuple[float, float]:
    mean = float(values.mean())
    # Compared, because the deviation of equal values can round to just above 0.
    if values[0] == values[-1] and (values == values[0]).all():
        return float(values[0]), 0.0
    centred = values - mean
    return mean, float(np.sqrt(np.square(centred, out=centred).mean()))


def warn_of_lookalikes(chunk: Chunk, name: str, labels: list[str]) -> None:
    """Warns of two words that differ only as a slip of typing would. Single letters often mean to."""
    seen: dict[str, str] = {}
    for label in labels:
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if len(key) > 1 and seen.setdefault(key, label) != label:
            message = "%s: %s and %s in the column %s count as different."
            log.warning(message, chunk.path, shown(seen[key]), shown(label), shown(name))
            return


def _fit_categories(chunk: Chunk, name: str, role: str | None, rows: np.ndarray) -> Fitted:
    column: dict[str, Any] = {"name": name, "kind": "category", **({"codes": True} if role == CODES else {})}
    labels = read_categories(chunk, column)
    counts: Counter[str] = Counter()
    for label, count in zip(labels.typed, np.bincount(labels.which[rows]).tolist(), strict=False):
        if count:
            counts[identity(label)] += count
    filled = len(rows) - counts[""]
    if role in (None, CODES) and filled >= ENOUGH_ROWS and len(counts) > 0.9 * filled:
        return Fitted(None, IDS)
    spellings = {caseless(label) for label in counts} if len(counts) < 20 else set()
    if len(counts) < 2 or (not role and chunk.reading.version > 1 and len(spellings) == 1 and len(min(spellings)) > 2):
        return Fitted(None, "left out as constant")
    kept = {label for label, count in counts.items() if count > 1 or len(counts) <= _FEW_CATEGORIES}
    kept = kept or (set(counts) if role == "data.keep" else kept)
    if len(kept) > MAX_CATEGORIES:
        raise InputError(
            f"{chunk.path}: the column {shown(name)} has {len(kept):,} categories, above the limit of "
            f"{MAX_CATEGORIES:,}. Add it to data.ignore."
        )
    if not kept:
        return Fitted(None, IDS)
    categories = in_order(kept)
    warn_of_lookalikes(chunk, name, categories)
    return Fitted(column | {"categories": categories}, "categories")


def _turns(seconds: np.ndarray, period: float) -> bool:
    """Whether the dates cover the cycle, and lie at more than one place in it."""
    return bool(np.ptp(seconds) >= 0.9 * period and np.ptp(seconds % period) > 0)


def _are_distinct_whole(values: np.ndarray) -> bool:
    head = values[:2_000]
    return bool((head == np.floor(head)).all()) and len(np.unique(head)) == len(head)


def _first_code(chunk: Chunk, name: str) -> str | None:
    """The first cell that has a leading zero, as the postal code 02139 does."""
    sample = [] if holds_numbers(chunk.cells(name)) else chunk.text(name).take(sample_rows(chunk.rows)).to_pylist()
    return next((cell for cell in sample if re.fullmatch(r"0[0-9]{2,}", cell)), None)
