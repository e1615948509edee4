"""Finding the row of column names among a file's first rows."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from mlrun.data.listing import shown, some
from mlrun.data.table.chunk import Reading, check_size, folded
from mlrun.data.table.dates import is_date
from mlrun.data.table.numbers import as_amount, is_number
from mlrun.data.table.times import is_time
from mlrun.errors import InputError

log = logging.getLogger(__name__)

# All that `str.strip` removes, and the mark with which DOS ends a file.
BLANKS = " \t\r\n\v\f\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\x1a"
BLANKS += "".join(map(chr, range(0x2000, 0x200B)))
SAMPLE_ROWS = 300
SAMPLE_CELLS = 100_000
# What survey tools write under a question.
_SURVEY = re.compile(r'(open-ended )?response|\{"importid".*')


class Row(NamedTuple):
    line: int  # where it begins, counting from 1
    cells: list[str]


class Header(NamedTuple):
    names: list[str]
    least: int  # a row needs this many cells: the columns after it have no name
    body: int  # the index of the first row below it


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip(BLANKS)


def is_value(cell: str) -> bool:
    """Whether a cell is an amount, a date or a time."""
    return bool(as_amount(cell)) or is_date(cell) or is_time(cell.strip())


def unnamed(index: int) -> str:
    return f"column_{index + 1}"


def find_header(path: Path, rows: Sequence[Row], reading: Reading) -> Header:
    """Finds the names and where the data begins, among a file's first rows that are not blank."""
    if not rows:
        raise InputError(f"{path} is empty. Export it again.")
    check_size(path, 1, max(len(row.cells) for row in rows))
    rows = [Row(row.line, [" ".join(cell.split()) for cell in row.cells]) for row in rows]
    filled = [len(set(row.cells) - {""}) for row in rows]
    counts = [len(row.cells) - row.cells.count("") for row in rows]
    # A title or a note fills fewer cells than the table's rows do.
    usual = sorted(counts)[len(counts) * 3 // 4]
    first = next(index for index, count in enumerate(counts) if count > usual / 2)
    index: int | None
    if reading.header:
        index = next((index for index, row in enumerate(rows) if row.line == reading.header), None)
        if index is None:
            raise InputError(f"{path}: data.header is {reading.header}, but that line has no names. Count from 1.")
    elif reading.header is False:
        index = None
    else:
        index = _row_with_names(rows, filled, first, reading)
        if index is None and not _is_data(rows[first].cells, rows[first + 1 :]):
            index = first
        if index == first and reading.version > 1 and _is_like_the_rest(rows[first].cells, rows[first + 1 :], reading):
            index = None
    if index is None:
        return Header([unnamed(column) for column in range(len(rows[first].cells))], len(rows[first].cells), first)
    cells, body = rows[index].cells, index + 1
    if reading.version > 1:
        cells, body = _whole_header(path, rows, index, reading)
    least = max(column for column, name in enumerate(cells) if name) + 1
    names = [name or unnamed(column) for column, name in enumerate(cells)]
    place = f"{path}, line {rows[index].line}"
    return Header(distinct_names(place, _numbered(place, names, reading)), least, body)


def distinct_names(place: str, names: list[str]) -> list[str]:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"{place}: {count} columns are named {shown(name)}. Rename them, or set data.header.")
    return names


def _row_with_names(rows: Sequence[Row], filled: list[int], first: int, reading: Reading) -> int | None:
    wanted, best, most = set(map(folded, reading.expected)), None, (0, 0)
    cells = [set(map(folded, row.cells)) for row in rows]
    for index, row in enumerate(rows):
        score = len(wanted & cells[index]), filled[index]
        if not score[0] or score <= most:
            continue
        if reading.version > 1 and score[0] == most[0] and any(map(is_number, row.cells)) and not _ascending(row.cells):
            continue  # a row of figures whose label is the name, as Total may be
        # Below a row that is as full, it must not be a row of data in which a value happens to be the name.
        if index > first and max(filled[:index]) >= filled[index]:
            repeated = any(wanted & cells[index] & below for below in cells[index + 1 :])
            if repeated or any(map(_is_plain_value, row.cells)):
                continue
        if not all(is_number(cell) for cell in wanted & cells[index]) or _ascending(row.cells):
            best, most = index, score
    return best


def _is_plain_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell, version=1)  # Jan-20 or 8:00 may well be a name


def _ascending(cells: list[str]) -> bool:
    """Whether a row's numbers are whole and ascending, as names are: 0, 1, 2 from pandas, or years."""
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 20]
    whole = len(numbers) == sum(map(is_number, cells))
    return whole and numbers == sorted(set(numbers))


def _is_data(cells: list[str], below: Sequence[Row]) -> bool:
    """Whether a row has a number or a date wherever the next row has one."""
    pairs = zip(cells, below[0].cells if below else cells, strict=False)
    alike = [_is_plain_value(upper) for upper, lower in pairs if upper and _is_plain_value(lower)]
    return bool(alike) and all(alike)


def _is_like_the_rest(cells: list[str], below: Sequence[Row], reading: Reading) -> bool:
    """Whether a first row that might be names is data: its cells occur again in their columns, among others."""
    expected = set(map(folded, reading.expected))
    columns = _columns([row for row in below if row.cells != cells], len(cells))
    pairs = [(cell, column) for cell, column in zip(cells, columns, strict=True) if cell]
    again = [cell in column and len(column) > 1 for cell, column in pairs]
    if expected & set(map(folded, cells)):
        return len(pairs) > 1 and all(again)
    values = [is_value(cell) for cell, column in pairs if _mostly_values(column, reading)]
    return 2 * sum(again) > len(pairs) or (bool(values) and all(values) and any(again))


