"""What columns are taken to be, what is fitted on them, and applying that to a new file."""

import datetime
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import mlrun
from data.tables import NAMES, as_csv, as_xlsx, assert_same_data, load, plants, whole, write, x_of
from mlrun.data import decoding
from mlrun.data.dataset import DataRequest
from mlrun.data.table import fitting
from mlrun.data.table.chunk import Reading
from mlrun.data.table.dates import read_dates
from mlrun.data.table.numbers import read_numbers
from mlrun.data.table.preprocessor import Preprocessor
from mlrun.data.table.reader import read_table
from mlrun.data.table.settings import Table
from mlrun.errors import InputError

pytestmark = pytest.mark.usefixtures("project")
each_in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

ROWS = plants()


def table(**columns):
    return as_csv(list(zip(*columns.values(), strict=True)), list(columns))


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count).round(4).tolist()


def test_inputs_are_scikit_learns_fitted_on_the_training_rows():
    data = load(as_csv(ROWS), ignore=("sown",))
    train, val = (data.splits[name].rows for name in ("train", "val"))
    numbers = np.array([[row[0], row[4], row[5], row[3]] for row in ROWS], float)
    colours = np.array([[row[1]] for row in ROWS])
    scaled = np.nan_to_num(StandardScaler().fit(numbers[train]).transform(numbers))
    one_hot = OneHotEncoder(sparse_output=False).fit(colours[train]).transform(colours)
    expected = np.column_stack([scaled[:, 0], np.isnan(numbers[:, 0]), scaled[:, 1:], one_hot])
    np.testing.assert_allclose(whole(data)["x"], expected[train], atol=1e-12)
    np.testing.assert_allclose(whole(data, "val")["x"], expected[val], atol=1e-12)
    assert [data.classes[y] for y in whole(data, "val")["y"]] == [ROWS[row][-1] for row in val]


def test_validation_rows_change_nothing_that_is_fitted():
    data = load(as_csv(ROWS), "price")
    changed = [list(row) for row in ROWS]
    for row in data.splits["val"].rows:
        changed[row][:6] = 1e4, "blue", datetime.date(1990, 1, 1), None, 1e9, None
    assert load(as_csv(changed), "price").preprocessing == data.preprocessing


def test_a_new_file_is_prepared_from_data_json_alone(monkeypatch):
    data = load(as_csv(ROWS), dtype="float32")
    run = mlrun.train(None, ["data=table", "data.path=table.csv", "data.target=species", "trainer.epochs=1"])
    Path("table.csv").unlink()
    preprocessor = Preprocessor(json.loads((run.dir / "data.json").read_text())["preprocessing"])

    new = [[f"{row:03}", *ROWS[row][5::-1]] for row in data.splits["train"].rows]
    new.append([*new[0][:5], "never seen", new[0][6]])
    names = ["id", *(name.upper() for name in NAMES[5::-1])]
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 500)
    chunks = list(preprocessor.chunks(write(as_csv(new, names, delimiter=";"), "new.csv"), keep=["id"]))
    x = np.concatenate([x_of(preprocessor, chunk) for chunk in chunks])
    assert len(chunks) > 3
    assert [cell for chunk in chunks for cell in chunk.text("id").to_pylist()] == [row[0] for row in new]
    np.testing.assert_array_equal(x[:-1], whole(data)["x"], strict=True)
    np.testing.assert_array_equal(x[-1], [*x[0, :-3], 0, 0, 0])


@pytest.mark.parametrize("content", ["length,stems\n1,2\n", '{"length": 1, "stems": 2}\n'])
def test_a_new_file_that_lacks_an_input_is_refused(content):
    preprocessor = Preprocessor(load(as_csv(ROWS)).preprocessing)
    with pytest.raises(InputError, match=r"new has no column '\w+', which the model needs"):
        [x_of(preprocessor, chunk) for chunk in preprocessor.chunks(write(content, "new"))]


def test_a_short_new_file_is_read_as_the_training_file_was():
    rows = [["1,5", "25/01/2024", "a"], ["2500,5", "01/03/2024", "b"]]
    data = load(as_csv(rows, ["a", "b", "y"], delimiter=";"), "y", val_fraction=0)
    preprocessor = Preprocessor(data.preprocessing, "float64")
    (chunk,) = preprocessor.chunks(write("a;b\n1.251;01/03/2024\n"))
    np.testing.assert_array_equal(x_of(preprocessor, chunk)[0], [0, *whole(data)["x"][1, 1:]])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["01", "1", "007"], ("01", "1", "007")),
        (["10", "-1", "2"], (-1, 2, 10)),
        (["1.0", "2.0", "1"], ("1.0", "2.0")),
        (["NA", "None", "EU"], ("EU", "NA", "None")),
        (["a", "A", " a "], ("A", "a")),
        (["1", "2", "3+"], ("1", "2", "3+")),
        (["0", "1", "NA"], (0, 1)),
        (["TRUE", "FALSE", "True"], ("FALSE", "TRUE")),
    ],
)
def test_class_labels_are_kept_as_typed(labels, classes):
    assert load(table(x=noise(30), y=labels * 10), "y").classes == classes


@pytest.mark.parametrize(
    ("y", "task"),
    [([3, 4, 5, 6, 8], "classification"), ([0.5, 1, 1.5], "regression"), (range(100, 400, 5), "regression")],
)
def test_the_task_is_inferred_and_can_be_set(y, task):
    content = table(x=noise(60), y=(list(y) * 60)[:60])
    assert load(content, "y").task == task
    for asked in ("classification", "regression"):
        assert load(content, "y", task=asked).task == asked
        assert Table(path="table.csv", target="y").load(DataRequest("float32", asked)).task == asked


