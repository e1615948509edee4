"""Rows that are not data: repeated names, notes and totals."""

import contextlib
import itertools
import logging
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlrun.data.listing import shown
from mlrun.data.table.chunk import Cells, Chunk, folded
from mlrun.data.table.header import is_value, unnamed
from mlrun.data.table.kinds import infer_kind, read_values, spread
from mlrun.data.table.numbers import holds_numbers, is_number, present_text
from mlrun.errors import InputError

log = logging.getLogger(__name__)

_TOTAL = r"(?:(?:grand )?totals?|sum|summe|gesamt|totaal|totale|итого|合计|合計):?"
_SUBTOTAL = rf"(?i)^\s*(?:{_TOTAL}|(?:sub-? ?|grand )?totals?\b.*|.*\b(?:sub)?total:?|zwischensumme|insgesamt)\s*$"
_AVERAGE = r"(?:average|avg\.?|mean|median|mittelwert|moyenne|promedio):?"
_STATISTIC = r"(?:min|max|minimum|maximum|count|n|sd|std\.?(?: ?dev\.?)?|stdev|standard deviation):?"
_NOTE = re.compile(
    r"(?:(?:data )?sources?|(?:foot)?notes?|n\.?b\.?|quellen?|fuente|fonte|key|legend) ?(?::.*)?|(?:#|//|\*+|[†‡]) .*"
    r"|(?:©|copyright |generated (?:on|by|at)|(?:last )?updated|\*+[^\W\d_]).*|[-=+_:| ]{3,}"
    r"|\([0-9]+ rows?(?: affected)?\)",
    re.IGNORECASE | re.DOTALL,
)
_TAIL = 40  # rows, among which notes and totals are looked for
_SUMMED = 20  # columns, which are enough to tell a row of totals


