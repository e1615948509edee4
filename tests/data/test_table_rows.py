"""Headers of several rows, and rows that are not data."""

import datetime
import functools
import io

import numpy as np
import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data.tables import NAMES, as_csv, as_xlsx, assert_same_data, load, plants, write
from mlrun.data import decoding
from mlrun.data.table.chunk import Reading
from mlrun.data.table.reader import read_table
from mlrun.errors import InputError
from support import command

pytestmark = pytest.mark.usefixtures("project")

ROWS = plants()
CLEAN = as_csv(ROWS)
LINES = CLEAN.splitlines(keepends=True)


@functools.cache
def clean():
    return load(CLEAN)


def total(rows, label):
    return [None, label, None, None, round(sum(row[4] for row in rows), 2), sum(row[5] for row in rows), None]


def cells(content, target="y", **keys):
    table = read_table(write(content), Reading(expected=(target,), **keys))
    return [
        list(table.columns),
        *map(list, zip(*(table.text(name).to_pylist() for name in table.columns), strict=True)),
    ]


def merged(rows, *ranges):
    book, stored = openpyxl.load_workbook(io.BytesIO(as_xlsx(s=rows))), io.BytesIO()
    for each in ranges:
        book.active.merge_cells(each)
    book.save(stored)
    return stored.getvalue()


EXTRA = {
    "a source": CLEAN + "Source: survey,,,,,,\n",
    "a source without a line end": CLEAN + "Source: survey,,,,,,",
    "short notes": CLEAN + "\nSource: survey, 2019\nAll figures have been rounded\n(60 rows)\n",
    "numbered notes": CLEAN + "Notes:,,,,,,\n1,Estimated,,,,,\n2,Revised,,,,,\n",
    "a sentence among the labels": CLEAN + ",,,,,,Names follow the second edition\n",
    "comments": "# exported today\n" + "".join([*LINES[:9], "# second bed, by the wall\n", *LINES[9:]]),
    "a heading": "".join([*LINES[:9], "Second bed,,,,,,\n", *LINES[9:]]),
    "units": "".join([LINES[0], "(cm),,,,EUR,count,\n", *LINES[1:]]),
    "a rule": "".join([LINES[0], "---,---,---,---,---,---,---\n".replace("---", "-----"), *LINES[1:]]),
    "questions and ids": "".join(
        [
            LINES[0],
            ",".join(f"What is its {name}?" for name in NAMES),
            "\n",
            '"{""ImportId"":1}",' * 6,
            "x\n",
            *LINES[1:],
        ]
    ),
    "joined files": "".join([*LINES[:31], "\ufeff" + LINES[0], *LINES[31:]]),
    "totals without a line end": CLEAN + ",Total,,,900.5,31,",
    "statistics and a note": CLEAN + ',Total,,,"$9,000.50",31,-\n,Average,,,5,3,\n,Max,,,9,8,\nSource: me,,,,,,\n',
    "subtotals": as_csv(
        [*ROWS[:20], total(ROWS[:20], "Bed 1 Total"), *ROWS[20:], total(ROWS[20:], "Subtotal"), total(ROWS, "Total")]
    ),
    "totals first": as_csv([total(ROWS, "All beds"), *ROWS]),
    "totals without a label": as_csv([*ROWS, total(ROWS, None)]),
    "notes in a workbook": as_xlsx(s=[NAMES, *ROWS, total(ROWS, "Total"), [], ["Source: survey"], ["* estimated"]]),
}


@pytest.mark.parametrize("form", EXTRA)
def test_rows_that_are_not_data_are_left_out_aloud(form, caplog):
    assert_same_data(load(EXTRA[form]), clean())
    assert "left out" in caplog.text or "part of the header" in caplog.text
    assert "no target" not in caplog.text


@pytest.mark.parametrize("form", ["short notes", "numbered notes", "comments", "joined files", "statistics and a note"])
@pytest.mark.parametrize("size", [700, len(CLEAN.encode()) + 20])
def test_they_are_found_wherever_blocks_end(form, size, monkeypatch):
    expected = clean()
    monkeypatch.setattr(decoding, "BLOCK_BYTES", size)
    assert_same_data(load(EXTRA[form]), expected)


def test_a_fault_below_such_rows_has_its_own_line():
    with pytest.raises(InputError, match="line 64: 'about 5'"):
        load("".join([*LINES[:9], "# note\n", "Bed,,,,,,\n", *LINES[9:], "about 5,red,,,,,setosa\n"]))


@pytest.mark.parametrize("names", [["x", "y"], ["y", "x"]])
def test_a_source_under_two_columns(names):
    rows = [[{"x": f"{n}.5", "y": "ab"[n % 2]}[name] for name in names] for n in range(9)]
    assert cells(as_csv([*rows, ["Source: survey", ""]], names)) == [names, *rows]


