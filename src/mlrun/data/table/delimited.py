"""CSV and its kin. pyarrow parses each block of rows; Python's csv takes over for a block that pyarrow refuses."""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mlrun.data.decoding import TextFile
from mlrun.data.table.chunk import MAX_ROW_BYTES, MISSING, Cells, Chunk, Reading, folded
from mlrun.data.table.header import BLANKS, SAMPLE_CELLS, SAMPLE_ROWS, Row, find_header, is_blank
from mlrun.data.table.numbers import find_decimal
from mlrun.data.table.settings import SEPARATORS
from mlrun.errors import InputError

_NULLS = sorted({spelling for mark in MISSING for spelling in (mark, mark.upper(), mark.title())} | {"NaN"})


class Delimited:
    def __init__(self, file: TextFile, start: bytes, reading: Reading) -> None:
        """`start` is the file's first block."""
        self.file, self.reading = file, reading
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
        declared = re.match(rb'"?sep=([ -~\t])"?[\r\n]', start)  # a line that Excel reads
        self.separator = reading.separator or (declared[1].decode() if declared else _find_separator(start, reading))
        rows = _sample(start, self.separator)[bool(declared) :]
        self.names, self.least, body = find_header(file.path, rows, reading)
        self.above = rows[body].line - 1 if body < len(rows) else len(start.splitlines())  # lines before the data
        sample = [row.cells for row in rows[body:]]
        found = find_decimal(itertools.chain(*sample), "," if self.separator == ";" else ".")
        self.decimal = reading.decimal or found or reading.usual_decimal
        self.numeric = self._plain_numbers(sample)

    def chunks(self) -> Iterator[Chunk]:
        word = next((word for word, mark in SEPARATORS.items() if mark == self.separator), repr(self.separator))
        for index, block in enumerate(self._blocks()):
            columns = self._by_arrow(block) or self._by_python(block, index)
            details = [f"{word}-separated", self.file.encoding, "decimal comma" * (self.decimal == ",")]
            details += [f"data from line {self.above + 1}" * (self.above != 1)]
            form, locate = ", ".join(filter(None, details)), functools.partial(self._locate, index)
            named = dict(zip(self.names, columns, strict=True))
            yield Chunk(self.file.path, self.reading, named, len(columns[0]), locate, form, self.decimal)

    def _plain_numbers(self, sample: list[list[str]]) -> set[str]:
        """The columns that pyarrow can convert as it parses, which is several times faster than doing so after."""
        verbatim = set(map(folded, self.reading.verbatim))
        fraction = rf"(?:{re.escape(self.decimal)}[0-9]*)?" if self.decimal else ""
        # Not 02139, which may be a code, and whose zero would be lost.
        number, nulls = re.compile(rf"(?!0[0-9]{{2}})[-+]?[0-9]+{fraction}(?:[eE][-+]?[0-9]+)?"), set(_NULLS)
        columns = (set(map(str.strip, cells)) - nulls for cells in itertools.zip_longest(*sample, fillvalue=""))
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
            block = data[: self._whole_rows(data)]
            rest = data[len(block) :]
            if block:
                count += 1
                yield block
            if len(rest) > MAX_ROW_BYTES:
                raise InputError(
                    f"{self.file.path}, line {self._revisit(count)[0] + 1}: the row is longer than the limit of "
                    f"{MAX_ROW_BYTES:,} bytes. Is a closing quote missing?"
                )
        if self._whole_rows(rest + b"\n") <= len(rest):
            line = self._revisit(count)[0] + 1
            raise InputError(f"{self.file.path}, line {line}: a quote is opened and never closed. Close it.")
        if rest:
            yield rest

    def _whole_rows(self, data: bytes) -> int:
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
        if b'"' not in data or not data.count(b'"', 0, end) % 2:
            return end
        # That line ends within quotes, or a cell has a lone quote, as in 5" disk.
        mark = re.escape(self.separator)
        # A possessive group needs the `|(?!)` before Python 3.11.5, or it keeps part of a repeat that failed.
        cell = rf'(?: *+"[^"]*+(?:""[^"]*+|(?!))*+"|(?! *"))[^{mark}\r\n]*+'
        rows = re.compile(rf"(?:{cell}(?:{mark}{cell}|(?!))*+(?:\r\n|\r|\n)|(?!))*+".encode()).match(data, 0, end)
        return rows.end() if rows else 0

    def _by_arrow(self, block: bytes) -> list[Cells] | None:
        padded_quotes = b'"' in block and f'{self.separator} "'.encode() in block
        for numeric in () if padded_quotes or self.separator == " " else (self.numeric, set()):
            with contextlib.suppress(pa.ArrowInvalid):
                table = pyarrow.csv.read_csv(
                    pa.BufferReader(block),
                    pyarrow.csv.ReadOptions(column_names=self.names, block_size=max(2**20, 2**12 * len(self.names))),
                    pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=b'"' in block),
                    pyarrow.csv.ConvertOptions(
                        column_types={name: pa.float64() if name in numeric else pa.string() for name in self.names},
                        null_values=_NULLS,
                        decimal_point=self.decimal or ".",
                        check_utf8=False,
                    ),
                )
                blank = _blank_rows(table)
                if blank is None:
                    return table.columns
                if not numeric:  # only as text is a row of NA different from an empty one
                    return table.filter(~blank).columns
        return None

    def _by_python(self, block: bytes, index: int) -> list[Cells]:
        rows, width = [], len(self.names)
        for line, cells in _rows(block, self.separator):
            if len(cells) < self.least or not is_blank(cells[width:]):
                fix = (
                    "Fill the row, or delete it."
                    if len(cells) < width
                    else "Quote a cell that has the separator in it."
                )
                raise InputError(
                    f"{self.file.path}, line {self._revisit(index)[0] + line}: the row has {len(cells)} "
                    f"cell{'s' * (len(cells) > 1)}, but the table has {self.least} columns. {fix}"
                )
            rows.append(cells[:width] + [""] * (width - len(cells)))
        return [pa.array([row[column] for row in rows], pa.string()) for column in range(width)]

    def _revisit(self, index: int, read: bool = False) -> tuple[int, bytes]:
        """How many lines come before a block, and the block. Counting as the file is read would slow every run."""
        blocks = self._blocks()
        lines = self.above + sum(len(block.splitlines()) for block in itertools.islice(blocks, index))
        return lines, next(blocks) if read else b""

    def _locate(self, index: int, row: int) -> str:
        lines, block = self._revisit(index, read=True)
        return f"line {lines + next(itertools.islice(_rows(block, self.separator), row, None)).line}"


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


