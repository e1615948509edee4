"""Columns and labels that are not what they seem, and new cells that are far from training's."""

import numpy as np
import pytest

import mlrun
from data.tables import as_csv, load, whole, write, x_of
from mlrun.data.arrays import ArraysFile
from mlrun.data.dataset import DataRequest
from mlrun.data.table.preprocessor import Preprocessor
from mlrun.data.table.settings import Table
from mlrun.errors import InputError

pytestmark = pytest.mark.usefixtures("project")

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.uniform(2, 6, 60).round(3), RANDOM.choice(["p", "q"], 60)


def table(**columns):
    columns = {"x": X, "y": Y} | columns
    return as_csv(list(zip(*(np.resize(each, 60) for each in columns.values()), strict=True)), list(columns))


def new_inputs(data, content):
    preprocessor = Preprocessor(data.preprocessing, "float64")
    return x_of(preprocessor, next(preprocessor.chunks(write(content, "new.csv"))))


@pytest.mark.parametrize("name", ["zip", "county_fips", "PostalCode", "store_id"])
def test_codes_are_categories_however_they_are_saved(name, caplog):
    data = load(table(**{name: [2139, 10001, 94110]}), "y", val_fraction=0)
    assert data.input_shape == [4]
    assert f"'{name}' for codes" in caplog.text
    np.testing.assert_array_equal(new_inputs(data, table(**{name: ["02139", "10001.0", "94110"]})), whole(data)["x"])
    assert load(table(**{name: [2139, 10001, 94110]}), "y", keep=name).input_shape == [2]


def test_a_spelling_that_only_validation_has_is_named_and_understood(caplog):
    soil = np.resize(["clay", "sand"], 60)
    clean = load(table(soil=soil), "y")
    soil[next(row for row in clean.splits["val"].rows if row % 2 == 0)] = "CLAY"
    np.testing.assert_array_equal(whole(load(table(soil=soil), "y"), "val")["x"], whole(clean, "val")["x"])
    assert "'CLAY' in the column 'soil' counts as 'clay'" in caplog.text


@pytest.mark.parametrize(
    "cells", [[0.3, 0.1 + 0.2], [0.1, float(np.float32(0.1))], [0, 0.1 + 0.2 - 0.3], ["Active", "ACTIVE", "active."]]
)
def test_a_column_that_is_constant_in_all_but_name_is_left_out(cells):
    assert load(table(same=cells), "y").input_shape == [1]


@pytest.mark.parametrize("cells", [[1.6e-19, 3.2e-19], [47.60001, 47.60002], [10**12, 10**12 + 1], ["Aa", "AA", "aa"]])
def test_small_real_differences_are_kept(cells):
    assert len(load(table(other=cells), "y").preprocessing["columns"]) == 2


def test_marks_that_were_taken_for_no_target_are_named_and_can_be_kept(caplog):
    content = table(y=["1", "None", "2", "NA"])
    assert load(content, "y").classes == (1, 2)
    assert "marked 'NA', 'None'" in caplog.text and "adding 'y' to data.categorical" in caplog.text
    assert load(content, "y", categorical="y").classes == ("1", "2", "NA", "None")


def test_the_ignored_label_is_no_class():
    write(table(y=[0, -100, 1]))
    data = Table(path="table.csv", target="y", val_fraction=0).load(DataRequest("float32", ignore_index=-100))
    assert (data.classes, whole(data)["y"].tolist()) == ((0, 1), [0, 1] * 20)


def test_a_test_file_without_any_training_label_is_refused():
    write(table(y=np.char.add(Y, ".")), "test.csv")
    with pytest.raises(InputError, match=r"test.csv: none of its labels \('p\.', 'q\.'\) is a training label"):
        load(table(), "y", test_path="test.csv")
    np.savez("d.npz", x_train=X, y_train=Y, x_test=X, y_test=np.char.upper(Y))
    with pytest.raises(InputError, match="y_test: none of its labels"):
        ArraysFile(path="d.npz").load(DataRequest("float32"))


def test_several_targets_of_categories_each_have_their_classes():
    parts = load(table(country=["fr", "de", "uk"]), ("y", "country")).preprocessing["target"]["parts"]
    assert parts[1] == {"name": "country", "task": "classification", "classes": ["de", "fr", "uk"]}


def test_a_value_far_outside_training_gives_a_sane_prediction_and_a_note(caplog):
    write(table(y=100 * X + RANDOM.normal(0, 20, 60)))
    model = mlrun.load(mlrun.train(None, ["data=table", "data.path=table.csv", "data.target=y", "trainer.epochs=5"]))
    mean, edge, beyond, wild = np.ravel(model.predict({"x": [X.mean(), 8, 9, 600]}))
    # In the same row, since some BLAS kernels round a row by its place in the batch.
    assert np.ravel(model.predict({"x": [X.mean(), 9, 8, 600]}))[1:3].tolist() == [edge, beyond]
    assert wild == pytest.approx(mean, rel=0.02)
    assert "'x' has a value far outside training's range in 1 row, such as '600'" in caplog.text
    assert "'x' has a value outside training's range in 2 rows" in caplog.text
