"""What would make a validation score too good is found, and an honest table is left alone."""

import datetime
import json
import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import datasets

import mlrun
from data.tables import as_csv, load, write
from mlrun.data.arrays import ArraysFile
from mlrun.data.dataset import DataRequest
from mlrun.data.equal_rows import copies_in_arrays
from mlrun.data.images.settings import ImageFolder
from mlrun.errors import InputError

ROWS = 400
RANDOM = np.random.default_rng(0)
MEASURED = {name: RANDOM.normal(size=ROWS).round(4) for name in "abcde"}
PRICE = np.exp(5 + MEASURED["a"] / 2 + RANDOM.normal(size=ROWS) / 2).round(2)
BAD = MEASURED["a"] + RANDOM.normal(size=ROWS) > 0.7
STATUS = np.where(BAD, "bad", "good")
NOISE = RANDOM.random(ROWS)
DAYS = np.array([datetime.date(2020, 1, 1) + datetime.timedelta(3 * row) for row in range(ROWS)])
WALKS = RANDOM.normal(size=(4, ROWS)).cumsum(1).round(3)
SHUFFLED = RANDOM.permutation(ROWS)
PERSON = np.arange(ROWS) // 4
OF_PERSON = RANDOM.normal(size=(3, ROWS // 4)).round(3)[:, PERSON]
WAGE = (OF_PERSON[0] + MEASURED["a"] / 3).round(3)


@pytest.fixture(autouse=True)
def in_a_project(project):
    pass


def table(order=slice(None), **columns):
    columns = MEASURED | columns
    return as_csv(
        list(zip(*(np.asarray(each)[order].tolist() for each in columns.values()), strict=True)), list(columns)
    )


def inputs(data):
    return {column["name"] for column in data.preprocessing["columns"]} - set(MEASURED)


def shared(data, values):
    return set(values[data.splits["train"].rows]) & set(values[data.splits["val"].rows])


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", np.arange(ROWS) + 1),
        ("ref", 5000 + (1 + NOISE * 40).astype(int).cumsum()),
        ("whatever", 5000 + (1 + NOISE * 40).astype(int).cumsum()),
        ("rownames", ROWS - np.arange(ROWS)),
        ("LoanID", SHUFFLED * 977),
        ("Order No.", SHUFFLED * 13),
        ("label", [f"L-{row}" for row in SHUFFLED]),
    ],
)
def test_an_id_is_no_input_unless_it_is_kept(name, values, caplog):
    content = table(**{name: values}, y=np.sort(STATUS))
    assert inputs(load(content, "y")) == set()
    assert f"an id or free text: '{name}'" in caplog.text
    assert inputs(load(content, "y", keep=name)) == {name}


@pytest.mark.parametrize(
    ("y", "leak"),
    [
        (STATUS, STATUS),
        (STATUS, ((NOISE < 0.01) != BAD).astype(int)),
        (STATUS, np.where(BAD, NOISE, None)),
        (STATUS, np.where(BAD & (NOISE < 0.5), "phoned", None)),
        (STATUS, np.where(BAD, None, DAYS)),
        (STATUS, np.where(BAD, 1 + (NOISE * 90).astype(int), 0)),
        (STATUS, (BAD + NOISE / 2).round(3)),
        (STATUS, np.char.add(STATUS, (NOISE * 4).astype(int).astype(str))),
        (np.median(PRICE) < PRICE, PRICE),
        (PRICE, np.log(PRICE).round(2)),
        (PRICE, (PRICE * (0.92 + NOISE / 50)).round(2)),
        (PRICE, np.where(NOISE < 0.01, 3.0, PRICE)),
        (PRICE, np.digitize(PRICE, [100, 150, 250])),
        (PRICE, (PRICE - 3 * MEASURED["b"]).round(4)),
    ],
)
def test_a_column_that_gives_the_target_away_is_refused_until_settled(y, leak):
    content = table(leak=leak, y=y)
    with pytest.raises(InputError, match=r"'leak'.* data\.ignore; or to data\.keep"):
        load(content, "y")
    assert inputs(load(content, "y", ignore="leak")) == set()
    assert inputs(load(content, "y", keep="leak")) == {"leak"}


def test_a_leak_of_a_rare_class_shows_in_a_long_table():
    rare = np.arange(60_000) % 2_000 == 1_999
    rows = zip(np.arange(60_000) % 7, np.where(rare, 5, None), rare, strict=True)
    with pytest.raises(InputError, match="'refund' is filled only for the class 'True'"):
        load(as_csv(rows, ["a", "refund", "y"]), "y")


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "diabetes"])
def test_an_honest_table_keeps_all_its_columns(name):
    bunch = getattr(datasets, f"load_{name}")()
    data = load(as_csv(np.column_stack([bunch.data, bunch.target]).tolist(), [*bunch.feature_names, "y"]), "y")
    assert data.input_shape == [len(bunch.feature_names)]
    assert data.split["by"] in ("rows", "equal rows")