def is_note(cells: Sequence[str]) -> bool:
    """Whether a row that is not as wide as the table is a remark, rather than data that is damaged."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    if _NOTE.fullmatch(filled[0]):
        return True
    sentence = len(filled[0].split()) > 3 and all(cell.startswith(" ") for cell in cells[1:] if cell)
    return sentence or (len(cells) == 1 and not is_value(filled[0]))


def data_rows(chunk: Chunk, first: bool, last: bool) -> Chunk:
    """`first` and `last` say whether the chunk begins and ends its file."""
    if chunk.laid_out and chunk.reading.version > 1:
        chunk = _leave_out(chunk, _repeated_names(chunk), "the column names again")
        chunk = _leave_out(chunk, _notes_below(chunk) if last else [], "a note")
        chunk = _leave_out(chunk, _notes_within(chunk), "a note or heading")
        chunk = _leave_out(chunk, _summary_below(chunk) if last else [], "this row of totals or averages")
        return _leave_out(chunk, _sums(chunk, whole=first and last), "this row of totals")
    return _leave_out(chunk, _last_total(chunk) if last else [], "this row of totals")


def _leave_out(chunk: Chunk, rows: Sequence[int], what: str) -> Chunk:
    if not len(rows):
        return chunk
    more = f", and {len(rows) - 1:,} more like it" if len(rows) > 1 else ""
    begins = shown(next(iter(_filled(chunk, min(rows)).values()), ""))
    log.warning("%s, %s: left out %s (%s)%s.", chunk.path, chunk.locate(min(rows)), what, begins, more)
    return chunk.without(np.isin(np.arange(chunk.rows), rows))


def _filled(chunk: Chunk, row: int) -> dict[str, str]:
    cells = ((name, cells[row].as_py()) for name, cells in chunk.columns.items())
    return {name: text for name, cell in cells if cell is not None and (text := str(cell).strip())}


def _text_columns(chunk: Chunk) -> Iterator[str]:
    return (name for name, cells in chunk.columns.items() if cells.type == pa.string())


def _occurs_once(chunk: Chunk, name: str, cell: str) -> bool:
    return bool(pc.sum(pc.equal(pc.utf8_trim_whitespace(chunk.text(name)), cell)).as_py() == 1)


def _repeated_names(chunk: Chunk) -> list[int]:
    """As where files were joined, or pages printed."""
    names = [name for place, name in enumerate(chunk.columns) if name != unnamed(place) and not is_number(name)]
    if not names or any(holds_numbers(chunk.columns[name]) for name in names):
        return []
    rows = np.arange(chunk.rows)
    for name in names:
        cells = chunk.text(name).take(rows)
        spellings = [cell for cell in pc.filter(cells, _has(cells, name)).unique().to_pylist() if _same(cell, name)]
        rows = rows[np.asarray(pc.is_in(cells, pa.array(spellings, pa.string())))]
        if not len(rows):
            break
    return rows.tolist()


def _has(cells: Cells, name: str) -> Cells:
    return pc.match_substring(cells, name.split()[0], ignore_case=True)


def _same(cell: str, name: str) -> bool:
    return folded(cell.lstrip("\ufeff").strip('"')) == folded(name)


def _notes_within(chunk: Chunk) -> list[int]:
    """Rows with only a cell or two of words, of which one is marked as a note or stands in a column of values."""
    counts, most = np.zeros(chunk.rows, np.int32), 2 if len(chunk.columns) > 4 else 1
    for name, cells in chunk.columns.items():
        empty = cells.is_null() if holds_numbers(cells) else pc.equal(pc.utf8_trim_whitespace(chunk.text(name)), "")
        counts += ~np.asarray(empty, bool)
        if counts.min(initial=most + 1) > most:
            return []
    sparse, others = np.flatnonzero(counts <= most), np.flatnonzero(counts > most)
    notes: set[int] = set()
    for name in _text_columns(chunk) if len(others) > len(sparse) else ():
        cells = present_text(chunk, name)
        if words := [cell for cell in cells.take(sparse).drop_null().unique().to_pylist() if not is_value(cell)]:
            sample = cells.take(others[spread(len(others))]).drop_null().to_pylist()
            if sum(map(is_value, sample)) <= 0.95 * len(sample):
                words = list(filter(_NOTE.fullmatch, words))
            notes.update(sparse[np.asarray(pc.is_in(cells.take(sparse), pa.array(words, pa.string())))].tolist())
    return [row for row in sorted(notes) if not any(map(is_value, _filled(chunk, row).values()))]


def _notes_below(chunk: Chunk) -> list[int]:
    """The last rows, from the first of a run that is a sentence alone or is marked as a note."""
    start, width = chunk.rows, len(chunk.columns)
    for row in range(chunk.rows - 1, max(1, chunk.rows - _TAIL), -1):
        filled = _filled(chunk, row)
        if len(filled) > max(2, width / 2) or width < 2:
            break
        for name, cell in itertools.islice(filled.items(), 1):
            sentence = len(filled) == 1 and len(cell.split()) > 3 and len(_filled(chunk, 0)) > 1
            marked, adjoins = _NOTE.fullmatch(cell), start == row + 1
            if (sentence and adjoins) or (marked and (adjoins or width > 2)):
                start = row if _occurs_once(chunk, name, cell) else start
    return list(range(start, chunk.rows))


def _summary_below(chunk: Chunk) -> list[int]:
    """Last rows that begin with a word such as Total or Average, as no other row does, and have no other text."""
    rows, sure = [], False
    for row in range(chunk.rows - 1, max(1, chunk.rows - _TAIL), -1):
        filled = _filled(chunk, row)
        name, word = next(iter(filled.items()), ("", ""))
        rest = (cell for cell in filled.values() if cell != word and cell.lower() not in chunk.reading.gaps)
        labelled = re.fullmatch(f"{_TOTAL}|{_AVERAGE}|{_STATISTIC}", word, re.IGNORECASE)
        if not (labelled and all(map(is_value, rest)) and _occurs_once(chunk, name, word)):
            break
        rows.append(row)
        sure |= not re.fullmatch(_STATISTIC, word, re.IGNORECASE)  # Max may be a name
    return rows if sure else []


def _last_total(chunk: Chunk) -> list[int]:
    """A last row that begins with such a word, as no other row does, and has nothing else but plain numbers."""
    types = (cells.type for cells in chunk.columns.values() if cells[-1].is_valid and not holds_numbers(cells))
    if chunk.rows < 3 or any(each not in (pa.string(), pa.large_string()) for each in types):
        return []
    (name, word), *rest = _filled(chunk, chunk.rows - 1).items() or [("", "")]
    numbers = all(is_number(cell.strip("%$€£ ")) for _, cell in rest)
    labelled = re.fullmatch(_TOTAL, word, re.IGNORECASE)
    return [chunk.rows - 1] if labelled and numbers and _occurs_once(chunk, name, word) else []


def _sums(chunk: Chunk, whole: bool) -> list[int]:
    """Rows that add up others: any that say Total, and the first or last of a `whole` table whatever they say."""
    labelled = np.zeros(chunk.rows, bool)
    for name in itertools.islice(_text_columns(chunk), 3):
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
        if any(_agree(values[row], summed[stop] - summed[start], 2e-3) for start, stop in spans if stop > start):
            found.append(row)
    found = found if 2 * len(found) >= labelled.sum() else []  # or else they agree by chance
    parts = np.count_nonzero(np.nan_to_num(values), 0) > 5
    for row in ends:
        if _agree(values[row], np.where(parts, summed[-1] - values[row], np.nan), 1e-9):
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


def _agree(row: np.ndarray, sums: np.ndarray, tolerance: float) -> bool:
    """In at least half of the columns, since a year or a rate does not add up."""
    known = np.nan_to_num(row) != 0
    close = np.abs(row - sums)[known] <= tolerance * np.abs(row[known])
    return bool(close.any() and 2 * close.sum() >= len(close))
