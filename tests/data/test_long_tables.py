"""A table is read alike whatever its length, whether whole for training or in parts for prediction."""

import numpy as np
import pytest

from data.tables import as_csv, write
from mlrun.data.table import reader
from mlrun.data.table.chunk import Reading
from mlrun.data.table.numbers import read_numbers

pytestmark = pytest.mark.usefixtures("project")

NAMES = ["depot", "crates", "y"]
FIGURES = np.random.default_rng(0).integers(1, 500, (1_500, 2)).tolist()
ROWS = [[f"depot {index // 500}", *figures] for index, figures in enumerate(FIGURES)]
GROUPS = [ROWS[:500], ROWS[500:1_000], ROWS[1_000:]]
IN_PARTS = Reading(expected=("y",), block_bytes=2**11)


def total(label, rows):
    return [label, sum(row[1] for row in rows), sum(row[2] for row in rows)]


def rows_of(chunks):
    columns = (
        (each.text("depot").to_pylist(), read_numbers(each, "crates"), read_numbers(each, "y")) for each in chunks
    )
    return [list(row) for part in columns for row in zip(*part, strict=True)]


LAYOUTS = {
    "labels given once": [[None if index % 500 else row[0], *row[1:]] for index, row in enumerate(ROWS)],
    "subtotals below": [row for group in GROUPS for row in [*group, total("Subtotal", group)]],
    "labels given once, and subtotals": [
        row
        for group in GROUPS
        for row in [group[0], *([None, *each[1:]] for each in group[1:]), total("Subtotal", group)]
    ],
    "subtotals above": [row for group in GROUPS for row in [total("Depot total", group), *group]],
    "a first row that sums the rest": [total("Country", ROWS), *ROWS],
    "a last row that sums the rest": [*ROWS, total("Country", ROWS)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_labels_and_totals_reach_across_parts(layout):
    path = write(as_csv(LAYOUTS[layout], NAMES))
    assert rows_of([reader.read_table(path, IN_PARTS)]) == ROWS
    assert rows_of(reader.read_chunks(path, IN_PARTS)) == ROWS


def test_a_plain_table_is_never_held_whole(monkeypatch):
    monkeypatch.delattr(reader, "read_table")
    chunks = list(reader.read_chunks(write(as_csv(ROWS, NAMES)), IN_PARTS))
    assert rows_of(chunks) == ROWS
    assert max(chunk.rows for chunk in chunks) < 500
