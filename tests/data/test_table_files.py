"""However a table was saved, it gives the same numbers; and what cannot be read is named."""

import base64
import datetime
import gzip
import io
import json
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mlrun
from data.tables import NAMES, as_csv, as_xlsx, assert_same_data, load, plants, write
from mlrun.data import decoding
from mlrun.data.table import chunk, delimited, workbook
from mlrun.data.table.chunk import Reading
from mlrun.data.table.dates import read_dates
from mlrun.data.table.reader import read_table
from mlrun.errors import InputError
from support import command, history

pytestmark = pytest.mark.usefixtures("project")

ROWS = plants()
CLEAN = as_csv(ROWS)
LINES = CLEAN.splitlines(keepends=True)
RECORDS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]


def respelt(kind, spell, **dialect):
    return as_csv(ROWS, spell=lambda cell: spell(cell) if type(cell) is kind else str(cell), **dialect)


def as_parquet(table):
    stored = io.BytesIO()
    pyarrow.parquet.write_table(table, stored)
    return stored.getvalue()


def with_line(number, text):
    return "".join([*LINES[: number - 1], text, *LINES[number - 1 :]])


def as_json_lines():
    sparse = ({name: cell for name, cell in record.items() if cell is not None} for record in RECORDS)
    return "".join(json.dumps(record, default=str) + "\n\n" for record in sparse)


GERMAN = respelt(float, lambda cell: str(cell).replace(".", ","), delimiter=";")
SAVED = {
    "semicolons and decimal commas": GERMAN,
    "thousands points": respelt(float, lambda cell: f"{cell:_}".replace(".", ",").replace("_", "."), delimiter=";"),
    "thousands commas": respelt(float, "{:,}".format),
    "thousands spaces": respelt(float, lambda cell: f"{cell:_}".replace(".", ",").replace("_", "\xa0"), delimiter=";"),
    "quoted decimal commas": respelt(float, lambda cell: str(cell).replace(".", ",")),
    "currency": respelt(float, "${:,}".format),
    "units": respelt(float, "{} cm".format),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": as_csv(ROWS, delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": GERMAN.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "title": "Plants, by species\n\n" + CLEAN,
    "padded title": "Plants;;;;;;\nTarget;species;;;;;\n;;;;;;\n" + GERMAN,
    "group names above": "size,size,care,care,other,other,other\n" + CLEAN,
    "sep line": "sep=|\n" + as_csv(ROWS, delimiter="|"),
    "empty rows": with_line(5, "\n,,,,,,\n") + "\n\n",
    "blank line": with_line(5, "   \n"),
    "totals": CLEAN + ",Total,,,900.5,31,\n",
    "padded headers": as_csv(ROWS, [f" {name} " for name in NAMES]),
    "headers in capitals": as_csv(ROWS, [name.upper() for name in NAMES]),
    "columns reversed": as_csv([row[::-1] for row in ROWS], NAMES[::-1]),
    "all quoted": as_csv(ROWS, quoting=1),
    "space after separator": as_csv(ROWS, delimiter="|").replace("|", "| "),
    "separator at each end": CLEAN.replace("\n", ",\n"),
    "separator after data rows": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"),
    "pandas index": as_csv([[index, *row] for index, row in enumerate(ROWS)], ["", *NAMES]),
    "NA": as_csv([["NA" if cell is None else cell for cell in row] for row in ROWS]),
    "yes and no": respelt(bool, lambda cell: "Yes" if cell else "no"),
    "day first": respelt(datetime.date, lambda cell: cell.strftime("%d/%m/%Y")),
    "month first": respelt(datetime.date, lambda cell: f"{cell.month}/{cell.day}/{cell:%y} 12:00 AM"),
    "dotted dates": respelt(datetime.date, lambda cell: cell.strftime("%d.%m.%Y")),
    "month names": respelt(datetime.date, lambda cell: cell.strftime("%B %d, %Y")),
    "gzip": gzip.compress(CLEAN.encode()),
    "parquet": as_parquet(pa.Table.from_pylist(RECORDS)),
    "json lines": as_json_lines(),
    "json list": json.dumps(RECORDS, default=str, indent=2),
    "xlsx": as_xlsx(plants=[NAMES, *ROWS]),
    "xlsx with notes": as_xlsx(notes=[["Read me"]], plants=[["Plants"], [], NAMES, *ROWS[:9], [], *ROWS[9:]]),
    "xlsx from B1": as_xlsx(plants=[[None, *row] for row in (NAMES, *ROWS)]),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_numbers_of_the_clean_file(form):
    assert_same_data(load(SAVED[form]), load(CLEAN))


@pytest.mark.parametrize("form", [form for form in SAVED if "xlsx" not in form and form != "totals"])
def test_where_blocks_are_cut_changes_nothing(form, monkeypatch):
    clean = load(CLEAN)
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 901)
    assert_same_data(load(SAVED[form]), clean)