def _whole_header(path: Path, rows: Sequence[Row], index: int, reading: Reading) -> tuple[list[str], int]:
    """The names, completed from the rows around them, and the index of the first row of data."""
    names, body = rows[index].cells, index + 1
    if index and rows[index - 1].line == rows[index].line - 1 and sum(map(bool, rows[index - 1].cells)) > 1:
        above = _resized(rows[index - 1].cells, len(names))
        joined = _joined(above, names)
        names = joined if _has_gaps_or_repeats(names) and not _repeats(joined) else names
    count = next((count for count in (2, 1) if _are_more_names(names, rows[body:], count, reading)), 0)
    for row in rows[body : body + count]:
        log.warning("%s, line %d: this row is taken as part of the header, not as data.", path, row.line)
    if count and _has_gaps_or_repeats(names):
        lower = ["" if _SURVEY.fullmatch(cell.lower()) else cell for cell in _resized(rows[body].cells, len(names))]
        # Names that the user has given stay, as do those that stand over one column alone.
        spanning = [not name or names.count(name) > 1 or not after for name, after in itertools.pairwise([*names, "."])]
        expected = set(map(folded, reading.expected))
        wanted = [spans and folded(name) not in expected for spans, name in zip(spanning, names, strict=True)]
        names = _joined(names, [cell if each else "" for cell, each in zip(lower, wanted, strict=True)])
    data = [row.cells for row in rows[body + count :]]
    if len(data) > 1 and all(len(row) == len(names) + 1 for row in data) and any(row[-1] for row in data):
        names = ["", *names] if len({row[0] for row in data}) == len(data) else names  # R has no name for row names
    return names, body + count


def _are_more_names(names: list[str], rows: Sequence[Row], count: int, reading: Reading) -> bool:
    """Whether the first `count` rows hold units, the parts of a question or the like."""
    if len(rows) < count + 3 or any(not is_blank(row.cells[len(names) :]) for row in rows[:count]):
        return False
    columns = _columns(rows[count:], len(names))
    return all(_is_more_names(names, _resized(row.cells, len(names)), columns, reading) for row in rows[:count])


def _is_more_names(names: list[str], cells: list[str], columns: list[Counter[str]], reading: Reading) -> bool:
    gaps = {*reading.missing_marks, *(mark.lower() for mark in reading.missing)}
    filled = [each for each in zip(names, cells, columns, strict=True) if each[1].lower() not in gaps]
    new = [(name, cell, column) for name, cell, column in filled if cell not in column]
    if any(_SURVEY.fullmatch(cell.lower()) for _, cell, _ in new):
        return True
    if not new or len(new) < len(filled):
        return False
    unnamed_at = [cell for name, cell, column in zip(names, cells, columns, strict=True) if not name and column]
    if any(is_value(cell) for _, cell, _ in new):
        # Years under a merged heading; the other columns are then merged downwards, and so empty here.
        years = all(re.fullmatch("(19|20)[0-9]{2}", cell) or not is_value(cell) for cell in cells)
        return years and bool(unnamed_at) and all(unnamed_at) and bool(names[0]) and not cells[0]
    if any(_mostly_values(column, reading) for _, _, column in new) or (unnamed_at and all(unnamed_at) and "" in cells):
        return True
    # All is text. A row of data may have one category that no other has, but hardly one in every column.
    categories = [cell for _, cell, column in new if column and 4 * len(column) <= column.total()]
    return len(categories) > (1 if len(set(categories)) < len(categories) else 2)


def _resized(cells: list[str], width: int) -> list[str]:
    """A row's cells, cut or padded to `width`."""
    return cells[:width] + [""] * (width - len(cells))


def _columns(rows: Sequence[Row], width: int) -> list[Counter[str]]:
    """How often each cell that is not empty occurs."""
    columns = zip(*(_resized(row.cells, width) for row in rows), [""] * width, strict=True)
    return [Counter(filter(None, column)) for column in columns]


def _mostly_values(column: Counter[str], reading: Reading) -> bool:
    cells = list(itertools.islice((cell for cell in column if cell.lower() not in reading.missing_marks), 20))
    return sum(map(is_value, cells)) > 0.8 * len(cells)


def _has_gaps_or_repeats(names: list[str]) -> bool:
    return "" in names or bool(_repeats(names))


def _repeats(names: list[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if name and count > 1]


def _numbered(place: str, names: list[str], reading: Reading) -> list[str]:
    """Numbers the columns that share a name, unless that name is asked for: then nothing says which is meant."""
    expected = set(map(folded, reading.expected))
    counts = {name: itertools.count(1) for name in _repeats(names) if folded(name) not in expected}
    if counts:
        log.warning(
            "%s: several columns are named %s, so (1), (2) and so on are added.", place, some(map(shown, counts))
        )
    return [f"{name} ({next(counts[name])})" if name in counts else name for name in names]


def _joined(upper: list[str], lower: list[str]) -> list[str]:
    """Joins two header rows: the lower name if it is unique, else with the heading above it, or that alone."""
    headings: Iterable[str] = itertools.accumulate(upper, lambda last, name: name or last)
    counts = Counter(lower)
    return [
        above if not name else name if counts[name] == 1 else f"{heading} {name}".strip()
        for above, heading, name in zip(upper, headings, lower, strict=True)
    ]
