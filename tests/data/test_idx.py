"""IDX files, and the data sets that come in them."""

import contextlib
import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlrun
from mlrun.data.builtin import MNIST, FashionMNIST
from mlrun.data.dataset import DataRequest
from mlrun.data.idx import read_idx
from mlrun.data.keys import Key

IMAGES = (np.arange(320) % 256).astype(np.uint8).reshape(20, 4, 4)
WHOLE = struct.pack(">HBB3I", 0, 8, 3, 20, 4, 4) + IMAGES.tobytes()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["{}-{}-ubyte", "{}-{}-ubyte.gz", "MNIST/raw/{}-{}-ubyte"])
def test_a_folder_of_idx_files_is_read_packed_or_not(tmp_path, pack, name):
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for prefix in ("train", "t10k"):
        (tmp_path / name.format(prefix, "images-idx3")).write_bytes(pack(WHOLE))
        labels = struct.pack(">HBBI", 0, 8, 1, 20) + bytes(range(10)) * 2
        (tmp_path / name.format(prefix, "labels-idx1")).write_bytes(pack(labels))
    splits = MNIST(root=str(tmp_path)).load(DataRequest("float32")).splits
    assert {name: len(split) for name, split in splits.items()} == {"train": 18, "val": 2, "test": 20}
    assert splits["train"].arrays["x"].dtype == np.uint8
    batch = splits["test"].take(np.array([13]), Key(0, "test", 0, 0))
    np.testing.assert_allclose(batch["x"][0, 0], (IMAGES[13] - 33.3) / 78.6, rtol=1e-5)
    assert batch["y"] == 3


@pytest.mark.parametrize(
    "content",
    [b"", WHOLE[:-1], WHOLE + b"0", b"<html>", gzip.compress(WHOLE)[:-9], struct.pack(">HBB2I", 0, 8, 2, 2**31, 2**31)],
)
def test_a_broken_file_is_named(tmp_path, content):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(mlrun.InputError, match="f is not a whole IDX file"):
        read_idx(tmp_path / "f")


@given(st.sampled_from([WHOLE, gzip.compress(WHOLE, mtime=0)]), st.integers(0, 40), st.integers(0, 255))
def test_one_changed_byte_gives_the_array_or_a_message(tmp_path_factory, content, place, byte):
    path = tmp_path_factory.getbasetemp() / "changed.idx"
    path.write_bytes(content[:place] + bytes([byte]) + content[place + 1 :])
    with contextlib.suppress(mlrun.InputError):
        assert read_idx(path).shape == IMAGES.shape


@pytest.mark.skipif(not FashionMNIST.system_folder.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")
def test_debians_fashion_mnist_is_found_and_split_evenly():
    splits = FashionMNIST().load(DataRequest("float32")).splits
    counts = {name: set(np.bincount(split.targets())) for name, split in splits.items()}
    assert counts == {"train": {5400}, "val": {600}, "test": {1000}}