def test_whole_runs_on_differently_saved_files_have_the_same_metrics():
    def run(content):
        overrides = ["data=table", f"data.path={write(content)}", "data.target=species", "trainer.epochs=3"]
        return history(mlrun.train(None, overrides).dir)

    assert run(CLEAN) == run(SAVED["windows-1252"]) == run(SAVED["xlsx"]) == run(SAVED["parquet"])


def test_a_file_without_a_header_has_numbered_columns():
    data = load(as_csv(ROWS, None), "column_7")
    assert sum(map(len, data.splits.values())) == len(ROWS)
    assert data.classes == load(CLEAN).classes


def test_numbers_can_be_names():
    data = load(as_csv([[row[5], row[4], row[6]] for row in ROWS], ["0", "1", "2"]), "2")
    assert [column["name"] for column in data.preprocessing["columns"]] == ["0", "1"]


def test_columns_aligned_with_spaces():
    table = read_table(write("a    b  y\n1   22  p\n333  4  q\n"), Reading(expected=("y",)))
    assert {name: table.text(name).to_pylist() for name in table.columns} == {
        "a": ["1", "333"],
        "b": ["22", "4"],
        "y": ["p", "q"],
    }


CELL = st.text(st.sampled_from('ab é,;"\n\t'), max_size=6).map(lambda text: f"x{text}")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(CELL, min_size=3, max_size=3), min_size=1, max_size=30), st.integers(16, 200))
def test_what_python_writes_is_read_back_wherever_blocks_end(monkeypatch, rows, block_bytes):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
    table = read_table(write(as_csv(rows, ["a", "b", "c"])), Reading(separator=",", header=1))
    assert [table.text(name).to_pylist() for name in "abc"] == list(map(list, zip(*rows, strict=True)))


def test_a_lone_quote_within_a_cell_is_text():
    table = read_table(write('size,y\n5" disk,a\n"two\nlines",b\n'), Reading())
    assert table.text("size").to_pylist() == ['5" disk', "two\nlines"]


