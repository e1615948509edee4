"""Sample weights, and the class that f1 is about."""

import json

import numpy as np
import pytest

from data.tables import as_csv, load, whole
from mlrun.data.arrays import ArraysFile, from_arrays
from mlrun.data.builtin import Digits
from mlrun.data.dataset import DataRequest
from mlrun.errors import InputError

pytestmark = pytest.mark.usefixtures("project")

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(40, 2)), RANDOM.uniform(0, 3, 40)
LABELS = np.where(np.arange(40) % 4, "good", "bad")


def table(weights=W, labels=LABELS):
    return as_csv(zip(X[:, 0], weights, labels, strict=True), ["a", "Exposure", "y"])


def test_a_column_of_weights_goes_with_its_rows_and_is_no_input():
    data = load(table(), "y", weight="exposure")
    assert data.input_shape == [1]
    for name, split in data.splits.items():
        np.testing.assert_array_equal(whole(data, name)["w"], W[split.rows], strict=True)
    assert data.fingerprint() != load(table(W[::-1]), "y", weight="exposure").fingerprint()


@pytest.mark.parametrize("cell", [-1, None, "inf", "heavy"])
def test_a_cell_that_is_no_weight_is_refused(cell):
    with pytest.raises(InputError, match=r"line 5: .* 'Exposure'"):
        load(table([*W[:3], cell, *W[4:]]), "y", weight="exposure")


def test_a_split_needs_some_weight():
    with pytest.raises(InputError, match="every train row has the weight 0"):
        load(table(W * 0), "y", weight="exposure")
    with pytest.raises(InputError, match="every val row has the weight 0"):
        from_arrays({"train": (X, LABELS), "val": (X, LABELS, W * 0)}, DataRequest("float32"), "mine")


def test_arrays_have_weights_and_a_split_without_them_weighs_its_rows_alike():
    np.savez("d.npz", x_train=X[:30], y_train=LABELS[:30], w_train=np.arange(30), x_val=X[30:], y_val=LABELS[30:])
    data = ArraysFile(path="d.npz").load(DataRequest("float32"))
    np.testing.assert_array_equal(whole(data)["w"], np.arange(30, dtype="float32"), strict=True)
    np.testing.assert_array_equal(whole(data, "val")["w"], np.ones(10, "float32"), strict=True)


@pytest.mark.parametrize("weights", [-W, W[:5], np.full(40, np.nan), np.full(40, 1e300), X, LABELS])
def test_an_array_that_is_no_weights_is_refused(weights):
    with pytest.raises(InputError, match="mine: w of train"):
        from_arrays({"train": (X, LABELS, weights)}, DataRequest("float32"), "mine")


def test_the_positive_class_is_the_rarer_unless_one_is_named():
    rarer, named = load(table(), "y"), load(table(), "y", positive="Good")
    assert (rarer.classes, rarer.positive, named.positive) == (("bad", "good"), 0, 1)
    assert json.loads(json.dumps(named.document()))["positive"] == 1
    assert rarer.fingerprint() == named.fingerprint()
    assert from_arrays({"train": (X, LABELS)}, DataRequest("float32"), "mine").positive == 0


def test_on_a_tie_every_fold_takes_the_second_class():
    assert {load(table(labels=np.arange(40) % 2), "y", folds=3, fold=fold).positive for fold in range(3)} == {1}


def test_a_positive_class_that_cannot_be_is_refused():
    with pytest.raises(InputError, match="none of the classes: bad, good"):
        load(table(), "y", positive="ugly")
    with pytest.raises(InputError, match="has 10 classes"):
        Digits(positive="3").load(DataRequest("float32"))
