"""Telling what a column holds, and reading it as that."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from mlrun.data.listing import shown
from mlrun.data.table.amounts import Notation, common_style, factor, is_measure
from mlrun.data.table.chunk import Cells, Chunk
from mlrun.data.table.dates import (
    are_day_numbers,
    date_style,
    find_day_first,
    holds_dates,
    is_date,
    is_day_number,
    read_dates,
)
from mlrun.data.table.numbers import (
    FALSE,
    TRUE,
    as_amount,
    common_unit,
    holds_numbers,
    is_number,
    present_text,
    read_booleans,
    read_numbers,
)
from mlrun.data.table.times import holds_times, is_time, read_times, time_style

log = logging.getLogger(__name__)

ENOUGH_ROWS = 20  # to say anything about a column
_SAMPLE = 2_000
_FEW = 20  # different cells, which lose little by being categories
_DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datum|fecha|when|timestamp)($|[\W_]))|[a-z]Date$")
_CODE = re.compile(r"(?=.*[0-9])(?:\S+$|.*[A-Z])")
_SEASON = re.compile(r"[0-9]{2}([0-9]{2})[-/]([0-9]{2})")

Sample = Counter[str]


def sample_rows(count: int) -> np.ndarray:
    """A sample of row numbers, at an irrational stride so that no pattern in the rows lines up with it."""
    if count <= _SAMPLE:
        return np.arange(count)
    return np.unique((np.arange(_SAMPLE) * 0.6180339887498949 % 1 * count).astype(np.int64))


def infer_kind(chunk: Chunk, name: str) -> dict[str, Any]:
    """Describes a column by what most of its cells are. Reading it then refuses any cell that does not fit."""
    cells, version = chunk.cells(name), chunk.reading.version
    if holds_numbers(cells):
        return {"name": name, "kind": "number"}
    if holds_dates(cells):
        return {"name": name, "kind": "date", "day_first": chunk.reading.day_first}
    if holds_times(cells) and version > 1:
        return {"name": name, "kind": "time", "clock": pa.types.is_time(cells.type)}
    present = present_text(chunk, name).drop_null()
    if not len(present):
        return {"name": name, "kind": "number"}
    sample = _sample(present, version)
    dates = [cell for cell in sample if is_date(cell, version)]
    if dates and version > 1:
        dates += filter(is_day_number, sample)
    if _mostly(sample, dates) and not _are_seasons(sample, version):
        style = date_style(sample) if version > 1 else {}
        return {"name": name, "kind": "date", "day_first": find_day_first(chunk, name), **style}
    if version > 1 and _mostly(sample, filter(is_time, sample)) and (style := time_style(sample) or {}):
        return {"name": name, "kind": "time", **style}
    if (number := _number_style(sample) if version > 1 else _one_unit(sample)) is not None:
        return {"name": name, "kind": "number", **number}
    words = (cell.lower() in TRUE + FALSE for cell in present.unique()[:100].to_pylist())
    return {"name": name, "kind": "boolean" if all(words) else "category"}


def infer_input(chunk: Chunk, name: str) -> dict[str, Any]:
    """As `infer_kind`, but numbers may be dates if the column's name says so."""
    column = infer_kind(chunk, name)
    plain = column == {"name": name, "kind": "number"}
    if plain and _DATE_NAME.search(name) and are_day_numbers(read_values(chunk, column), chunk.reading.version):
        return {"name": name, "kind": "date", "day_first": chunk.reading.day_first}
    return column


def warn_of_bounds(chunk: Chunk, column: Mapping[str, Any]) -> None:
    if "bound" in column:
        message = "%s: a bound such as %s in the column %s counts as its number."
        log.warning(message, chunk.path, shown(column["bound"]), shown(column["name"]))


def read_values(chunk: Chunk, column: Mapping[str, Any], fix: str = "") -> np.ndarray:
    """A column that is not of categories, as float64 with NaN for a missing value."""
    name = column["name"]
    if column["kind"] == "date":
        found = find_day_first(chunk, name)
        return read_dates(chunk, name, column.get("day_first") if found is None else found, column)
    if column["kind"] == "time":
        return read_times(chunk, name, column)
    if column["kind"] == "boolean":
        return read_booleans(chunk, name)
    return read_numbers(chunk, name, column, fix)


def _sample(present: Cells, version: int) -> Sample:
    sample = Counter(present.take(sample_rows(len(present))).to_pylist())
    if version > 1 and len(sample) <= _FEW:  # then one rare cell, such as 3+, decides
        counts = present.value_counts()[:_SAMPLE]
        return Counter(dict(zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True)))
    return sample


def _mostly(sample: Sample, cells: Iterable[str]) -> bool:
    fitting = list(cells)
    rows = sum(sample[cell] for cell in fitting) / sample.total()
    return rows >= 0.95 or (rows >= 0.5 and 2 * len(fitting) >= len(sample))


def _are_seasons(sample: Sample, version: int) -> bool:
    """Whether all cells are seasons such as 2011-12, which beside 2010-11 is no month."""
    seasons = map(_SEASON.fullmatch, sample)
    return version > 1 and all(each and (int(each[1]) + 1) % 100 == int(each[2]) for each in seasons)


def _one_unit(sample: Sample) -> dict[str, Any] | None:
    """The style of a column of numbers under rules 1, which knew only bare numbers and one unit."""
    unit = common_unit(sample)
    if not _mostly(sample, (cell for cell in sample if is_number(cell, unit))):
        return None
    return {"unit": unit} if unit else {}


def _number_style(sample: Sample) -> dict[str, Any] | None:
    """The style of a column of numbers, or None if the cells are not numbers, though many may look it."""
    amounts = {cell: found for cell in sample if (found := as_amount(cell))}
    notations: Counter[Notation] = Counter()
    for cell, (_, notation) in amounts.items():
        notations[notation] += sample[cell]
    style = common_style(notations)
    unit = style.get("unit", "")
    few = len(sample) <= _FEW and 2 * len(sample) <= sample.total()
    odd = [cell for cell in sample if cell not in amounts or factor(amounts[cell][1], style) is None]
    inexact = [cell for cell, (_, found) in amounts.items() if found.inexact]
    if unit[:1].isalpha() and not is_measure(unit) and not any(each.currency for each in notations):
        # Letters that are no known unit count as one only if every number has the same.
        bare = sum(count for each, count in notations.items() if not each.unit)
        if notations.total() - bare == 1 < bare:  # a slip, which reading then names
            style, odd = {}, [cell for cell in sample if cell not in amounts or amounts[cell][1].unit]
        elif any(cell in amounts for cell in odd) or ((odd or bare) and any(each.code for each in notations)):
            return None
    if few and (inexact or sum(sample[cell] for cell in odd) > 1) and not any(each.currency for each in notations):
        return None
    codes = [cell for cell in odd if cell not in amounts and _CODE.match(cell)]
    if len(codes) > max(2, len(odd) / 2, len(sample) / 20):  # as tickets 113803 and PC 17599 are
        return None
    # A word or two among many different numbers marks a missing value, however often it occurs.
    if not (_mostly(sample, amounts) or (len(amounts) > _FEW and len(odd) <= 2)):
        return None
    if bound := next((cell for cell in inexact if not cell[-1].isalpha()), None):
        style["bound"] = bound
    if unit == "%" and any(
        not found.unit and not re.match(r"0*[.,]|[01]$", digits) for digits, found in amounts.values()
    ):
        style["bare_percent"] = True  # 45% above a bare 32, which a workbook would have stored as 0.32
    return style
