"""Safetensors files as NumPy arrays, each with the dtype that its model gave it."""

import importlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from mlrun.files import open_regular
from mlrun.graph import Arrays

# The format has no complex128. Such an array is stored as pairs of float64, under its name with this ending.
_PAIRS = ":complex128"


def arrays_to_bytes(arrays: Arrays, metadata: Mapping[str, str] | None = None) -> bytes:
    stored = {}
    for name, array in arrays.items():
        if array.dtype == np.complex128:
            name, array = name + _PAIRS, np.stack([array.real, array.imag], -1)
        stored[name] = np.asarray(array, order="C")  # safetensors copies memory as it lies, whatever the strides
    return safetensors.numpy.save(stored, metadata and dict(metadata))  # type: ignore[arg-type]


def read_arrays(path: Path, header_only: bool = False) -> tuple[Arrays, dict[str, str]]:
    """The arrays and the metadata. Raises OSError or ValueError for a file that cannot be read."""
    open_regular(path).close()  # safetensors would wait on a pipe, and calls every other fault a missing file
    try:
        with safetensors.safe_open(path, "np") as file:
            arrays, names = {}, [] if header_only else file.keys()
            for name in names:
                if file.get_slice(name).get_dtype() == "BF16":
                    importlib.import_module("ml_dtypes")  # which teaches NumPy that dtype
                array = file.get_tensor(name)
                arrays[name.removesuffix(_PAIRS)] = (
                    array.view(np.complex128)[..., 0] if name.endswith(_PAIRS) else array
                )
            return arrays, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(str(error)) from error
