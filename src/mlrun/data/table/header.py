"""Finding the row of column names among a file's first rows."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlrun.data.listing import shown
from mlrun.data.table.chunk import Reading, check_size, folded
from mlrun.data.table.dates import is_date
from mlrun.data.table.numbers import is_number
from mlrun.errors import InputError

# All that `str.strip` removes, and the mark with which DOS ends a file.
BLANKS = " \t\r\n\v\f\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\x1a"
BLANKS += "".join(map(chr, range(0x2000, 0x200B)))
SAMPLE_ROWS = 300
SAMPLE_CELLS = 100_000


class Row(NamedTuple):
    line: int  # where it begins, counting from 1
    cells: list[str]


class Header(NamedTuple):
    names: list[str]
    least: int  # a row needs this many cells: the columns after it have no name
    body: int  # the index of the first row below it


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip(BLANKS)


def unnamed(index: int) -> str:
    return f"column_{index + 1}"


def find_header(path: Path, rows: Sequence[Row], reading: Reading) -> Header:
    """`rows` are the first that are not blank."""
    if not rows:
        raise InputError(f"{path} is empty. Export it again.")
    check_size(path, 1, max(len(row.cells) for row in rows))
    filled = [len({cell.strip() for cell in row.cells} - {""}) for row in rows]
    counts = [sum(1 for cell in row.cells if cell.strip()) for row in rows]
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
        index = _row_with_names(rows, filled, first, reading.expected)
        if index is None and not _is_data(rows[first].cells, rows[first + 1 :]):
            index = first
    if index is None:
        return Header([unnamed(column) for column in range(len(rows[first].cells))], len(rows[first].cells), first)
    cells = [" ".join(cell.split()) for cell in rows[index].cells]
    least = max(column for column, name in enumerate(cells) if name) + 1
    names = [name or unnamed(column) for column, name in enumerate(cells)]
    return Header(distinct_names(f"{path}, line {rows[index].line}", names), least, index + 1)


def distinct_names(place: str, names: list[str]) -> list[str]:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"{place}: {count} columns are named {shown(name)}. Rename them, or set data.header.")
    return names


def _row_with_names(rows: Sequence[Row], filled: list[int], first: int, expected: Sequence[str]) -> int | None:
    wanted, best, most = set(map(folded, expected)), None, (0, 0)
    cells = [set(map(folded, row.cells)) for row in rows]
    for index, row in enumerate(rows):
        score = len(wanted & cells[index]), filled[index]
        if not score[0] or score <= most:
            continue
        # Below a row that is as full, it must not be a row of data in which a value happens to be the name.
        if index > first and max(filled[:index]) >= filled[index]:
            repeated = any(wanted & cells[index] & below for below in cells[index + 1 :])
            if repeated or any(map(_is_value, row.cells)):
                continue
        if not all(is_number(cell) for cell in wanted & cells[index]) or _ascending(row.cells):
            best, most = index, score
    return best


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell)


def _ascending(cells: list[str]) -> bool:
    """As names that are numbers are: 0, 1, 2 from pandas, or years."""
    numbers = [int(cell) for cell in cells if cell.strip().isdecimal() and len(cell) < 20]
    whole = len(numbers) == sum(map(is_number, cells))
    return whole and numbers == sorted(set(numbers))


def _is_data(cells: list[str], below: Sequence[Row]) -> bool:
    """Whether it has a number or a date wherever the next row has one."""
    pairs = zip(cells, below[0].cells if below else cells, strict=False)
    alike = [_is_value(upper) for upper, lower in pairs if upper.strip() and _is_value(lower)]
    return bool(alike) and all(alike)
