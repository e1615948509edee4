"""Amounts, dates and times as people write them, and what only resembles them."""

import datetime
import io
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data.tables import as_csv, as_xlsx, load, whole, write, x_of
from mlrun.data.table.chunk import Reading
from mlrun.data.table.kinds import infer_input, read_values
from mlrun.data.table.preprocessor import Preprocessor
from mlrun.data.table.reader import read_table
from mlrun.errors import InputError

pytestmark = pytest.mark.usefixtures("project")

MANY = [f"{n}.5" for n in range(30)]


def table(cells, name="x"):
    return as_csv([[cell, "ab"[row % 2]] for row, cell in enumerate(cells)], [name, "y"])


def read(content, name="x", **keys):
    chunk = read_table(write(table(content, name) if isinstance(content, list) else content), Reading(**keys))
    column = infer_input(chunk, name)
    return column["kind"], None if column["kind"] == "category" else read_values(chunk, column).tolist()


def stamp(*parts):
    return datetime.datetime(*parts, tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    "amounts",
    [
        {"7.25": 7.25, "(5.50)": -5.5, "($987.65)": -987.65},
        {"$1,200.50": 1200.5, "$ (3.00)": -3, "$   -": 0, "-$4": -4, "$-5": -5, "6": 6},
        {"12,50 €": 12.5, "(1.000,25 €)": -1000.25, "3,-": 3},
        {"5.50-": -5.5, "\u20133": -3, "\u22124": -4, "+2": 2},
        {"10.00 CR": -10, "4.00 DR": 4, "1.5": 1.5},
        {"10.00 DR": -10, "2.00 DR": -2, "1.5": 1.5},
        {"$1.5M": 1.5e6, "$900K": 9e5, "$2 billion": 2e9, "$12": 12},
        {"1.5k": 1500, "2M": 2e6, "870": 870},
        {"USD 5": 5, "7.5 USD": 7.5},
        {"CHF 1'234.50": 1234.5, "CHF 12.\u2013": 12},
        {"Rs.500": 500, "Rs. 1,25,000": 125_000},
        {"$15/hr": 15, "$22.50/hr": 22.5},
        {"(2.5%)": -0.025, "50%": 0.5, "0.25": 0.25},
        {"45%": 0.45, "32": 0.32, "0.5": 0.005},
        {"2 kg": 2, "3kg": 3, "1 KG": 1, "500 g": 0.5},
        {"1 year": 1, "2 years": 2, "3 years": 3, "6 months": 0.5},
        {"8GB": 8, "16GB": 16, "512MB": 0.5},
        {"5 m": 5, "7 m": 7, "2 km": 2000},
        {"50 m²": 50, "71.5 m²": 71.5},
        {"-3 °C": -3, "21.5°C": 21.5},
        {"1 room": 1, "3 rooms": 3},
        {"12*": 12, "1,200.5[3]": 1200.5, "~7": 7, '="8"': 8},
        {"1.5": 1.5, "#DIV/0!": math.nan, "#REF!": math.nan, "\u2014": math.nan, "..": math.nan, "n.a.": math.nan},
    ],
    ids=lambda amounts: ascii(" ".join(amounts)),
)
@pytest.mark.parametrize("repeats", [1, 9])
def test_amounts(amounts, repeats):
    kind, values = read(list(amounts) * repeats)
    assert kind == "number"
    np.testing.assert_allclose(values, list(amounts.values()) * repeats, rtol=1e-14)


def test_a_bound_among_many_numbers_counts_as_its_number():
    assert read([*MANY, "<0.1", "100+"])[1][-2:] == [0.1, 100]


def test_amounts_in_brackets_are_a_quantity_to_predict():
    data = load(as_csv(list(enumerate(["7.25", "(5.50)", "($987.65)"] * 4)), ["x", "y"]), "y", val_fraction=0)
    np.testing.assert_allclose(data.decode(whole(data)["y"]), [7.25, -5.5, -987.65] * 4)


