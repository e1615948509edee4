"""A few thousand rows of a table as numbers, so that looking for leaks costs the same whatever its size."""

import contextlib
import dataclasses
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlrun.data.table.chunk import Cells, Chunk
from mlrun.data.table.kinds import ENOUGH_ROWS, infer_input, read_values, sample_rows
from mlrun.data.table.numbers import holds_numbers, present_text, to_floats
from mlrun.errors import InputError

HEAD = 1_000  # rows that are taken one after another, to show runs and ties


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    values: np.ndarray  # float64, with NaN for a missing value; categories are numbered

    @cached_property
    def known(self) -> np.ndarray:
        return self.values[~np.isnan(self.values)]

    @cached_property
    def distinct(self) -> int:
        return len(np.unique(self.known))

    @property
    def is_whole(self) -> bool:
        return self.kind == "number" and bool((self.known == np.floor(self.known)).all())

    @cached_property
    def words(self) -> list[str]:
        """Of the name: customerID, Customer.Id and customer_id all give customer and id."""
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name).replace("#", " no")
        return re.findall(r"[^\W_]+", spaced.lower()) or [""]


@dataclass(frozen=True)
class Sample:
    table: Chunk
    rows: np.ndarray  # all that it stands for, by their numbers in the table
    places: np.ndarray  # which of those it has, in order
    columns: dict[str, Column]
    y: np.ndarray  # the first target of each of `rows`
    classes: bool  # whether `y` is class numbers

    def similarity(self, one: np.ndarray, other: np.ndarray) -> float:
        """How alike the targets are in pairs of rows, by their places: 1 if equal, and 0 if no more than by chance."""
        y = self.y[np.concatenate([one, other])]
        if len(one) < ENOUGH_ROWS // 2 or not np.ptp(y):
            return 0.0
        if self.classes:
            apart, usual = np.mean(y[: len(one)] != y[len(one) :]), 1 - np.square(np.bincount(y) / len(y)).sum()
        else:
            y = ranks(y)
            apart, usual = np.square(y[: len(one)] - y[len(one) :]).mean(), 2 * y.var()
        similarity = float(1 - apart / usual)
        return similarity if similarity > 3 / np.sqrt(len(one)) else 0.0


def take_sample(table: Chunk, names: list[str], rows: np.ndarray, y: np.ndarray, classes: bool) -> Sample:
    """Samples `rows`, whose targets are `y`. Rare classes get extra rows, or a leak of them would not show."""
    parts = [np.arange(min(HEAD, len(rows))), sample_rows(len(rows))]
    if classes and y.max() < 20:
        for label in np.flatnonzero(np.bincount(y) < len(y) / 20):
            members = np.flatnonzero(y == label)
            parts.append(members[:: max(1, len(members) // 100)])
    places = np.unique(np.concatenate(parts))
    part = dataclasses.replace(table.take(rows[places], names), locate=str)  # finding a line would read the file again
    columns = {}
    for name in names:
        with contextlib.suppress(InputError):  # refused later with its line, unless the column is left out
            columns[name] = _read(part, name)
    return Sample(table, rows, places, columns, y, classes)


def _read(part: Chunk, name: str) -> Column:
    column = infer_input(part, name)
    if column["kind"] != "category":
        return Column(name, column["kind"], read_values(part, column))
    codes = numbered_cells(part, name)
    return Column(name, "category", np.where(codes < 0, np.nan, codes))


def numbered_cells(table: Chunk, name: str) -> np.ndarray:
    """Equal cells get equal numbers, from 0 in order of appearance, and a missing one gets -1."""
    cells = table.cells(name)
    if not holds_numbers(cells):
        cells = present_text(table, name)
    elif pa.types.is_floating(cells.type):
        cells = pa.array(to_floats(cells), from_pandas=True)  # which makes NaN null
    return _numbered(cells)


def _numbered(cells: Cells) -> np.ndarray:
    return np.asarray(pc.index_in(cells, cells.unique().drop_null()).fill_null(-1))


def comparable(table: Chunk, name: str, rows: np.ndarray) -> np.ndarray:
    """A number for each of `rows`, which is the same where their cells are."""
    cells = table.cells(name)
    return to_floats(cells)[rows] if holds_numbers(cells) else _numbered(table.text(name).take(rows))


def ranks(values: np.ndarray) -> np.ndarray:
    """Ranks from 0 to 1. Equal values share the middle of their places."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[which] / len(values)


def correlation(one: np.ndarray, other: np.ndarray) -> float:
    """The absolute value of Pearson's correlation, and 0 where either is constant."""
    one, other = one - one.mean(), other - other.mean()
    scale = np.sqrt(one @ one) * np.sqrt(other @ other)
    return float(abs(one @ other) / scale) if scale else 0.0
