"""CSV and its kin, cut into blocks of whole rows for pyarrow to parse."""

import contextlib
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mlrun.data.decoding import TextFile
from mlrun.data.table.chunk import MAX_COLUMNS, MAX_ROW_BYTES, Cells, Chunk, Reading, folded
from mlrun.data.table.header import BLANKS, SAMPLE_CELLS, SAMPLE_ROWS, Row, find_header, is_blank
from mlrun.data.table.numbers import find_decimal
from mlrun.data.table.rows import is_note, warn_left_out
from mlrun.data.table.schema import SEPARATORS
from mlrun.errors import InputError

# A possessive group needs the `|(?!)` before Python 3.11.5, or it keeps part of a repeat that failed.
_QUOTED = r'"[^"]*+(?:""[^"]*+|(?!))*+"'


class Delimited:
    def __init__(self, file: TextFile, start: bytes, reading: Reading) -> None:
        """`start` is the file's first block."""
        self.file, self.reading = file, reading
        self.nulls = {spelling for mark in reading.missing_marks for spelling in (mark, mark.upper(), mark.title())}
        self.nulls.add("NaN")
        declared = re.match(rb'"?sep=([ -~\t])"?[\r\n]', start)  # a line that Excel reads
        self.separator = reading.separator or (declared[1].decode() if declared else _find_separator(start, reading))
        rows = _sample(start, self.separator)[bool(declared) :]
        self.names, self.least, body = find_header(file.path, rows, reading)
        self.above = rows[body].line - 1 if body < len(rows) else len(start.splitlines())  # lines before the data
        sample = [row.cells for row in rows[body:]]
        found = find_decimal(itertools.chain(*sample), "," if self.separator == ";" else ".", reading.version)
        self.decimal = reading.decimal or found or reading.usual_decimal
        self.numeric = self._plain_numbers(sample)
        self.width = max(self.least, *(width for width, _ in Counter(map(len, sample)).most_common(1)), 1)

    def chunks(self) -> Iterator[Chunk]:
        word = next((word for word, mark in SEPARATORS.items() if mark == self.separator), repr(self.separator))
        for index, block in enumerate(self._blocks()):
            columns = self._even(block) or self._ragged(block, index)
            details = [f"{word}-separated", self.file.encoding, "decimal comma" if self.decimal == "," else None]
            details.append(f"data from line {self.above + 1}" if self.above != 1 else None)
            form, locate = ", ".join(filter(None, details)), functools.partial(self._locate, index)
            named = dict(zip(self.names, columns, strict=True))
            yield Chunk(self.file.path, self.reading, named, len(columns[0]), locate, form, self.decimal, laid_out=True)

    def _plain_numbers(self, sample: list[list[str]]) -> set[str]:
        """The columns that pyarrow can convert as it parses, which is several times faster than doing so after."""
        verbatim = set(map(folded, self.reading.verbatim))
        fraction = rf"(?:{re.escape(self.decimal)}[0-9]*)?" if self.decimal else ""
        # Not 02139, which may be a code, and whose zero would be lost.
        number = re.compile(rf"(?!0[0-9]{{2}})[-+]?[0-9]+{fraction}(?:[eE][-+]?[0-9]+)?")
        columns = (set(map(str.strip, cells)) - self.nulls for cells in itertools.zip_longest(*sample, fillvalue=""))
        return {
            name
            for name, cells in zip(self.names, columns, strict=False)
            if cells and folded(name) not in verbatim and all(map(number.fullmatch, cells))
        }

    def _blocks(self) -> Iterator[bytes]:
        """The data, cut between rows."""
        rest, count = b"", 0
        for number, raw in enumerate(self.file.blocks()):
            if not number:
                raw = raw[sum(map(len, itertools.islice(_lines(raw), self.above))) :]
            data = rest + raw
            block = data[: _whole_rows(data, self.separator)]
            rest = data[len(block) :]
            if block:
                count += 1
                yield block
            if len(rest) > MAX_ROW_BYTES:
                raise InputError(
                    f"{self.file.path}, line {self._revisit(count)[0] + 1}: the row is longer than the limit of "
                    f"{MAX_ROW_BYTES:,} bytes. Is a closing quote missing?"
                )
        if _whole_rows(rest + b"\n", self.separator) <= len(rest):
            line = self._revisit(count)[0] + 1
            raise InputError(f"{self.file.path}, line {line}: a quote is opened and never closed. Close it.")
        if rest:
            yield rest

    def _even(self, block: bytes) -> list[Cells] | None:
        """The columns, if every row has the usual number of cells."""
        block, options = _unpadded(block, self.separator), {"null_values": self.nulls}
        places = [place for place, name in enumerate(self.names[: self.width]) if name in self.numeric]
        for numeric in (places, []) if places else ([],):
            with contextlib.suppress(pa.ArrowInvalid):
                table = _parse(block, self.separator, self.width, numeric, decimal_point=self.decimal or ".", **options)
                beyond = _blank_rows(table.select(range(len(self.names), self.width)))
                if beyond is None or not beyond.all():
                    return None
                blank = _blank_rows(table)
                if blank is None or not numeric:  # only as text is a row of NA different from an empty one
                    columns = (table if blank is None else table.filter(~blank)).columns
                    columns += [pa.repeat("", len(columns[0]))] * (len(self.names) - self.width)
                    return self._with_numbers(columns[: len(self.names)])
        return None

    def _ragged(self, block: bytes, index: int) -> list[Cells]:
        rows, notes, width = [], [], len(self.names)
        for line, cells in _rows(block, self.separator):
            if self._fits(cells):
                rows.append(cells[:width] + [""] * (width - len(cells)))
            elif is_note(cells):
                notes.append(Row(line, cells))
            else:
                has = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
                fix = "Fill the row, or delete it." if len(cells) < width else "Quote a cell with the separator in it."
                raise InputError(
                    f"{self.file.path}, line {self._revisit(index)[0] + line}: the row has {has}, but the table has "
                    f"{self.least} columns. {fix}"
                )
        if notes:
            place = f"{self.file.path}, line {self._revisit(index)[0] + notes[0].line}"
            warn_left_out(place, "a note", self.separator.join(notes[0].cells), len(notes))
        return self._with_numbers([pa.array([row[column] for row in rows], pa.string()) for column in range(width)])

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) >= self.least and is_blank(cells[len(self.names) :])

    def _with_numbers(self, columns: list[Cells]) -> list[Cells]:
        """Converts numeric columns that were parsed as text. One text block would make a long column slow to read."""
        for place, name in enumerate(self.names):
            if name in self.numeric and self.decimal == "." and columns[place].type == pa.string():
                missing = pc.is_in(columns[place], pa.array(self.nulls))
                with contextlib.suppress(pa.ArrowInvalid):
                    columns[place] = pc.if_else(missing, None, columns[place]).cast(pa.float64())
        return columns

    def _revisit(self, index: int, read: bool = False) -> tuple[int, bytes]:
        """How many lines come before a block, and the block. Counting as the file is read would slow every run."""
        blocks = self._blocks()
        lines = self.above + sum(len(block.splitlines()) for block in itertools.islice(blocks, index))
        return lines, next(blocks) if read else b""

    def _locate(self, index: int, row: int) -> str:
        lines, block = self._revisit(index, read=True)
        rows = (each for each in _rows(block, self.separator) if self._fits(each.cells))
        return f"line {lines + next(itertools.islice(rows, row, None)).line}"


