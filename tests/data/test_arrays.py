import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import mlrun
from data.tables import assert_same_data, whole
from mlrun.data import array_files
from mlrun.data.arrays import ArraysFile
from mlrun.data.dataset import DataRequest
from mlrun.data.source import Batches
from mlrun.errors import InputError

pytestmark = pytest.mark.usefixtures("project")

X, Y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2


def load(path, **keys):
    return ArraysFile(path=path, **keys).load(DataRequest("float32"))


def save(folder, **arrays):
    Path(folder).mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(f"{folder}/{name}.npy", array)


def test_every_layout_gives_the_same_data(monkeypatch):
    named = {"x_train": X[:30], "y_train": Y[:30], "x_val": X[30:], "y_val": Y[30:]}
    np.savez_compressed("all.npz", **named)
    expected = load("all.npz")
    np.testing.assert_array_equal(whole(expected, "val")["x"], X[30:].astype("float32"))
    save("folder", **named)
    assert_same_data(load("folder"), expected)
    assert_same_data(load("folder/x_train.npy", val_path="folder/x_val.npy"), expected)
    save("odd", X=np.asfortranarray(X[:30]).astype(">f8"), y=Y[:30])
    np.savez("val.npz", x=np.asfortranarray(X[30:]), y=Y[30:])
    monkeypatch.setattr(array_files, "_MAP_ABOVE", 0)
    assert_same_data(load("odd", val_path="val.npz"), expected)


def test_a_test_file_and_the_task():
    save("train", x=X, y=Y)
    np.savez("test.npz", x_test=X, y_test=Y)
    overrides = ["data=arrays", "data.path=train", "data.test_path=test.npz", "trainer.epochs=1"]
    assert "test/accuracy" in mlrun.train(None, overrides).metrics
    assert "test/rmse" in mlrun.train(None, [*overrides, "data.task=regression"]).metrics


@pytest.mark.parametrize("form", ["rows", "columns", "npz", "large targets"])
def test_checking_splitting_fingerprinting_and_shuffling_copy_nothing(form):
    x = np.full((20_000, 1000), 0.5, np.float32, "F" if form == "columns" else "C")
    y = x if form == "large targets" else np.arange(len(x)) % 3
    np.savez("d.npz", x=x, y=y) if form == "npz" else save("d", x=x, y=y)
    tracemalloc.start()
    try:
        data = load("d.npz" if form == "npz" else "d", val_fraction=0.1)
        data.fingerprint()
        Batches(data, 0, "float32", 128, 128, shuffle=True).draw(3)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 5
    for path in list(Path().rglob("*.np?")):
        path.unlink()


def test_one_changed_value_far_into_a_file_is_noticed():
    x = np.zeros((3000, 1000), np.float32)
    save("d", x=x, y=np.arange(3000) % 2)
    before = load("d", val_fraction=0.1).fingerprint()
    x[2500, 7] = 1
    save("d", x=x)
    assert load("d", val_fraction=0.1).fingerprint() != before
    x[2500, 7] = np.nan
    save("d", x=x)
    with pytest.raises(InputError, match="missing or infinite value in row 2500"):
        load("d")


def test_what_cannot_be_read_is_named(monkeypatch):
    def refused(message, path, **keys):
        with pytest.raises(InputError, match=message):
            load(path, **keys)

    refused(r"Cannot read absent\.npy", "absent.npy")
    save("d", x=X)
    refused("has no targets beside it", "d/x.npy")
    refused("has no array 'y_train'", "d")
    save("d", y=np.array([{}] * 40))
    refused(r"y\.npy holds Python objects", "d")
    Path("d/x.npy").write_bytes(Path("d/x.npy").read_bytes()[:500])
    refused(r"x\.npy is damaged", "d")
    np.savez_compressed("all.npz", x_train=X, y_train=Y, x_test=X, y_test=Y)
    refused("has its own x_test", "all.npz", test_path="all.npz")
    monkeypatch.setattr(array_files, "MAX_UNPACKED_BYTES", 1000)
    refused("above the limit", "all.npz")
