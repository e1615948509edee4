"""Rows that are not data: repeated names, notes and totals. And labels that stand for the rows below them."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlrun.data.listing import shown
from mlrun.data.table.chunk import Cells, Chunk, folded
from mlrun.data.table.header import is_value, unnamed
from mlrun.data.table.kinds import sample_rows
from mlrun.data.table.numbers import holds_numbers, is_number, present_text
from mlrun.data.table.totals import large_ends, last_total, says_total, summary_below, sums

log = logging.getLogger(__name__)

_NOTE = re.compile(
    r"(?:(?:data )?sources?|(?:foot)?notes?|n\.?b\.?|quellen?|fuente|fonte|key|legend) ?(?::.*)?|(?:#|//|\*+|[†‡]) .*"
    r"|(?:©|copyright |generated (?:on|by|at)|(?:last )?updated|\*+[^\W\d_]).*|[-=+_:| ]{3,}"
    r"|\([0-9]+ rows?(?: affected)?\)",
    re.IGNORECASE | re.DOTALL,
)
_TAIL = 40  # rows, among which notes are looked for


def is_note(cells: Sequence[str]) -> bool:
    """Whether a row that is not as wide as the table is a remark, rather than data that is damaged."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    if _NOTE.fullmatch(filled[0]):
        return True
    sentence = len(filled[0].split()) > 3 and all(cell.startswith(" ") for cell in cells[1:] if cell)
    return sentence or (len(cells) == 1 and not is_value(filled[0]))


def has_layout(chunk: Chunk) -> bool:
    """Whether a chunk's rows are searched for notes, totals and group labels."""
    return chunk.laid_out and chunk.reading.version > 1


def without_notes(chunk: Chunk, last: bool) -> Chunk:
    """Leaves out the rows that are plainly not data. `last` says whether the chunk ends its file."""
    if not has_layout(chunk):
        return _leave_out(chunk, last_total(chunk) if last else [], "this row of totals")
    chunk = _leave_out(chunk, _repeated_names(chunk), "the column names again")
    chunk = _leave_out(chunk, _notes_below(chunk) if last else [], "a note")
    chunk = _leave_out(chunk, _notes_within(chunk), "a note or heading")
    return _leave_out(chunk, summary_below(chunk) if last else [], "this row of totals or averages")


def resolve_groups(table: Chunk) -> Chunk:
    """Fills in group labels and leaves out the rows that add up others. It needs the whole table."""
    if not has_layout(table):
        return table
    # A row of totals may carry its group's label, or hide the labels by repeating Subtotal among them.
    table = _fill_labels(table)
    return _fill_labels(_leave_out(table, sums(table), "this row of totals"))


def may_have_groups(chunk: Chunk, first: bool, last: bool) -> bool:
    """Whether this part of a long table shows that `resolve_groups` might change the whole."""
    if not has_layout(chunk):
        return False
    ends = large_ends(chunk) if first or last else []
    if (first and (0 in ends or _may_have_labels(chunk))) or (last and chunk.rows - 1 in ends):
        return True
    return bool(says_total(chunk).any())


def warn_left_out(place: str, what: str, text: str, count: int) -> None:
    more = f", and {count - 1:,} more like it" if count > 1 else ""
    log.warning("%s: left out %s (%s)%s.", place, what, shown(text), more)


def _leave_out(chunk: Chunk, rows: Sequence[int], what: str) -> Chunk:
    if not rows:
        return chunk
    begins = next(iter(chunk.filled(min(rows)).values()), "")
    warn_left_out(f"{chunk.path}, {chunk.locate(min(rows))}", what, begins, len(rows))
    return chunk.take(np.delete(np.arange(chunk.rows), rows))


def _filled_cells(chunk: Chunk, name: str) -> Cells:
    """A column's cells, with null for an empty one."""
    if holds_numbers(chunk.columns[name]):
        return chunk.columns[name]
    cells = pc.utf8_trim_whitespace(chunk.text(name))
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _may_have_labels(chunk: Chunk) -> bool:
    """Whether the first column begins with distinct cells between runs of empty ones."""
    cells = _filled_cells(chunk.slice(0, 10_000), next(iter(chunk.columns)))
    filled = len(cells) - cells.null_count
    return bool(
        filled and cells[0].is_valid and filled <= 0.75 * len(cells) and pc.count_distinct(cells).as_py() == filled
    )