def _parse(
    block: bytes, separator: str, width: int, numeric: Sequence[int] = (), misfit: Any = None, **options: Any
) -> pa.Table:
    """Parses rows of one width. With `misfit`, which is given the others, empty lines count as rows too."""
    types = dict.fromkeys(map(str, range(width)), pa.string()) | dict.fromkeys(map(str, numeric), pa.float64())
    size = max(2**20, 2**12 * width) if numeric else len(block) + 1  # a row must not span more than two
    return pyarrow.csv.read_csv(
        pa.BufferReader(block),
        pyarrow.csv.ReadOptions(column_names=list(types), block_size=size, use_threads=bool(numeric)),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=b'"' in block,
            ignore_empty_lines=not misfit,
            invalid_row_handler=misfit,
        ),
        pyarrow.csv.ConvertOptions(column_types=types, check_utf8=False, **options),
    )


def _whole_rows(data: bytes, separator: str) -> int:
    """How many of the bytes belong to complete rows."""
    end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
    if b'"' not in data or not data.count(b'"', 0, end) % 2:
        return end
    # That line ends within quotes, or a cell has a lone quote, as in 5" disk.
    mark = re.escape(separator)
    cell = rf'(?: *+{_QUOTED}|(?! *"))[^{mark}\r\n]*+'
    rows = re.compile(rf"(?:{cell}(?:{mark}{cell}|(?!))*+(?:\r\n|\r|\n)|(?!))*+".encode()).match(data, 0, end)
    return rows.end() if rows else 0


