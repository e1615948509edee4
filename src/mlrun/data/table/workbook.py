"""Excel and OpenDocument workbooks, through calamine."""

import functools
import itertools
import logging
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported, SheetTypeEnum, SheetVisibleEnum

from mlrun.data.listing import shown, some
from mlrun.data.table.chunk import Cells, Chunk, Reading, folded
from mlrun.data.table.header import SAMPLE_ROWS, Row, find_header, is_blank
from mlrun.data.table.numbers import find_decimal
from mlrun.errors import InputError

log = logging.getLogger(__name__)

MAX_WORKBOOK_BYTES = 2**31  # unpacked
MAX_SHEET_CELLS = 100_000_000  # in the rectangle around its values, all of which calamine allocates
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c (?:[^<>]{0,200} )?r="([A-Z]{1,3})([0-9]{1,9})"[^<>]{0,200}(?<!/)>')
_CHUNK_ROWS = 2**15


def workbook_chunks(path: Path, reading: Reading) -> Iterator[Chunk]:
    try:
        _check_limits(path)
        with path.open("rb") as file:  # by content, whatever the extension
            name, sheet = _choose_sheet(path, CalamineWorkbook.from_filelike(file), reading)
            rows = sheet.to_python(skip_empty_area=False)
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole, unprotected workbook ({error}). Unpack it, or save it again as xlsx or CSV."
        ) from error
    sample = _sample(rows)
    names, _, body = find_header(path, sample, reading)
    first = sample[body].line if body < len(sample) else len(rows) + 1
    lines = [line for line in range(first, len(rows) + 1) if not all(_is_empty(cell) for cell in rows[line - 1])]
    if reading.version > 1:
        _fill_merged(f"{path}, sheet {shown(name)}", rows, sheet, lines)
    typed = (cell for line in lines[:SAMPLE_ROWS] for cell in rows[line - 1] if isinstance(cell, str))
    decimal = reading.decimal or find_decimal(typed, ".", reading.version) or reading.usual_decimal
    for start in range(0, max(len(lines), 1), _CHUNK_ROWS):
        part = lines[start : start + _CHUNK_ROWS]
        columns = {
            column: _cells([rows[line - 1][index] for line in part], decimal) for index, column in enumerate(names)
        }
        locate = functools.partial(_locate, name, part)
        yield Chunk(path, reading, columns, len(part), locate, f"sheet {shown(name)}", decimal, laid_out=True)


def _locate(sheet: str, lines: Sequence[int], row: int) -> str:
    return f"sheet {shown(sheet)}, row {lines[row]}"


def _choose_sheet(path: Path, workbook: CalamineWorkbook, reading: Reading) -> tuple[str, Any]:
    """The sheet that data.sheet names, or else the only one that has the expected columns."""
    sheets = [each for each in workbook.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    if reading.sheet:
        names = [each.name for each in sheets if folded(each.name) == folded(reading.sheet)]
        if not names:
            known = some((each.name for each in sheets), 30)
            raise InputError(f"{path} has no sheet {shown(reading.sheet)}, which data.sheet names. It has: {known}.")
    else:
        names = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
    expected, scored = set(map(folded, reading.expected)), {}
    for name in names:
        try:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        except MergedCellsNotSupported:  # OpenDocument
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        sample = _sample(sheet.to_python(skip_empty_area=False, nrows=SAMPLE_ROWS) if sheet.height else [])
        if sample:
            scored[name] = max(len(expected.intersection(map(folded, row.cells))) for row in sample), sheet
    if not scored:
        raise InputError(f"{path} is empty. Export it again.")
    most = max(score for score, _ in scored.values())
    best = [name for name, (score, _) in scored.items() if score == most]
    if len(best) > 1 and most:
        raise InputError(f"{path}: the table could be on any of the sheets {some(best)}. Set data.sheet.")
    return best[0], scored[best[0]][1]


def _fill_merged(place: str, rows: list[list[Any]], sheet: Any, lines: list[int]) -> None:
    """Gives each cell of a merged range its value, which is stored in the top left one. `lines` are the data's."""
    try:
        ranges = sheet.merged_cell_ranges
    except CalamineError:
        return
    if not ranges:
        return
    own = {line: sum(map(_is_figure, rows[line - 1])) for line in lines}
    shared: Counter[int] = Counter()  # how many figures each row takes from above
    for (top, left), (bottom, right) in ranges:
        # A cell that is alone in its row is a heading.
        if top + 1 in own and left < len(rows[top]) and sum(not _is_empty(cell) for cell in rows[top]) > 1:
            value = rows[top][left]
            for line, row in enumerate(rows[top : bottom + 1], top + 1):
                row[left : right + 1] = [value] * len(row[left : right + 1])
                if line > top + 1 and line in own and _is_figure(value):
                    shared[line] += 1
    doubled = [line for line, count in shared.items() if count > 1 and not own[line]]
    if 0 < len(doubled) <= len(lines) / 10:
        raise InputError(
            f"{place}, row {min(doubled)}: all of its figures are merged with the row above, unlike most rows', "
            "so the two could be one row of data or two. Unmerge them."
        )
    if shared:
        log.warning("%s, row %d: a figure that is merged over several rows counts in each of them.", place, min(shared))


def _is_figure(cell: Any) -> bool:
    return type(cell) in (float, int)


def _sample(rows: list[list[Any]]) -> list[Row]:
    texts = (Row(line, list(map(_text, cells))) for line, cells in enumerate(rows, 1))
    return list(itertools.islice((row for row in texts if not is_blank(row.cells)), SAMPLE_ROWS))


def _is_empty(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.strip()


def _text(cell: Any, decimal: str | None = ".") -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal or ".")
    return str(cell).upper() if isinstance(cell, bool) else str(cell)


def _cells(values: list[Any], decimal: str | None) -> Cells:
    if values and all(_is_figure(value) or value == "" for value in values):
        return pa.array([None if value == "" else float(value) for value in values], pa.float64())
    return pa.array([_text(value, decimal) for value in values], pa.string())


def _check_limits(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
        for member in (name for name in archive.namelist() if re.search(r"worksheets/[^/]+\.xml$", name)):
            rows, letters, tail = 0, b"A", b""
            with archive.open(member) as sheet:
                while block := sheet.read(2**22):
                    for column, row in _FILLED_CELL.findall(tail + block):
                        rows = max(rows, int(row))
                        if column != letters and (len(column), column) > (len(letters), letters):
                            letters = column
                    tail = block[-512:]
            columns = functools.reduce(lambda number, letter: number * 26 + letter - 64, letters, 0)
            if rows * columns > MAX_SHEET_CELLS:
                raise InputError(
                    f"{path}: a sheet reaches {letters.decode()}{rows}, above the limit of {MAX_SHEET_CELLS:,} cells. "
                    "Delete what lies far from the table, or save it as CSV."
                )
