"""Finding rows of totals and averages."""

import contextlib
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlrun.data.table.chunk import Chunk
from mlrun.data.table.header import is_value
from mlrun.data.table.kinds import infer_kind, read_values, sample_rows
from mlrun.data.table.numbers import holds_numbers, is_number
from mlrun.errors import InputError

_TOTAL = r"(?:(?:grand )?totals?|sum|summe|gesamt|totaal|totale|итого|合计|合計):?"
_SUBTOTAL = rf"(?i)^\s*(?:{_TOTAL}|(?:sub-? ?|grand )?totals?\b.*|.*\b(?:sub)?total:?|zwischensumme|insgesamt)\s*$"
_BARE_TOTAL = rf"(?i)^\s*(?:sub-? ?)?{_TOTAL}\s*$"
_AVERAGE = r"(?:average|avg\.?|mean|median|mittelwert|moyenne|promedio):?"
_STATISTIC = r"(?:min|max|minimum|maximum|count|n|sd|std\.?(?: ?dev\.?)?|stdev|standard deviation):?"
_SHORT = 1_000  # rows
_SUMMED = 20  # columns, which are enough to tell a row of totals


def summary_below(chunk: Chunk) -> list[int]:
    """Last rows that begin with a word such as Total or Average, as no other row does, and have no other text."""
    rows, sure = [], False
    for row in range(chunk.rows - 1, 1, -1):
        filled = chunk.filled(row)
        name, word = next(iter(filled.items()), ("", ""))
        rest = (cell for cell in filled.values() if cell != word and cell.lower() not in chunk.reading.missing_marks)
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


def says_total(chunk: Chunk, pattern: str = _SUBTOTAL) -> np.ndarray:
    """For each row, whether one of its first three cells of text matches."""
    labelled = np.zeros(chunk.rows, bool)
    for cells in map(chunk.text, chunk.text_columns[:3]):
        # Searching all the bytes at once is many times faster than matching each cell.
        texts = (bytes(part.buffers()[2] or b"").lower() for part in getattr(cells, "chunks", [cells]))
        if any(not text.isascii() or b"tota" in text or b"sum" in text or b"gesamt" in text for text in texts):
            labelled |= np.asarray(pc.match_substring_regex(cells, pattern), bool)
    return labelled


def large_ends(chunk: Chunk) -> list[int]:
    """The first and last row, where a number in it dwarfs a sample of its column, as the sum of a long one does."""
    ends, large = [0, chunk.rows - 1], np.zeros(2, bool)
    for values in _numbers(chunk.take(np.append(sample_rows(chunk.rows), ends), list(chunk.columns)[: 2 * _SUMMED])):
        most = np.abs(values[1:-1]).max(initial=0)
        large |= (np.abs(values[[0, -1]]) > 2 * most) & (most > 0)
    return list(itertools.compress(ends, large))


def sums(table: Chunk) -> list[int]:
    """Rows that add up others: any that say Total, and the first or last whatever they say."""
    labelled, count = says_total(table), table.rows
    totals = np.flatnonzero(labelled)
    ends = [0, count - 1] if count <= _SHORT else large_ends(table)  # which spares reading a long table twice
    ends = [row for row in ends if not labelled[row]]
    if not (ends or len(totals)):
        return []
    # A total may be of the rows since the one before, of those up to the next, or of all.
    marks = np.array([-1, *totals, count])
    starts = np.stack([marks[:-2] + 1, totals + 1, np.zeros_like(totals)])
    stops = np.stack([totals, marks[2:], np.full_like(totals, count)])
    figures, agreeing, ends_agreeing = np.zeros(count, np.int8), np.zeros(starts.shape, int), np.zeros(len(ends), int)
    for values in _numbers(table):
        running = np.cumsum(np.append(0, np.where(labelled, 0, values)))
        figures += values != 0
        agreeing += _agree(values[totals], running[stops] - running[starts], 2e-3)  # each figure may be rounded
        if np.count_nonzero(values) > 5:
            ends_agreeing += _agree(values[ends], running[-1] - values[ends], 1e-9)
    # Half of a row's figures are enough, since a year or a rate does not add up.
    # One is enough for a bare Total, but not for Total Recall.
    bare = says_total(table, _BARE_TOTAL)[totals] & (stops - starts > 2)
    found = totals[((agreeing > 0) & (bare | (2 * agreeing >= figures[totals]))).any(0)].tolist()
    if 2 * len(found) < len(totals):  # they agree by chance
        found = []
    return found + list(itertools.compress(ends, (ends_agreeing > 0) & (2 * ends_agreeing >= figures[ends])))


def _numbers(chunk: Chunk) -> Iterator[np.ndarray]:
    """The first columns that can be read as numbers, with 0 for a missing value."""
    found = 0
    for name in itertools.islice(chunk.columns, 2 * _SUMMED):
        with contextlib.suppress(InputError):
            if found < _SUMMED and (column := infer_kind(chunk, name))["kind"] == "number":
                yield np.nan_to_num(read_values(chunk, column))
                found += 1


def _agree(figures: np.ndarray, sums: np.ndarray, tolerance: float) -> np.ndarray:
    return (figures != 0) & (np.abs(figures - sums) <= tolerance * np.abs(figures))