def _unpadded(block: bytes, separator: str) -> bytes:
    """Removes spaces before a quote, or between aligned columns, which pyarrow would take for text."""
    if separator != " " and (b'"' not in block or (f'{separator} "'.encode() not in block and b'  "' not in block)):
        return block
    start = rf"(?<![^{re.escape(separator)}\r\n])"
    return re.sub(rf"{start}(?: *+({_QUOTED})| ++)".encode(), rb"\1", block)


def _blank_rows(table: pa.Table) -> np.ndarray | None:
    if not all(cells.null_count or cells.type == pa.string() for cells in table.columns):
        return None
    blank = np.ones(table.num_rows, bool)
    for cells in table.columns:
        empty = pc.equal(pc.utf8_trim(cells, BLANKS), "") if cells.type == pa.string() else cells.is_null()
        blank &= np.asarray(empty, bool)
        if not blank.any():
            return None
    return blank


def _lines(block: bytes) -> Iterator[bytes]:
    return (line[0] for line in re.finditer(rb"[^\r\n]*(?:\r\n|\r|\n|\Z)", block))


def _rows(block: bytes, separator: str) -> Iterator[Row]:
    """The rows that are not blank, whatever their widths, parsed a few at a time as they are asked for."""
    start, size, line = 0, 2**14, 1
    while start < len(block):
        piece = block[start : start + size]
        piece = piece[: _whole_rows(piece, separator)] if start + size < len(block) else piece
        start, size = start + len(piece), 2 * size
        for cells in _cells(_unpadded(piece, separator), separator):
            if not is_blank(cells):
                yield Row(line, cells)
            text = ",".join(cells)
            line += 1 + text.count("\n") + text.count("\r") - text.count("\r\n")


def _cells(piece: bytes, separator: str) -> list[list[str]]:
    """Parses rows of any widths. pyarrow reads one width at a time, so they are grouped by it."""
    misfits = defaultdict(list)

    def set_aside(row: Any) -> str:
        misfits[row.actual_columns].append(row)
        return "skip"

    single = _parse(piece, separator, 1, misfit=set_aside)[0].to_pylist() if piece else []
    wider: dict[int, list[str]] = {}
    for width, rows in misfits.items():
        if width > MAX_COLUMNS:  # to be refused for its width alone
            wider |= {row.number: ["?"] * width for row in rows}
            continue
        table = _parse("\n".join(row.text for row in rows).encode(), separator, width)
        parsed = zip(*(column.to_pylist() for column in table.columns), strict=True)
        wider |= {row.number: list(cells) for row, cells in zip(rows, parsed, strict=True)}
    rest = iter(single)
    return [wider.get(number) or [next(rest)] for number in range(1, len(single) + len(wider) + 1)]


def _sample(start: bytes, separator: str) -> list[Row]:
    rows: list[Row] = []
    cells = 0
    for row in itertools.islice(_rows(start, separator), SAMPLE_ROWS):
        rows.append(row)
        cells += len(row.cells)
        if cells > SAMPLE_CELLS and (len(rows) > 5 or cells > 10 * SAMPLE_CELLS):
            break
    return rows


def _find_separator(start: bytes, reading: Reading) -> str:
    """The separator that sets the expected names apart, and then gives most rows the same number of cells."""
    expected = set(map(folded, reading.expected))

    def score(separator: str) -> tuple[int, float]:
        rows = _sample(start, separator)
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        even = max(widths.values(), default=0) / max(len(rows), 1)
        return max((len(expected.intersection(map(folded, row.cells))) for row in rows[:30]), default=0), even

    if not any(mark in start for mark in b"\t;| "):
        return ","
    # A tie goes to the one that is rarer in cells.
    scores = {separator: score(separator) for separator in "\t;|," if separator == "," or separator.encode() in start}
    best = max(scores, key=lambda separator: scores[separator])
    if scores[best][1] > 0.5:
        return best
    # Spaces split any title or sentence, so they are the last resort.
    spaces = score(" ")
    return " " if spaces[1] == 1 and spaces[0] >= scores[best][0] else best if scores[best][1] else ","
