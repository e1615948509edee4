"""Safetensors files as NumPy arrays, each with the dtype that its model gave it."""

import importlib
import json
import math
import os
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import numpy as np
import safetensors.numpy

from mlrun.graph import Arrays

# The format has no complex128. Such an array is stored as pairs of float64, under its name with this ending.
_PAIRS = ":complex128"
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: name for name, code in _CODES.items()}
_MAX_HEADER_BYTES = 100_000_000  # as the library has it


class Entry(NamedTuple):
    """Where a file holds an array."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def arrays_to_bytes(arrays: Arrays, metadata: Mapping[str, str] | None = None) -> bytes:
    stored = {}
    for name, array in arrays.items():
        if array.dtype == np.complex128:
            name, array = name + _PAIRS, np.stack([array.real, array.imag], -1)
        stored[name] = np.asarray(array, order="C")  # safetensors copies memory as it lies, whatever the strides
    return safetensors.numpy.save(stored, metadata and dict(metadata))  # type: ignore[arg-type]


# The library writes only what is all in memory, and keeps what it has read mapped. These two serve a tensor at a time.


def make_header(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, Entry]]:
    """The start of a file, and where each array goes. It asks the arrays only for their `dtype` and `shape`."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    entries, end = {}, 0
    for name in sorted(arrays, key=lambda name: (-arrays[name].dtype.itemsize, name)):  # so that each is aligned
        entries[name] = entry = Entry(arrays[name].dtype, tuple(arrays[name].shape), end)
        end += entry.nbytes
        if entry.dtype == np.complex128:
            name, code, shape = name + _PAIRS, "F64", (*entry.shape, 2)
        else:
            code, shape = _CODES[entry.dtype.name], entry.shape
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [entry.offset, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    return start, {name: entry._replace(offset=len(start) + entry.offset) for name, entry in entries.items()}


def read_header(file: IO[bytes]) -> tuple[dict[str, Entry], dict[str, str]]:
    """Where each array is, and the metadata. Raises ValueError unless the arrays fill the file."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if length > min(size - 8, _MAX_HEADER_BYTES):
        raise ValueError("its header is cut short")
    try:
        header = json.loads(file.read(length))
        metadata, entries, end = dict(header.pop("__metadata__", None) or {}), {}, 0
        for name, spec in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if spec["dtype"] not in _DTYPES:
                raise ValueError(f"{name} has the dtype {spec['dtype']}, which mlrun cannot read")
            if spec["dtype"] == "BF16":
                importlib.import_module("ml_dtypes")  # which teaches NumPy that dtype
            dtype, shape = np.dtype(_DTYPES[spec["dtype"]]), tuple(spec["shape"])
            if name.endswith(_PAIRS):
                name, dtype, shape = name.removesuffix(_PAIRS), np.dtype(np.complex128), shape[:-1]
            entries[name] = entry = Entry(dtype, shape, 8 + length + end)
            sized = all(isinstance(each, int) and each >= 0 for each in shape)
            if not sized or spec["data_offsets"] != [end, end + entry.nbytes]:
                raise ValueError("an array does not fit its place")
            end += entry.nbytes
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("its header is not that of a safetensors file") from error
    if 8 + length + end != size:
        raise ValueError("it is not as long as its header says")
    return entries, metadata