BAD_NUMBER = "about 5,red,2023-01-01,True,5.5,1,setosa\n"
REFUSED = {
    "short row": (with_line(9, "1,2\n"), {}, "line 9: the row has 2 cells, but the table has 7"),
    "long row": (with_line(9, "1,2,3,4,5,6,7,8\n"), {}, "line 9: the row has 8 cells"),
    "text among numbers": (with_line(50, BAD_NUMBER), {}, "line 50: 'about 5' in the column 'length' is not a number"),
    "the same, lower down": (
        "Title\n\n" + with_line(50, '\n,,,,,,\n1,"a\nb",,,,,setosa\n' + BAD_NUMBER),
        {},
        "line 56: 'about 5'",
    ),
    "infinity": (with_line(61, "inf,red,,,,,setosa\n"), {}, "line 61: 'inf' in the column 'length'"),
    "two decimal marks": (with_line(7, '"5,1",red,,,,,setosa\n'), {}, "line 7: '5,1' .* another decimal mark"),
    "no such day": (with_line(7, "5,red,2023-02-30,,,,setosa\n"), {}, "line 7: '2023-02-30' .* is not a date"),
    "open quote": (as_csv([[1, "a"]] * 3, ["x", "species"]) + '2,"b\n3,c\n', {}, "line 5: a quote is opened"),
    "no target": (CLEAN, {"target": "specie"}, "no column 'specie', which data.target names. Did you mean 'species'"),
    "a value as target": (CLEAN, {"target": "setosa"}, "no column 'setosa'.* Its columns are: length, Leaf colour"),
    "unknown ignored": (CLEAN, {"ignore": ("idd",)}, "no column 'idd', which data.ignore names"),
    "one class": (as_csv(ROWS[::3]), {}, "one class only, 'setosa'"),
    "same name twice": (as_csv(ROWS, ["species", *NAMES[1:]]), {}, "line 1: 2 columns are named 'species'"),
    "empty": ("", {}, "is empty"),
    "header only": (LINES[0], {}, "no rows of data"),
    "binary": (bytes(range(256)) * 9, {}, "not a text file"),
    "cut gzip": (SAVED["gzip"][:200], {}, "is damaged"),
    "cut parquet": (SAVED["parquet"][:900], {}, "damaged Parquet"),
    "not text in parquet": (
        as_parquet(pa.table({"species": pa.array([b"a", b"\xff"]).view(pa.string())})),
        {},
        "damaged Parquet",
    ),
    "cut xlsx": (SAVED["xlsx"][:900], {}, "not a whole, unprotected workbook"),
    "bad json": ('{"species": "a"}\n\n{"species": \n', {}, "line 3: this is not valid JSON"),
    "json lists": ('{"x": [1], "species": "a"}\n{"x": [2], "species": "b"}\n' * 5, {}, "'x' holds list"),
    "text in xlsx": (as_xlsx(s=[[], NAMES, *ROWS, ["x", *ROWS[0][1:]]]), {}, "sheet 's', row 63: 'x' in the column"),
    "unknown sheet": (SAVED["xlsx"], {"sheet": "other"}, "no sheet 'other'.* It has: plants"),
    "a key of another format": (CLEAN, {"sheet": "one"}, "data.sheet does nothing"),
    "utf-8 with a fault": (CLEAN.encode() + b"1,\xff\n", {"encoding": "utf-8"}, "line 62: this is not utf-8"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_read_is_named(case):
    content, keys, message = REFUSED[case]
    with pytest.raises(InputError, match=message) as caught:
        load(content, **keys)
    assert "table.csv" in str(caught.value)


@pytest.mark.parametrize("case", ["short row", "text among numbers", "the same, lower down", "infinity"])
def test_lines_are_counted_across_blocks(case, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 301)
    with pytest.raises(InputError, match=REFUSED[case][2]):
        load(REFUSED[case][0])


def two_columns(cells, separator=","):
    return as_csv([[cell, "ab"[index % 2]] for index, cell in enumerate(cells * 5)], ["x", "y"], delimiter=separator)


@pytest.mark.parametrize(
    ("content", "key", "value", "mean"),
    [
        (two_columns(["1.234", "766"], ";"), "decimal", "comma", 1000),
        (two_columns(["1,500", "2,500"]), "decimal", "point", 2000),
        (two_columns(["1,500", "2,500"]), "decimal", "comma", 2),
        (two_columns(["02/01/1970", "04/01/1970"]), "day_first", True, 2 * 86400),
        (two_columns(["01/02/1970", "01/04/1970"]), "day_first", False, 2 * 86400),
        (two_columns(["1 метр", "3 метр"]).encode("cp1251"), "encoding", "cp1251", 2),
        (as_xlsx(a=[["x", "y"], [1, "a"], [2, "b"]], b=[["x", "y"], [5, "a"], [7, "b"]]), "sheet", "b", 6),
    ],
    ids=["1.234", "thousands", "decimals", "day", "month", "encoding", "sheet"],
)
def test_an_ambiguous_file_names_the_key_that_settles_it(content, key, value, mean):
    with pytest.raises(InputError, match=f"data.{key}"):
        load(content, "y", val_fraction=0)
    assert load(content, "y", val_fraction=0, **{key: value}).preprocessing["columns"][0]["mean"] == mean


def test_beside_semicolons_a_comma_is_a_decimal_mark():
    assert load(two_columns(["1,500", "2,500"], ";"), "y", val_fraction=0).preprocessing["columns"][0]["mean"] == 2


def test_too_many_columns():
    with pytest.raises(InputError, match="100,001 columns, above the limit"):
        load("species" + ",x" * chunk.MAX_COLUMNS + "\n")


def test_an_endless_row(monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 10_000)
    with pytest.raises(InputError, match="line 62: the row is longer than the limit"):
        load(CLEAN + "1" * 50_000)


def test_a_file_that_unpacks_without_end():
    path = write(gzip.compress(b"1,a\n" * 2**22) * 64)
    with pytest.raises(InputError, match="500 times its size"):
        for count, _ in enumerate(decoding.TextFile(path).blocks()):
            assert count < 10


def test_a_workbook_with_a_cell_in_its_far_corner():
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "species"
    book.save("far.xlsx")
    with pytest.raises(InputError, match="reaches XFD1048576, above the limit"):
        read_table(Path("far.xlsx"), Reading())


def test_a_workbook_that_unpacks_too_far(monkeypatch):
    size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(SAVED["xlsx"])).infolist())
    monkeypatch.setattr(workbook, "MAX_WORKBOOK_BYTES", size - 1)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        load(SAVED["xlsx"])


