"""Telling what a column holds, and reading it as that."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlrun.data.table.chunk import Chunk
from mlrun.data.table.dates import are_day_numbers, find_day_first, holds_dates, is_date, read_dates
from mlrun.data.table.numbers import (
    FALSE,
    TRUE,
    common_unit,
    holds_numbers,
    is_number,
    present_text,
    read_booleans,
    read_numbers,
)

_SAMPLE = 2_000
_DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datum|fecha|when|timestamp)($|[\W_]))|[a-z]Date$")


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


def infer_input(chunk: Chunk, name: str) -> dict[str, Any]:
    """As `infer_kind`, but numbers may be dates if the column's name says so."""
    column = infer_kind(chunk, name)
    plain = column == {"name": name, "kind": "number"}
    if plain and _DATE_NAME.search(name) and are_day_numbers(read_values(chunk, column)):
        return {"name": name, "kind": "date", "day_first": chunk.reading.day_first}
    return column


def read_values(chunk: Chunk, column: Mapping[str, Any], fix: str = "") -> np.ndarray:
    """A column that is not of categories, as float64 with NaN for a missing value."""
    name = column["name"]
    if column["kind"] == "date":
        found = find_day_first(chunk, name)
        return read_dates(chunk, name, column.get("day_first") if found is None else found)
    if column["kind"] == "boolean":
        return read_booleans(chunk, name)
    return read_numbers(chunk, name, column.get("unit"), fix)