def _fill_labels(chunk: Chunk) -> Chunk:
    """Gives every row its group's label, where the first columns have it only once, as exported merged cells do."""
    if not _may_have_labels(chunk):
        return chunk
    columns, outer = dict(chunk.columns), None
    for name in list(chunk.columns)[:-1]:
        cells = _filled_cells(chunk, name)
        starts = np.asarray(cells.is_valid(), bool)
        if not 2 <= starts.sum() <= chunk.rows / 2 or not starts[0]:
            break
        # The outermost labels are all different, and those within begin again under each.
        if outer is None and (pc.count_distinct(cells).as_py() < starts.sum() or not _are_labels(cells, starts)):
            break
        if outer is not None and not (starts[outer].all() and starts.sum() > outer.sum()):
            break
        message = "%s: the column %s names each group of rows once, so its empty cells take the label above."
        log.warning(message, chunk.path, shown(name))
        columns[name], outer = pc.fill_null_forward(cells), starts
    return dataclasses.replace(chunk, columns=columns)


def _are_labels(cells: Cells, starts: np.ndarray) -> bool:
    """Whether sparse cells label groups: words, or numbers such as years that head groups of one size."""
    sizes = np.diff([*np.flatnonzero(starts), len(starts)])
    numbers = holds_numbers(cells) or all(map(is_value, cells.drop_null()[:20].to_pylist()))
    return bool(len(set(sizes[:-1])) == 1 < len(sizes) - 1 if numbers else np.mean(sizes > 1) > 0.5)


def _repeated_names(chunk: Chunk) -> list[int]:
    """Rows that repeat the header, as where files were joined or pages printed."""
    names = [name for place, name in enumerate(chunk.columns) if name != unnamed(place) and not is_number(name)]
    if not names or any(holds_numbers(chunk.columns[name]) for name in names):
        return []
    rows = np.arange(chunk.rows)
    for name in names:
        cells = chunk.text(name).take(rows)
        near = cells.filter(pc.match_substring(cells, name.split()[0], ignore_case=True)).unique().to_pylist()
        spellings = [cell for cell in near if folded(cell.lstrip("\ufeff").strip('"')) == folded(name)]
        rows = rows[np.asarray(pc.is_in(cells, pa.array(spellings, pa.string())))]
        if not len(rows):
            break
    return rows.tolist()


def _notes_within(chunk: Chunk) -> list[int]:
    """Rows with only a cell or two of words, of which one is marked as a note or stands in a column of values."""
    counts, most = np.zeros(chunk.rows, np.int32), 2 if len(chunk.columns) > 4 else 1
    for name in chunk.columns:
        counts += np.asarray(_filled_cells(chunk, name).is_valid(), bool)
        if counts.min(initial=most + 1) > most:
            return []
    sparse, others = np.flatnonzero(counts <= most), np.flatnonzero(counts > most)
    if len(others) <= len(sparse):
        return []
    notes: set[int] = set()
    for name in chunk.text_columns:
        cells = present_text(chunk, name)
        if words := [cell for cell in cells.take(sparse).drop_null().unique().to_pylist() if not is_value(cell)]:
            sample = cells.take(others[sample_rows(len(others))]).drop_null().to_pylist()
            if sum(map(is_value, sample)) <= 0.95 * len(sample):
                words = list(filter(_NOTE.fullmatch, words))
            notes.update(sparse[np.asarray(pc.is_in(cells.take(sparse), pa.array(words, pa.string())))].tolist())
    return [row for row in sorted(notes) if not any(map(is_value, chunk.filled(row).values()))]


def _notes_below(chunk: Chunk) -> list[int]:
    """The last rows, from the first of a run that is a sentence alone or is marked as a note."""
    start, width = chunk.rows, len(chunk.columns)
    for row in range(chunk.rows - 1, max(1, chunk.rows - _TAIL), -1):
        filled = chunk.filled(row)
        if len(filled) > max(2, width / 2) or width < 2:
            break
        for name, cell in itertools.islice(filled.items(), 1):
            sentence = len(filled) == 1 and len(cell.split()) > 3 and len(chunk.filled(0)) > 1
            marked, adjoins = _NOTE.fullmatch(cell), start == row + 1
            if (sentence and adjoins) or (marked and (adjoins or width > 2)):
                start = row if chunk.has_once(name, cell) else start
    return list(range(start, chunk.rows))
