"""Finding rows of totals and averages."""

import contextlib
import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlrun.data.table.chunk import Cells, Chunk
from mlrun.data.table.header import is_value
from mlrun.data.table.kinds import infer_kind, read_values
from mlrun.data.table.numbers import holds_numbers, is_number
from mlrun.errors import InputError

_TOTAL = r"(?:(?:grand )?totals?|sum|summe|gesamt|totaal|totale|итого|合计|合計):?"
_SUBTOTAL = rf"(?i)^\s*(?:{_TOTAL}|(?:sub-? ?|grand )?totals?\b.*|.*\b(?:sub)?total:?|zwischensumme|insgesamt)\s*$"
_AVERAGE = r"(?:average|avg\.?|mean|median|mittelwert|moyenne|promedio):?"
_STATISTIC = r"(?:min|max|minimum|maximum|count|n|sd|std\.?(?: ?dev\.?)?|stdev|standard deviation):?"
_SUMMED = 20  # columns, which are enough to tell a row of totals


def summary_below(chunk: Chunk) -> list[int]:
    """Last rows that begin with a word such as Total or Average, as no other row does, and have no other text."""
    rows, sure = [], False
    for row in range(chunk.rows - 1, 1, -1):
        filled = chunk.filled(row)
        name, word = next(iter(filled.items()), ("", ""))
        rest = (cell for cell in filled.values() if cell != word and cell.lower() not in chunk.reading.gaps)
        labelled = re.fullmatch(f"{_TOTAL}|{_AVERAGE}|{_STATISTIC}", word, re.IGNORECASE)
        if not (labelled and all(map(is_value, rest)) and chunk.has_once(name, word)):
            break
        rows.append(row)
        sure |= not re.fullmatch(_STATISTIC, word, re.IGNORECASE)  # Max may be a name
    return rows if sure else []


def last_total(chunk: Chunk) -> list[int]:
    """A last row that begins with such a word, as no other row does, and has nothing else but plain numbers."""
    types = (cells.type for cells in chunk.columns.values() if cells[-1].is_valid and not holds_numbers(cells))
    if chunk.rows < 3 or any(each not in (pa.string(), pa.large_string()) for each in types):
        return []
    (name, word), *rest = chunk.filled(chunk.rows - 1).items() or [("", "")]
    numbers = all(is_number(cell.strip("%$€£ ")) for _, cell in rest)
    labelled = re.fullmatch(_TOTAL, word, re.IGNORECASE)
    return [chunk.rows - 1] if labelled and numbers and chunk.has_once(name, word) else []


def sums(chunk: Chunk, whole: bool) -> list[int]:
    """Rows that add up others: any that say Total, and the first or last of a `whole` table whatever they say."""
    labelled = np.zeros(chunk.rows, bool)
    for name in itertools.islice(chunk.text_columns, 3):
        if _may_say_total(chunk.text(name)):
            labelled |= np.asarray(pc.match_substring_regex(chunk.text(name), _SUBTOTAL), bool)
    ends = [row for row in _large_ends(chunk) if not labelled[row]] if whole and chunk.rows > 5 else []
    if not (ends or labelled.any()):
        return []
    values = _numbers(chunk)
    summed = np.cumsum(np.vstack([np.zeros(values.shape[1]), np.where(labelled[:, None], 0, np.nan_to_num(values))]), 0)
    marks = [-1, *np.flatnonzero(labelled).tolist(), chunk.rows]
    found = []
    for before, row, after in zip(marks, marks[1:], marks[2:], strict=False):
        spans = [(before + 1, row), (row + 1, after), (0, chunk.rows)]
        # Each figure may have been rounded.
        shares = ((_agreeing(values[row], summed[stop] - summed[start], 2e-3), stop - start) for start, stop in spans)
        # One column is evidence enough for a bare Total, but not for Total Recall.
        bare = any(re.fullmatch(f"(?:sub-? ?)?{_TOTAL}", cell, re.IGNORECASE) for cell in chunk.filled(row).values())
        if any(share >= 0.5 or (share and bare and count > 2) for share, count in shares):
            found.append(row)
    found = found if 2 * len(found) >= labelled.sum() else []  # or else they agree by chance
    parts = np.count_nonzero(np.nan_to_num(values), 0) > 5
    for row in ends:
        if _agreeing(values[row], np.where(parts, summed[-1] - values[row], np.nan), 1e-9) >= 0.5:
            found.append(row)
    return found


def _may_say_total(cells: Cells) -> bool:
    """Searching all the bytes at once is many times faster than matching each cell."""
    text = b"".join(part.buffers()[2] or b"" for part in getattr(cells, "chunks", [cells])).lower()
    return not text.isascii() or any(word in text for word in (b"tota", b"sum", b"gesamt"))


def _large_ends(chunk: Chunk) -> list[int]:
    """The first and last row, if some column has room there for the sum of a few others. It spares reading them all."""
    rows = np.arange(chunk.rows)
    values = np.nan_to_num(_numbers(chunk.without((rows > 30) & (rows < rows[-1]))))
    others = values[1:-1].sum(0)
    return [
        row for row, end in ((0, values[0]), (chunk.rows - 1, values[-1])) if ((end >= others) & (others > 0)).any()
    ]


def _numbers(chunk: Chunk) -> np.ndarray:
    """As (rows, columns), of the first columns that can be read as numbers."""
    columns = []
    for name in itertools.islice(chunk.columns, 2 * _SUMMED):
        with contextlib.suppress(InputError):
            column = infer_kind(chunk, name)
            columns += [read_values(chunk, column)] if column["kind"] == "number" else []
    return np.stack(columns[:_SUMMED], 1) if columns else np.zeros((chunk.rows, 0))


def _agreeing(row: np.ndarray, sums: np.ndarray, tolerance: float) -> float:
    """The share of the row's numbers that are the sums. It need not be all, since a year or a rate does not add up."""
    known = np.nan_to_num(row) != 0
    return float(np.mean(np.abs(row - sums)[known] <= tolerance * np.abs(row[known]))) if known.any() else 0.0