@pytest.mark.parametrize(
    "rows",
    [
        [["Total", "12", "a"], *([f"Oil {n}", str(n + 20), "ab"[n % 2]] for n in range(9))],
        [*([f"Film {n}", str(n + 20), "ab"[n % 2]] for n in range(9)), ["Total Recall", "7", ""]],
        [*([f"Pat {n}", str(n + 20), "a"] for n in range(9)), ["Max", "7", ""]],
        [*([f"#{n}", str(n), "a"] for n in range(9)), ["# 10", "7", "b"]],
        [["rare", "odd", "a"], *(["red", "big", "ab"[n % 2]] for n in range(30))],
        [*([f"id{n}", "big", "a"] for n in range(9)), ["id9", "", ""]],
    ],
)
def test_data_that_resembles_them_stays(rows):
    assert cells(as_csv(rows, ["name", "size", "y"])) == [["name", "size", "y"], *rows]


SURVEY = [[["Yes", "No"][n % 2], ["18-29", "30-44", "45+"][n % 3], "ab"[n // 2 % 2]] for n in range(12)]


@pytest.mark.parametrize("second", [["Response"] * 3, ["Answer"] * 3, ["Do you smoke?", "How old?", "Which?"]])
def test_a_surveys_second_header_row(second):
    assert cells(as_csv([second, *SURVEY], ["smoke", "age", "y"])) == [["smoke", "age", "y"], *SURVEY]


def test_the_choices_under_a_question_name_their_columns():
    rows = [[str(n), "Tea" * (n % 2), "Milk" * (n % 3 > 0), "ab"[n % 2]] for n in range(9)]
    content = as_csv([["", "Tea", "Milk", "Response"], *rows], ["id", "What do you drink?", "", "y"])
    assert cells(content) == [["id", "Tea", "Milk", "y"], *rows]


BODY = [["north", 1, 2, "a"], [None, 3, 4, "b"], [None, 5, 6, "a"], [None, 7, 8, "b"], ["south", 9, 9, "a"]]
FILLED = [[row[0] or "north", *map(str, row[1:])] for row in BODY]


def test_every_row_of_a_merged_range_has_its_value():
    content = merged([["Sales"], ["region", "p", "q", "y"], *BODY], "A1:D1", "A3:A6", "B7:C7")
    assert cells(content) == [["region", "p", "q", "y"], *FILLED]
    assert [row[0] for row in cells(content, version=1)[1:]] == ["north", "", "", "", "south"]


@pytest.mark.parametrize(
    ("header", "ranges", "target", "names"),
    [
        ([["region", "p", "q", "y"], [None] * 4], "A1:A2 B1:B2 C1:C2 D1:D2", "y", "region,p,q,y"),
        ([["region", "size", None, "y"], [None, "p", "q", None]], "A1:A2 B1:C1 D1:D2", "y", "region,p,q,y"),
        ([["region", "size", None, "y"], [None, "p", "q", None]], "A1:A2 B1:C1 D1:D2", "q", "region,p,q,y"),
        ([["region", "sales", None, "y"], [None, 2019, 2020]], "A1:A2 B1:C1 D1:D2", "y", "region,2019,2020,y"),
        ([["region", "old", "new"], [None, "p", "p", "y"]], "A1:A2 C1:D1", "y", "region,old p,new p,y"),
    ],
)
def test_a_header_of_two_rows(header, ranges, target, names):
    expected = [names.split(","), *FILLED]
    assert cells(merged([*header, *BODY], "A3:A6", *ranges.split()), target) == expected
    assert cells(as_csv([*header, *FILLED], None), target) == expected


def test_columns_of_one_name_are_numbered(caplog):
    assert cells("As of,,May\nx,x,y\n1,2,a\n")[0] == ["x (1)", "x (2)", "y"]
    assert "several columns are named 'x'" in caplog.text


def test_labels_that_an_export_of_merged_cells_has_once_are_filled_in(caplog):
    rows = [
        [region, year, str(n), "ab"[n]] for region in ("north", "south") for year in ("2019", "2020") for n in (0, 1)
    ]
    sparse = [[row[0] * (n % 4 == 0), row[1] * (n % 2 == 0), *row[2:]] for n, row in enumerate(rows)]
    assert cells(as_csv(sparse, ["region", "year", "x", "y"]))[1:] == rows
    assert "'region' names each group of rows once" in caplog.text


@pytest.mark.parametrize(
    "first", [["1.5", "", "", "2.5", "", "7", "", "", ""], ["p", "", "", "q", "", "", "p", "", ""]]
)
def test_a_first_column_that_is_merely_sparse_is_not(first):
    rows = [[cell, str(n), "ab"[n % 2]] for n, cell in enumerate(first)]
    assert cells(as_csv(rows, ["w", "x", "y"]))[1:] == rows


def test_totals_beside_years_and_a_row_of_figures_that_has_the_targets_name():
    rows = [["", str(year), str(year), str(n * year % 97 + 1)] for year in (2019, 2020) for n in range(4)]
    totals = [["Total", *part[0][1:3], str(sum(int(row[3]) for row in part))] for part in (rows[:4], rows[4:])]
    content = as_csv([*rows[:4], totals[0], *rows[4:], totals[1]], ["", "year", "code", "Total"])
    assert cells(content, "Total") == [["column_1", "year", "code", "Total"], *rows]


def test_the_command_reads_a_report_as_a_person_would():
    rng = np.random.default_rng(0)
    choices = {
        "cost": ["7.25", "(5.50)", "($987.65)", "#DIV/0!"],
        "month": ["Sep-63", "Oct-63", "Jan-70"],
        "opens": ["8:00", "9:30"],
        "network": ["3G", "4G", "WiFi"],
        "children": ["0", "1", "2", "3+"],
        "y": ["a", "b"],
    }
    rows = [[rng.choice(each) for each in choices.values()] for _ in range(60)]
    write(as_csv([["Response"] * 6, *rows, ["Source: survey"] + [""] * 5], list(choices)))
    result = command("train", "data=table", "data.path=table.csv", "data.target=y", "trainer.epochs=1")
    said = " ".join(result.stderr.split())
    assert result.returncode == 0
    for fact in (
        "60 rows",
        "numbers: cost dates: month times: opens categories: network (3), children (4)",
        "2 classes",
    ):
        assert fact in said


def test_row_names_as_r_writes_them():
    assert cells('"x" "y"\n"1" 5 "a"\n"2" 6 "b"\n', separator=" ")[:2] == [["column_1", "x", "y"], ["1", "5", "a"]]


@pytest.mark.parametrize("rows", [SURVEY, [[f"{a}{n}" for a in "pqr"] for n in range(9)]])
def test_text_without_a_header_names_the_key(rows):
    with pytest.raises(InputError, match=r"no column 'y'.*data\.header=false"):
        load(as_csv(rows, None), "y")


def test_a_first_row_like_the_rest_is_data():
    assert cells(as_csv(SURVEY, None), "column_3")[1:] == SURVEY
    with pytest.raises(InputError, match=r"no column 'a'.*data\.header=false"):
        load(as_csv(SURVEY, None), "a")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30, deadline=None)
@given(
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    case=st.sampled_from([str, str.upper, str.title]),
    date=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%A, %B %d, %Y", "%d%b%Y"]),
    gap=st.sampled_from(["", "NA", "#N/A", "-", "\u2013"]),
    above=st.sampled_from([[], [["Plants, by species"]], [["Plants"] + [""] * 6, []], [["Date:", "2024-01-02"]]]),
    below=st.sampled_from([[], [["Source: me"]], [[], ["Note: rounded"] + [""] * 6], [total(ROWS, "Total")]]),
    empty=st.lists(st.tuples(st.integers(0, 60), st.sampled_from([[], [""] * 7])), max_size=3),
    order=st.permutations(range(7)),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([0, 1]),
)
def test_a_table_saved_in_any_ordinary_way_is_the_same_table(
    separator, mark, case, date, gap, above, below, empty, order, ending, encoding, quoting
):
    def spell(cell):
        if isinstance(cell, datetime.date):
            return case(cell.strftime(date))
        return str(cell).replace(".", mark) if isinstance(cell, float) else str(cell)

    rows = [list(map(case, NAMES)), *([gap if cell is None else cell for cell in row] for row in ROWS)]
    rows = [[row[place] for place in order] for row in rows]
    for place, row in empty:
        rows.insert(place + 1, row)
    below = [[row[place] for place in order] if len(row) == 7 else row for row in below]
    text = as_csv([*above, *rows, *below], None, spell, delimiter=separator, lineterminator=ending, quoting=quoting)
    assert_same_data(load(text.encode(encoding)), clean())


def test_figures_merged_down_into_one_other_row_are_refused():
    rows = [["state", "area", "y"], *([f"s{index}", 7 * index + 3, index % 5] for index in range(30))]
    with pytest.raises(InputError, match="row 4: all of its figures are merged with the row above"):
        cells(merged(rows, "B3:B4", "C3:C4"))


def test_a_figure_merged_over_a_group_counts_in_each_row_and_that_is_said(caplog):
    rows = [["item", "postage", "y"], *([f"i{index}", index + 1, index % 5] for index in range(6))]
    assert [row[1] for row in cells(merged(rows, "B2:B4"))[1:]] == ["1", "1", "1", "4", "5", "6"]
    assert "row 3: a figure that is merged over several rows counts in each" in caplog.text