def test_what_only_resembles_a_leak_is_left_alone(caplog):
    age = (NOISE * 60).astype(int) + 18
    columns = {
        "birth date": DAYS[SHUFFLED],
        "year": 2020 - age,
        "town": np.char.add("town", (40 * NOISE**3).astype(int).astype(str)),
        "rank": SHUFFLED + 1,
        "income": np.sort((PRICE * 100).astype(int)),
        "seen": DAYS[np.argsort(MEASURED["e"])],
        "paid": np.where(MEASURED["b"] > 0, MEASURED["c"] ** 2, None),
    }
    data = load(table(**columns, y=age + SHUFFLED / 10 + 9 * WAGE[SHUFFLED]), "y")
    assert (inputs(data), data.split, warnings(caplog)) == (set(columns), {"by": "rows"}, [])


@pytest.mark.parametrize("ids", [{}, {"id": np.arange(ROWS)}])
def test_equal_rows_stay_on_one_side_of_every_fold(ids, caplog):
    order, held = np.random.default_rng(1).permutation(np.tile(np.arange(ROWS), 3)), []
    content = table(order, **ids, y=PRICE)
    for fold in range(3):
        data = load(content, "y", folds=3, fold=fold)
        assert not shared(data, order)
        held += data.splits["val"].rows.tolist()
    assert (sorted(held), inputs(data)) == (list(range(3 * ROWS)), set())
    assert "copies of earlier rows (800 of 1,200)" in caplog.text
    assert shared(load(content, "y", group_by=None), order)


def test_rows_that_differ_only_in_their_id_are_equal():
    order = np.r_[:ROWS, :40]
    lines = table(order, y=STATUS).splitlines()
    data = load("\n".join(f"{row or 'id'},{line}" for row, line in enumerate(lines)), "y")
    assert not shared(data, order)


def test_rows_that_are_equal_by_chance_are_split_at_random(caplog):
    answers = np.random.default_rng(0).integers(2, size=(ROWS, 7))
    assert (load(as_csv(answers.tolist(), list("abcdefy")), "y").split, warnings(caplog)) == ({"by": "rows"}, [])


@given(st.lists(st.integers(0, 59), min_size=2, max_size=60), st.sampled_from([(8,), (7, 9)]))
def test_copies_are_those_of_a_plain_search(picks, shape):
    picks = [*range(60), *(pick for place, pick in enumerate(picks) if picks[:place].count(pick) < 9)]
    x = np.random.default_rng(0).normal(size=(60, *shape))[picks]
    assert copies_in_arrays(x, None, len(x)).tolist() == picks


def test_wide_rows_that_differ_in_one_value_are_no_copies():
    assert copies_in_arrays(np.eye(200), None, 200) is None


def test_arrays_hold_rows_out_and_keep_copies_together():
    order = np.tile(np.arange(100), 2)
    np.savez("d.npz", x_train=np.column_stack([*MEASURED.values()])[order], y_train=BAD[order])
    data = ArraysFile(path="d.npz").load(DataRequest("float32"))
    assert (len(data.splits["val"]), shared(data, order)) == (40, set())
    assert list(ArraysFile(path="d.npz", val_fraction=0).load(DataRequest("float32")).splits) == ["train"]


