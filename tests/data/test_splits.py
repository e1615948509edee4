import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import TimeSeriesSplit

import mlrun
from data.tables import NAMES, as_csv, as_xlsx, load, plants, whole, write
from mlrun.data.holdout import DataSettings
from mlrun.errors import InputError

ROWS = plants()
TRAIN = ["data=table", "data.path=table.csv", "data.target=species", "model=mlp", "trainer.epochs=1"]


@given(st.lists(st.integers(0, 3), min_size=5, max_size=80), st.integers(2, 5))
def test_folds_are_disjoint_and_each_has_its_share_of_every_class(labels, folds):
    labels = np.array(labels)
    held = [DataSettings(folds=folds, fold=fold).divide(len(labels), labels)[1] for fold in range(folds)]
    assert sorted(np.concatenate(held)) == list(range(len(labels)))
    assert np.ptp([np.bincount(labels[rows], minlength=4) for rows in held], axis=0).max() <= 1


@given(st.lists(st.integers(1, 30), min_size=5, max_size=40), st.integers(2, 5))
def test_no_group_is_on_both_sides_of_any_fold(sizes, folds):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    divisions = [DataSettings(folds=folds, fold=fold).divide_by_group(groups, groups % 2) for fold in range(folds)]
    assert sorted(np.concatenate([held for _, held in divisions])) == list(range(len(groups)))
    assert not any(set(groups[kept]) & set(groups[held]) for kept, held in divisions)
    assert np.ptp([len(held) for _, held in divisions]) <= max(sizes)


def test_groups_keep_the_fraction_and_the_classes():
    groups = np.arange(1000) // 10
    _, held = DataSettings(val_fraction=0.2).divide_by_group(groups, (groups < 30).astype(int))
    assert (len(held), np.count_nonzero(groups[held] < 30)) == (200, 60)


def test_folds_in_time_are_scikit_learns():
    for fold, expected in enumerate(TimeSeriesSplit(5).split(np.arange(60))):
        for ours, theirs in zip(
            DataSettings(folds=5, fold=fold).divide_by_time(np.arange(60.0)), expected, strict=True
        ):
            np.testing.assert_array_equal(ours, theirs)


@given(st.lists(st.integers(0, 9), min_size=2, max_size=50).filter(lambda times: len(set(times)) > 1))
def test_validation_is_strictly_later(times):
    times = np.array(times)
    kept, held = DataSettings(val_fraction=0.2).divide_by_time(times)
    assert times[kept].max() < times[held].min()
    assert len(kept) + len(held) == len(times)


def test_a_tables_group_and_time_columns_split_it_and_only_the_time_is_an_input(project):
    by_group, by_time = load(as_csv(ROWS), group_by="stems"), load(as_csv(ROWS), time_by="sown")
    assert not set.intersection(*({ROWS[row][5] for row in split.rows} for split in by_group.splits.values()))
    train, val = ([ROWS[row][2] for row in split.rows] for split in by_time.splits.values())
    assert max(train) < min(val) == sorted(row[2] for row in ROWS)[48]
    assert "stems" not in str(by_group.preprocessing) and "sown" in str(by_time.preprocessing)
    assert "sown" not in str(load(as_csv(ROWS), time_by="sown", ignore="sown").preprocessing)
    with pytest.raises(InputError, match="line 7: an empty cell in the column 'length' leaves the row's split unknown"):
        load(as_csv(ROWS), time_by="length")


def test_separate_files_may_differ_in_format(project):
    write(as_xlsx(s=[row[::-1] for row in (NAMES, *ROWS[:9])]), "val.xlsx")
    write(as_csv(ROWS[9:15], delimiter=";"), "test.csv")
    data = load(as_csv(ROWS), val_path="val.xlsx", test_path="test.csv")
    for name in "xy":
        np.testing.assert_array_equal(whole(data, "val")[name], whole(data)[name][:9])
        np.testing.assert_array_equal(whole(data, "test")[name], whole(data)[name][9:15])
    assert "test/accuracy" in mlrun.train(None, [*TRAIN, "data.test_path=test.csv"]).metrics


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.val_path=table.csv", "data.folds=3"], "its own validation split"),
        (["data.group_by=stems", "data.time_by=sown"], "both choose"),
        (["data.group_by=stems", "data.val_fraction=0"], "group_by does nothing"),
        (["data.group_by=watered", "data.folds=3"], "only 2 groups"),
        (["data.ignore=[species]"], "as data.target does"),
        (["data.separator=ab"], "one ASCII character"),
        (["data.encoding=klingon"], "Name one such as"),
    ],
)
def test_settings_that_cannot_hold_are_refused(project, overrides, message):
    write(as_csv(ROWS))
    with pytest.raises(InputError, match=message):
        mlrun.train(None, [*TRAIN, *overrides])


def test_only_the_split_seed_moves_the_split(project):
    write(as_csv(ROWS))
    saved = [
        (mlrun.train(None, [*TRAIN, override]).dir / "data.json").read_text()
        for override in ("seed=0", "seed=1", "data.split_seed=1")
    ]
    assert saved[0] == saved[1] != saved[2]


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: [[*rows[0][:2], datetime.date(2023, 5, 5), *rows[0][3:]], *rows[1:]],
        lambda rows: [[*row[:5], 2 * row[5], row[6]] for row in rows],  # scaled, it is the same
    ],
)
def test_a_resume_on_changed_data_is_refused(project, change):
    write(as_csv(ROWS))
    run = mlrun.train(None, TRAIN)
    write(as_csv(change(ROWS)))
    with pytest.raises(InputError, match="not what this run began with"):
        mlrun.resume(run, ["trainer.epochs=2"])
    write(as_csv(ROWS, lineterminator="\r\n"))
    assert mlrun.resume(run, ["trainer.epochs=2"]).step == 4