def test_many_counted_targets_could_be_either():
    with pytest.raises(InputError, match=r"from 1 to 30.* Set data\.task"):
        load(table(x=noise(90), y=list(range(1, 31)) * 3), "y")


def test_regression_is_scaled_inside_and_reported_in_the_users_units():
    def metrics(scale, offset):
        write(
            table(x=noise(80), y=[(x + e / 9) * scale + offset for x, e in zip(noise(80), noise(80, 1), strict=True)])
        )
        return mlrun.train(None, ["data=table", "data.path=table.csv", "data.target=y", "trainer.epochs=9"]).metrics

    small, large = metrics(1, 0), metrics(1e4, 1e9)
    for name, factor in {"val/loss": 1, "val/r2": 1, "val/mae": 1e4, "val/rmse": 1e4}.items():
        assert large[name] == pytest.approx(small[name] * factor, rel=1e-4)


def test_a_loss_of_the_users_own_gets_targets_as_they_are():
    write(table(x=noise(9), y=noise(9, 1)))
    data = Table(path="table.csv", target="y", val_fraction=0).load(DataRequest("float64", own_loss=True))
    assert (whole(data)["y"].tolist(), data.decode) == (noise(9, 1), None)


def test_several_targets():
    content = table(x=noise(20), a=noise(20, 1), b=noise(20, 2), c=[0, 1] * 10, d=["yes"] * 5 + ["no"] * 15)
    data = load(content, ("a", "b"), val_fraction=0)
    np.testing.assert_allclose(data.decode(whole(data)["y"]).T, [noise(20, 1), noise(20, 2)], atol=1e-12)
    flags = load(content, ("c", "d"), val_fraction=0)
    assert (flags.task, flags.classes, whole(flags)["y"].sum(0).tolist()) == ("classification", (), [10, 5])


def test_rows_without_a_target_are_left_out_aloud(caplog):
    assert_same_data(load(as_csv([*ROWS[:4], [*ROWS[0][:6], None], *ROWS[4:]])), load(as_csv(ROWS)))
    assert "left out 1 of its rows for having no target, the first at line 6" in caplog.text


def test_codes_as_categories_and_marks_of_missing_values():
    content = table(zip=["0012", "12", "3400.0", "3400"] * 3, age=[10, -999, 30, "unknown"] * 3, y=list("ab") * 6)
    age, codes = load(content, "y", categorical="zip", missing=("-999", "Unknown"), val_fraction=0).preprocessing[
        "columns"
    ]
    assert (age["mean"], age["flag_missing"], codes["categories"]) == (20, True, ["0012", "12", "3400"])


@pytest.mark.parametrize(
    "cells", [["1st", "2nd", "3rd", "3rd"], ["A1", "A2"], ["1.2.3", "1.2.10"], ["0", "0", "a", "b"]]
)
def test_what_only_resembles_numbers_is_categories(cells):
    assert (
        load(table(x=cells * 6, y=list("abc") * 2 * len(cells)), "y").preprocessing["columns"][0]["kind"] == "category"
    )


def test_a_percentage_is_what_a_workbook_stores():
    typed = load(table(x=["50%", "25 %", "100%"] * 4, y=list("ab") * 6), "y")
    assert_same_data(typed, load(table(x=[0.5, 0.25, 1] * 4, y=list("ab") * 6), "y"))


def test_dates_that_have_lost_their_format():
    names = [name.replace("sown", "sown date") for name in NAMES]
    serial = [[*row[:2], (row[2] - datetime.date(1899, 12, 30)).days, *row[3:]] for row in ROWS]
    assert_same_data(load(as_xlsx(s=[names, *serial])), load(as_csv(ROWS, names)))


def test_too_many_categories(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_CATEGORIES", 2)
    with pytest.raises(InputError, match="'Leaf colour' has 3 categories, above the limit"):
        load(as_csv(ROWS))


@each_in_one_folder
@given(
    st.lists(st.decimals(-(10**9), 10**9, places=2), min_size=1, max_size=9), st.sampled_from([".,", ",.", ", ", ".'"])
)
def test_numbers_in_any_notation(values, marks):
    cells = [f"{value:,}".translate(str.maketrans(".,", marks)) for value in values]
    chunk = read_table(write(as_csv([[cell, "a"] for cell in cells], ["x", "y"], delimiter=";")), Reading())
    assert read_numbers(chunk, "x").tolist() == list(map(float, values))


@each_in_one_folder
@given(
    st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2200, 1, 1)),
    st.integers(-720, 720),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S%z", "%d/%m/%Y %I:%M:%S %p %z", "%d-%b-%Y %H:%M:%S %z"]),
)
def test_dates_are_pythons(moment, minutes, form):
    moment = moment.replace(microsecond=0, tzinfo=datetime.timezone(datetime.timedelta(minutes=minutes)))
    chunk = read_table(write(table(x=[moment.strftime(form)], y=["a"])), Reading())
    assert read_dates(chunk, "x", day_first=True).tolist() == [moment.timestamp()]


def test_numbers_that_look_like_codes_are_pointed_out(project, caplog):
    rows = [[("02139", "10001", "94110")[n % 3], n % 7, "ab"[n % 2]] for n in range(30)]
    data = load(as_csv(rows, ["district", "size", "species"]))
    assert caplog.text.count("is read as numbers. If '02139' is a code") == 1
    assert_same_data(data, load(as_csv([[int(code), *rest] for code, *rest in rows], ["district", "size", "species"])))
