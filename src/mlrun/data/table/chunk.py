"""What every table reader takes and gives."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlrun.data.listing import shown, some
from mlrun.errors import InputError, suggest

MAX_COLUMNS = 100_000
MAX_CELLS = 2_000_000_000
MAX_ROW_BYTES = 2**25
VERSION = 2  # of the rules that tell rows of data from the rest. A run keeps to those that it began with.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "nil", "-", "--", "?", ".")
# A spreadsheet's error values, as its export spells them. In a workbook they are empty cells.
_ENGLISH_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!")
ERRORS = (*_ENGLISH_ERRORS, "err:502", "#nv", "#wert!", "#bezug!", "#zahl!", "#valeur!", "#¡div/0!", "#¡valor!", "#n/d")
_DASHES = ("\u2013", "\u2014", "\u2026", "---", "..", "...", ":", "*", "**")
_ABBREVIATIONS = ("n.a.", "n.a", "n/d", "n.d.", "\\n", "(null)")

Cells = Any  # a pyarrow Array or ChunkedArray
Mark = Literal[".", ","]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a file. What is None is found from the file."""

    separator: str | None = None
    encoding: str | None = None
    decimal: Mark | None = None
    header: int | Literal[False] | None = None
    sheet: str | None = None
    day_first: bool | None = None
    missing: tuple[str, ...] = ()
    version: int = VERSION
    # As the training file had them, for a file that does not settle them itself.
    usual_decimal: Mark | None = None
    usual_encoding: str | None = None
    block_bytes: int | None = None  # how much text is read at a time
    shared: bool = False  # the settings are another file's too, so one that this format has no use for is no mistake
    expected: tuple[str, ...] = ()  # names that tell the header from a title
    verbatim: tuple[str, ...] = ()  # columns that must stay as they were typed

    @property
    def missing_marks(self) -> tuple[str, ...]:
        """What marks a missing value outside categories, in lower case, without the user's own marks."""
        return (*MISSING, *ERRORS, *_DASHES, *_ABBREVIATIONS) if self.version > 1 else MISSING

    @property
    def missing_numbers(self) -> list[float]:
        """The user's own marks that are numbers, such as -999."""
        return [float(mark) for mark in self.missing if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", mark)]


def folded(name: str) -> str:
    """A name without the differences that matching ignores: letter case, padding and Unicode forms."""
    return " ".join((name if name.isascii() else unicodedata.normalize("NFKC", name)).casefold().split())


def factorize(cells: Cells) -> tuple[Cells, np.ndarray]:
    """The distinct cells in order of appearance, and each row's index into them."""
    distinct = cells.unique()
    return distinct, np.asarray(pc.index_in(cells, distinct))


@dataclass(frozen=True)
class Chunk:
    """Some rows of a file. Cells are text, unless the file or a fast reader has given them a type."""

    path: Path
    reading: Reading
    columns: Mapping[str, Cells]
    rows: int
    locate: Callable[[int], str]  # such as "line 12". It may read the file again, so it is only for messages.
    form: str  # what kind of file this was taken to be
    decimal: Mark | None = "."  # None if the file does not settle it
    sparse: bool = False  # a column that has no value in these rows may be absent
    laid_out: bool = False  # text or a sheet, whose rows may be names, totals or notes

    @cached_property
    def _by_folded_name(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(folded(name), []).append(name)
        return names

    def find(self, name: str) -> str | None:
        """The column's name as this file spells it."""
        if name in self.columns:
            return name
        matches = self._by_folded_name.get(folded(name), [])
        if len(matches) > 1:
            raise InputError(f"{self.path}: {shown(name)} could be any of the columns {some(matches)}. Rename them.")
        return matches[0] if matches else None

    def require(self, name: str, key: str | None = None) -> str:
        found = self.find(name)
        if found is None:
            near = suggest(name, self.columns)
            hint = f"{near} " if near.startswith("Did") and near.isprintable() else ""
            hint = "Write several names as [a,b]. " if key and "," in name else hint
            raise InputError(
                f"{self.path} has no column {shown(name)}, which {f'{key} names' if key else 'the model needs'}. "
                f"{hint}Its columns are: {some(self.columns, 30)}.{'' if hint else self._header_advice()}"
            )
        return found

    def _header_advice(self) -> str:
        if not self.laid_out or self.reading.header is not None:
            return ""
        if all(name.startswith("column_") for name in self.columns):
            return (
                " It seems to have no row of names, as with data.header=false. If it has, set data.header to its line."
            )
        return " If those are not its names, set data.header to their line, or data.header=false if it has none."

    def cells(self, name: str) -> Cells:
        if self.sparse and self.find(name) is None:
            return pa.nulls(self.rows, pa.string())
        return self.columns[self.require(name)]

    def text(self, name: str) -> Cells:
        """The cells as text, an empty one as ""."""
        cells = self.cells(name)
        try:
            return as_text(cells).fill_null("")
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise InputError(
                f"{self.path}: the column {shown(name)} holds {cells.type}, not one number or text in each cell. "
                "Add it to data.ignore."
            ) from None

    def fault(self, name: str, row: int, problem: str) -> InputError:
        cell = self.text(name)[row].as_py().strip()
        value = shown(cell) if cell else "an empty cell"
        return InputError(f"{self.path}, {self.locate(row)}: {value} in the column {shown(name)} {problem}")

    def refuse(self, name: str, wrong: np.ndarray, problem: str) -> None:
        """Raises the `fault` of the first row that is flagged in `wrong`, if any is."""
        if wrong.any():
            raise self.fault(name, int(wrong.argmax()), problem)

    @property
    def text_columns(self) -> list[str]:
        return [name for name, cells in self.columns.items() if cells.type == pa.string()]

    def filled(self, row: int) -> dict[str, str]:
        """The cells of one row that are not empty."""
        cells = ((name, cells[row].as_py()) for name, cells in self.columns.items())
        return {name: text for name, cell in cells if cell is not None and (text := str(cell).strip())}

    def has_once(self, name: str, cell: str) -> bool:
        return bool(pc.sum(pc.equal(pc.utf8_trim_whitespace(self.text(name)), cell)).as_py() == 1)

    def take(self, rows: np.ndarray, names: Sequence[str] | None = None) -> "Chunk":
        """Some rows, in the file's order, of all the columns or of the named ones."""
        wanted, locate = np.zeros(self.rows, bool), self.locate
        wanted[rows] = True
        names, rows = list(self.columns if names is None else names), np.flatnonzero(wanted)
        # pyarrow's own `take` would first join each column's pieces in a copy.
        table = pa.table({name: self.cells(name) for name in names}).filter(wanted) if names else pa.table({})
        columns = dict(zip(names, table.columns, strict=True))
        return replace(self, rows=len(rows), columns=columns, locate=lambda row: locate(int(rows[row])))

    def slice(self, start: int, count: int) -> "Chunk":
        columns, locate = {name: cells.slice(start, count) for name, cells in self.columns.items()}, self.locate
        return replace(
            self, rows=min(count, self.rows - start), columns=columns, locate=lambda row: locate(start + row)
        )


def as_text(cells: Cells, decimal: Mark | None = ".") -> Cells:
    text = cells.cast(pa.string())
    return pc.replace_substring(text, ".", ",") if decimal == "," and pa.types.is_floating(cells.type) else text


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """One Chunk of them all, without copying a column that has the same type throughout."""
    if len(chunks) == 1:
        return chunks[0]
    starts = [0, *itertools.accumulate(chunk.rows for chunk in chunks)]

    def locate(row: int) -> str:
        index = bisect.bisect_right(starts, row) - 1
        return chunks[index].locate(row - starts[index])

    columns = {}
    for name in dict.fromkeys(name for chunk in chunks for name in chunk.columns):
        parts = [chunk.cells(name) for chunk in chunks]
        if any(part.type != parts[0].type for part in parts):
            parts = [as_text(part, chunks[0].decimal) for part in parts]
        columns[name] = pa.chunked_array(piece for part in parts for piece in getattr(part, "chunks", [part]))
    return replace(chunks[-1], columns=columns, rows=starts[-1], locate=locate, sparse=False)


def check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} has {columns:,} columns, above the limit of {MAX_COLUMNS:,}. Use data=arrays.")
    if rows * columns > MAX_CELLS:
        raise InputError(
            f"{path} has more than the limit of {MAX_CELLS:,} cells. Save it as .npy files and use data=arrays, "
            "which need not fit in memory."
        )
