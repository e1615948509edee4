"""A small table with every kind of column, and ways to save and load it."""

import csv
import datetime
import io
from pathlib import Path

import numpy as np
import openpyxl

from mlrun.data.dataset import DataRequest
from mlrun.data.keys import Key
from mlrun.data.table.settings import Table

NAMES = ["length", "Leaf colour", "sown", "watered", "price", "stems", "species"]


def plants(count=60):
    rng, rows = np.random.default_rng(0), []
    for index in range(count):
        rows.append(
            [
                None if index % 11 == 5 else round(float(rng.normal(5 + index % 3, 0.3)), 2),
                str(rng.choice(["red", "blé", "green; pale, or not"])),
                datetime.date(2023, 1, 1) + datetime.timedelta(int(rng.integers(600))),
                bool(rng.integers(2)),
                round(float(rng.uniform(5, 30_000)), 2),
                int(rng.integers(9)),
                ["setosa", "épine", "virginica"][index % 3],
            ]
        )
    return rows


def as_csv(rows, names=NAMES, spell=str, **dialect):
    text = io.StringIO()
    cells = [["" if cell is None else spell(cell) for cell in row] for row in rows]
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([names, *cells] if names else cells)
    return text.getvalue()


def as_xlsx(**sheets):
    book, stored = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(stored)
    return stored.getvalue()


def write(content, name="table.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def load(content, target="species", dtype="float64", **keys):
    return Table(path=str(write(content)), target=target, **keys).load(DataRequest(dtype))


def whole(data, split="train"):
    return data.splits[split].take(np.arange(len(data.splits[split])), Key(0, "val", 0, 0))


def x_of(preprocessor, chunk):
    return preprocessor.expand(preprocessor.compact([chunk]))["x"]


def assert_same_data(one, other):
    assert (one.task, one.classes, list(one.splits)) == (other.task, other.classes, list(other.splits))
    for split in one.splits:
        for name in "xy":
            np.testing.assert_array_equal(whole(one, split)[name], whole(other, split)[name], strict=True)