@pytest.mark.parametrize(
    "cells",
    [
        ["3G", "4G", "WiFi"] * 9,
        ["3G", "4G"] * 2000 + ["WiFi"],
        ["12A", "9B"] * 9,
        [f"{row}{seat}" for row in range(30) for seat in "AAAB"],
        ["2013FAIL", "2012PASS", "2011FAIL"] * 9,
        ["0", "1", "2", "3+"] * 9,
        ["0", "1", "2"] * 2000 + ["3+"],
        ["<1", "1", "2"] * 9,
        ["1", "2", "3", "4", "5", "Don't know"] * 9,
        ["18-29", "30-44", "60+"] * 9,
        [f"{year}-{(year + 1) % 100:02}" for year in range(2001, 2014)],
        [*map(str, range(100, 160)), *(f"PC {n}" for n in range(20))],
        ["Market 5", "Market 12", "Junior 3"] * 9,
        ["May", "June", "July"] * 9,
        ["16:9", "4:3"] * 9,
    ],
    ids=lambda cells: f"{cells[0]} {cells[-1]}",
)
def test_what_only_resembles_values_is_categories(cells):
    assert read(cells)[0] == "category"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$5", "$6.50", "€7"], r"line 4: '€7' .* is not in '\$'"),
        (["5 kg", "6 kg", "7 km"], "line 4: '7 km' .* is not in 'kg'"),
        ([*MANY, "12x"], "line 32: '12x' .* is not a number"),
        ([*MANY, *["withheld"] * 40], "line 32: 'withheld' .* is not a number"),
        (["8:00", "9:30", "9:75"], "line 4: '9:75' .* is not a time"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "line 4: '01/15/2024' .* is not a date"),
        (["5 Mar 2024", "6 Mar 2024", "7 Mar 2024", "8 Mar"], "line 5: '8 Mar' .* is not a date"),
        (["Mon 01/02/2024"], "data.day_first"),
    ],
)
def test_a_cell_that_does_not_fit_is_named(cells, message):
    with pytest.raises(InputError, match=message):
        read(cells)


@pytest.mark.parametrize(
    "dates",
    [
        {"Sep-63": (1963, 9, 1), "Jan-00": (2000, 1, 1), "Feb-12": (2012, 2, 1)},
        {"19-Jan": (2019, 1, 1), "20-Feb": (2020, 2, 1)},
        {"5-Mar": (2000, 3, 5), "29-Feb": (2000, 2, 29)},
        {"September 2019": (2019, 9, 1), "Oct '20": (2020, 10, 1), "Nov '21": (2021, 11, 1)},
        {"1/31/28": (2028, 1, 31), "1/31/30": (2030, 1, 31), "1/31/33": (2033, 1, 31)},
        {"1/31/45": (1945, 1, 31), "1/31/68": (1968, 1, 31), "1/31/69": (1969, 1, 31)},
        {"Tuesday, 5th of March 2024": (2024, 3, 5), "05JAN2020": (2020, 1, 5), "2019-Sep-02": (2019, 9, 2)},
        {"5. März 2024": (2024, 3, 5), "1 août 2023": (2023, 8, 1), "2 de enero de 2022": (2022, 1, 2)},
        {"2019 Q2": (2019, 4, 1), "Q4-2020": (2020, 10, 1), "2021M02": (2021, 2, 1), "03/2022": (2022, 3, 1)},
        {"2019-W05": (2019, 1, 28), "2024年1月5日": (2024, 1, 5)},
        {"Wed Oct 10 20:19:24 +0000 2018": (2018, 10, 10, 20, 19, 24), "2020-01-01 7:00 PM EST": (2020, 1, 2)},
        {"45322": (2024, 1, 31), "45323": (2024, 2, 1), "2024-03-01": (2024, 3, 1)},
        {"1939, May": (1939, 5, 1), "1986, October": (1986, 10, 1), "1992": (1992, 1, 1)},
        {"20240131": (2024, 1, 31), "20231201": (2023, 12, 1)},
    ],
    ids=lambda dates: ascii(next(iter(dates))),
)
def test_dates(dates):
    assert read(list(dates), "date") == ("date", [stamp(*parts) for parts in dates.values()])