def test_the_command_says_what_it_understood_and_exits_2_on_a_bad_file(project):
    arguments = ("train", "data=table", "data.path=table.csv", "data.target=species")
    write(SAVED["windows-1252"])
    said = " ".join(command(*arguments, "--dry-run").stderr.split())
    for fact in (
        "60 rows, 7 columns (semicolon-separated, cp1252, decimal comma)",
        "numbers: length, price, stems categories: Leaf colour (3) dates: sown booleans: watered",
        "3 classes: setosa (20), virginica (20), épine (20)",
    ):
        assert fact in said
    write(REFUSED["short row"][0])
    result = command(*arguments)
    assert result.returncode == 2
    assert "line 9" in " ".join(result.stderr.split())
    assert "Traceback" not in result.stderr
    assert not (project / "runs").exists()


def test_a_line_of_any_kind_of_space_is_blank():
    spaces = "".join(filter(str.isspace, map(chr, range(0x3001)))).replace("\r", "").replace("\n", "")
    for blank in (spaces, ",".join([spaces] * len(NAMES))):
        assert_same_data(load(with_line(9, f"{blank}\n")), load(CLEAN))
    with pytest.raises(InputError, match="is empty"):
        load("\u3000\n\u2003\n")


@pytest.mark.parametrize(("frequency", "days"), [("D", [59, 60]), ("M", [59, 90]), ("Q", [0, 90]), ("Y", [0, 365])])
def test_the_periods_of_pandas_are_dates(frequency, days):
    import pandas as pd

    periods = [*pd.period_range("1970-03-01", periods=2, freq=frequency), None]
    pd.DataFrame({"when": pd.PeriodIndex(periods, freq=frequency)}).to_parquet("t.parquet")
    seconds = read_dates(read_table(Path("t.parquet"), Reading()), "when", None)
    np.testing.assert_array_equal(seconds / 86400, [*days, np.nan])


def test_parquet_text_that_is_stored_as_views_is_text():
    table = pa.table(dict(zip(NAMES, map(list, zip(*ROWS, strict=True)), strict=True)))
    # Only the stored schema tells a view from a string, and older pyarrows cannot write views.
    schema = table.schema.set(1, pa.field(NAMES[1], pa.string_view()))
    with pyarrow.parquet.ParquetWriter("t.parquet", table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(schema.serialize())})
    assert_same_data(load(Path("t.parquet").read_bytes()), load(CLEAN))