def _rows(block: bytes, separator: str, most: int | None = None) -> Iterator[Row]:
    text = io.TextIOWrapper(io.BytesIO(block), "utf-8", "replace", newline="")
    reader, line = csv.reader(text, delimiter=separator, skipinitialspace=True), 1
    for cells in itertools.islice(reader, most):
        if not is_blank(cells):
            yield Row(line, cells)
        line = reader.line_num + 1


def _sample(start: bytes, separator: str) -> list[Row]:
    rows: list[Row] = []
    cells = 0
    for row in itertools.islice(_rows(start, separator, 100 * SAMPLE_ROWS), SAMPLE_ROWS):
        rows.append(row)
        cells += len(row.cells)
        if cells > SAMPLE_CELLS and (len(rows) > 5 or cells > 10 * SAMPLE_CELLS):
            break
    return rows


def _find_separator(start: bytes, reading: Reading) -> str:
    """The one that sets the expected names apart, and then gives most rows the same number of cells."""
    expected = set(map(folded, reading.expected))

    def score(separator: str) -> tuple[int, float]:
        rows = _sample(start[: 2**21], separator)
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        even = max(widths.values(), default=0) / max(len(rows), 1)
        return max((len(expected.intersection(map(folded, row.cells))) for row in rows[:30]), default=0), even

    scores = {separator: score(separator) for separator in "\t;|,"}  # a tie goes to the one that is rarer in cells
    best = max(scores, key=lambda separator: scores[separator])
    if scores[best][1] > 0.5:
        return best
    # Spaces split any title or sentence, so they are the last resort.
    spaces = score(" ")
    return " " if spaces[1] == 1 and spaces[0] >= scores[best][0] else best if scores[best][1] else ","