@pytest.mark.parametrize(
    "times",
    [
        {"8:00": 28_800, "17:30": 63_000, "23:59:59": 86_399},
        {"12:15 AM": 900, "1:00 p.m.": 46_800, "8 am": 28_800},
        {"59:30": 3570, "1:02:03": 3723},
        {"1:23.5": 83.5, "0:59.25": 59.25},
        {"26:10:00": 94_200, "1 day, 2:00:00": 93_600, "0 days 00:00:05": 5, "-0:30:00": -1800},
        {"1h 30m": 5400, "45m": 2700, "2 hr 5 min": 7500, "PT1H2S": 3602},
    ],
    ids=lambda times: next(iter(times)),
)
def test_times(times):
    assert read(list(times)) == ("time", list(times.values()))


def test_times_and_durations_are_the_same_in_every_format():
    minutes = np.random.default_rng(0).permutation(1440)[:40].tolist()
    clocks = [datetime.time(*divmod(each, 60)) for each in minutes]
    spans = [datetime.timedelta(minutes=3 * each) for each in minutes]
    stored = io.BytesIO()
    pyarrow.parquet.write_table(pa.table({"at": clocks, "took": spans}), stored)
    typed = [[f"{each // 60}:{each % 60:02}", f"{each // 20}:{3 * each % 60:02}:00"] for each in minutes]
    workbook = as_xlsx(s=[["at", "took"], *zip(clocks, spans, strict=True)])
    for content in (as_csv(typed, ["at", "took"]), workbook, stored.getvalue()):
        assert read(content, "at") == ("time", [60 * each for each in minutes])
        assert read(content, "took") == ("time", [180 * each for each in minutes])


def test_a_model_of_a_workbook_reads_the_workbooks_export():
    rng = np.random.default_rng(0)
    rows = [[int(rng.integers(-99, 99)) / 4, int(rng.integers(8)) / 8, "pq"[n % 2], "abc"[n % 3]] for n in range(30)]
    rows[3][2] = "#N/A"
    names = ["cost", "share", "kind", "y"]
    data = load(as_xlsx(s=[names, *rows]), "y", val_fraction=0)
    shown = [[f"(${-cost})" if cost < 0 else f"${cost}", f"{share:.1%}", *rest] for cost, share, *rest in rows]
    preprocessor = Preprocessor(data.preprocessing, "float64")
    (chunk,) = preprocessor.chunks(write(as_csv(shown, names), "export.csv"))
    np.testing.assert_array_equal(x_of(preprocessor, chunk), whole(data)["x"])


@pytest.mark.parametrize(
    ("cells", "kind"),
    [(["Sep-63", "Oct-63"], "category"), (["8:00", "9:30"], "category"), (["(5)", "(6)", "(7)", "8"], "category")],
)
def test_the_first_version_of_the_rules_is_kept_for_its_runs(cells, kind):
    assert read(cells * 9, version=1)[0] == kind
    assert read(["1/31/68", "1/31/69"], version=1)[1] == [stamp(2068, 1, 31), stamp(1969, 1, 31)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    st.lists(st.decimals(-(10**7), 10**7, places=2), min_size=1, max_size=9),
    st.sampled_from(["{}", "${}", "{} €", "GBP {}", "{} kg"]),
    st.sampled_from(["-{}", "({})", "\u2212{}"]),
    st.sampled_from([".,", ",.", ", "]),
)
def test_any_way_of_writing_amounts(values, unit, negative, marks):
    cells = [unit.format(f"{abs(value):,}".translate(str.maketrans(".,", marks))) for value in values]
    cells = [negative.format(cell) if value < 0 else cell for cell, value in zip(cells, values, strict=True)]
    assert read(cells, header=1) == ("number", list(map(float, values)))
