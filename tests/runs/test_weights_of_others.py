"""Safetensors files that the library wrote, as `trainer.init_from` reads them."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from mlrun import InputError
from mlrun.runs.checkpoint import read_weights

DTYPES = ["bool", "int8", "uint16", "int64", "float16", "float32", "float64", "complex64", ml_dtypes.bfloat16]


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_every_dtype_and_shape_is_read_as_it_was_written(tmp_path, metadata):
    generator = np.random.default_rng(0)
    arrays = {
        f"{np.dtype(dtype)}.größe{shape}": np.asarray(generator.uniform(0, 9, shape)).astype(dtype)
        for dtype in DTYPES
        for shape in [(), (0, 2), (3,), (2, 5)]
    }
    save_file(arrays, tmp_path / "w.safetensors", metadata)
    found = read_weights(tmp_path / "w.safetensors")
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "not as long as its header says"),
        (lambda content: b"", "header is cut short"),
        (lambda content: content.replace(b'"U8"', b'"F4"'), "w has the dtype F4"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, damage, message):
    path = tmp_path / "w.safetensors"
    save_file({"w": np.arange(4, dtype=np.uint8)}, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        read_weights(path)