def test_copies_of_an_image_stay_together(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8)):
        (folder := project / "photos" / "ab"[number // 10]).mkdir(parents=True, exist_ok=True)
        for suffix in ("png", "bmp"):
            Image.fromarray(pixels).save(folder / f"{number}.{suffix}")
    assert not shared(ImageFolder(path="photos").load(DataRequest("float32")), np.arange(40) // 2)
    assert shared(ImageFolder(path="photos", group_by=None).load(DataRequest("float32")), np.arange(40) // 2)


def test_training_rows_in_a_test_file_are_pointed_out(caplog):
    write(table(slice(290, None), y=PRICE), "test.csv")
    load(table(slice(300), y=PRICE), "y", test_path="test.csv", val_fraction=0)
    assert "test.csv: 10 of its 110 rows are also training rows" in caplog.text


@pytest.mark.parametrize(
    ("name", "values", "order"),
    [
        ("customer_id", PERSON * 31 + 7, SHUFFLED),
        ("Patient", np.char.add("P", PERSON.astype(str)), SHUFFLED),
        ("who", np.char.add("w", PERSON.astype(str)), SHUFFLED[:330]),
        ("pig", PERSON, np.arange(ROWS)),
    ],
)
def test_a_repeated_id_decides_the_split(name, values, order, caplog):
    content = table(order, **{name: values}, y=WAGE)
    for keys in ({}, {"folds": 4, "fold": 3}, {"ignore": name}):
        data = load(content, "y", **keys)
        assert (shared(data, PERSON[order]), inputs(data)) == (set(), set())
    assert f"split by '{name}'" in caplog.text
    assert shared(load(content, "y", group_by=None), PERSON[order])
    assert inputs(load(content, "y", keep=name)) == {name}
    assert "holds only for values that training has seen" in caplog.text


def test_a_panel_is_told_by_what_stays_fixed_within_each_individual():
    content = table(SHUFFLED, farm=PERSON * 3 + 11, soil=OF_PERSON[1], y=WAGE)
    assert not shared(load(content, "y"), PERSON[SHUFFLED])


@pytest.mark.parametrize(
    ("y", "by", "other"),
    [(WAGE[SHUFFLED], "group", "set data.time_by to 'date'"), (WALKS[0], "time", "'user_id' repeats on both sides")],
)
def test_of_an_id_and_time_the_one_that_says_more_decides(y, by, other, caplog):
    assert load(table(user_id=PERSON[SHUFFLED], date=DAYS, y=y), "y").split["by"] == by
    assert other in caplog.text


def test_first_names_do_not_decide_the_split():
    data = load(table(SHUFFLED[:330], FRST_NM=np.char.add("N", PERSON.astype(str)), y=WAGE), "y")
    assert data.split == {"by": "rows"}


def test_a_row_without_its_id_is_a_group_of_its_own():
    data = load(table(user_id=np.where(NOISE < 0.3, None, PERSON), y=WAGE), "y")
    assert shared(data, np.where(NOISE < 0.3, -1, PERSON)) == {-1}


@pytest.mark.parametrize(
    ("columns", "order"),
    [
        ({"date": DAYS}, np.arange(ROWS)),
        ({"when": DAYS}, np.arange(ROWS)[::-1]),
        ({"date": DAYS}, SHUFFLED),
        ({"Year": 1600 + np.arange(ROWS)}, np.arange(ROWS)),
        ({"year": 1990 + np.arange(ROWS) // 12, "month": 1 + np.arange(ROWS) % 12}, np.arange(ROWS)),
        ({"timestamp": 1_600_000_000 + 3600 * np.arange(ROWS)}, SHUFFLED),
        ({"t": np.arange(ROWS)}, np.arange(ROWS)),
        (dict(zip("abc", WALKS[1:], strict=True)), np.arange(ROWS)),
        (dict(zip("abc", WALKS[1:] + 1.3 * np.arange(ROWS), strict=True)), np.arange(ROWS)),
    ],
)
def test_time_decides_the_split(columns, order, caplog):
    content = table(order, **columns, y=WALKS[0])
    for keys, first, last in (({}, 320, 399), ({"folds": 3, "fold": 1}, 200, 299)):
        data = load(content, "y", **keys)
        train, val = (order[split.rows] for split in data.splits.values())
        assert (train.max() + 1, val.min(), val.max()) == (first, first, last)
    assert inputs(data) == set(columns) - set(MEASURED)
    assert "split by time" in caplog.text
    assert load(content, "y", time_by=None).split == {"by": "rows"}
    with pytest.raises(InputError, match="split_seed does nothing"):
        load(content, "y", split_seed=1)


def test_a_series_that_has_only_its_dates_trains():
    data = load(as_csv(zip(DAYS, WALKS[0], strict=True), ["month", "y"]), "y", time_by="month")
    assert inputs(data) == {"month"}


def test_the_choice_is_kept_and_a_resume_repeats_it():
    write(table(customer_id=PERSON, y=WAGE))
    settings = ["data=table", "data.path=table.csv", "data.target=y", "model=mlp", "scheduler=constant"]
    run = mlrun.resume(mlrun.train(None, [*settings, "trainer.epochs=1"]), ["trainer.epochs=2"])
    assert json.loads((run.dir / "data.json").read_text())["split"] == {"by": "group", "columns": ["customer_id"]}
    assert "split by 'customer_id'" in (run.dir / "run.json").read_text()
    assert run.metrics == mlrun.train(None, [*settings, "trainer.epochs=2"]).metrics


def test_a_run_that_names_no_rules_goes_on_under_the_first():
    write(table(id=np.arange(ROWS), customer_id=PERSON, copy=WAGE, y=WAGE))
    settings = ["data=table", "data.path=table.csv", "data.target=y", "model=mlp", "data.rules=1"]
    run = mlrun.train(None, [*settings, "trainer.epochs=1"])
    stored = run.dir / "config.yaml"
    assert "  rules: 1\n" in stored.read_text()
    stored.write_text(stored.read_text().replace("  rules: 1\n", ""))
    assert mlrun.resume(run, ["trainer.epochs=2"]).step == 20
    assert '"name": "customer_id"' in (run.dir / "data.json").read_text()
