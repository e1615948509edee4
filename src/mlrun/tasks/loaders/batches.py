"""What a loader yields, as named arrays."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlrun.data.dataset import as_batch
from mlrun.data.user_datasets import named_arrays
from mlrun.graph import Arrays

_CHECKED_VALUES = 4096  # of each array, so that checking large batches does not slow a step


def as_arrays(batch: Any, dtype: str) -> Arrays:
    """Copies, since a loader may fill the same tensors again."""
    batch = _with_tuples(batch)
    named = named_arrays(batch[0] if isinstance(batch, tuple) and len(batch) == 1 else batch)
    arrays = {name: array.copy() for name, array in as_batch(named, dtype).items()}
    if not rows_in(arrays):
        raise ValueError("the loader gave a batch with no rows")
    return arrays


def _with_tuples(value: Any) -> Any:
    """torch collates tuples into lists."""
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    is_tuple = isinstance(value, tuple) or (isinstance(value, list) and value and not np.isscalar(value[0]))
    return tuple(map(_with_tuples, value)) if is_tuple else value


def rows_in(arrays: Arrays) -> int:
    """Those of the targets, or else of the first array."""
    names = sorted(arrays, key=lambda name: name.partition("/")[0] != "y")
    return next((len(arrays[name]) for name in names if arrays[name].ndim), 0)


def can_cut(arrays: Arrays) -> bool:
    """Not where the arrays count different things, as the nodes and edges of a batch of graphs do."""
    return len({len(array) for array in arrays.values() if array.ndim}) == 1


def select_rows(arrays: Arrays, rows: Any) -> Arrays:
    """A single number belongs to every part."""
    return {name: array[rows] if array.ndim else array for name, array in arrays.items()}


def checksum(arrays: Arrays, before: int = 0) -> int:
    """Of these arrays after all that `before` stands for."""
    for name, array in sorted(arrays.items()):
        values = array.reshape(-1)[:: 1 + array.size // _CHECKED_VALUES]
        before = zlib.crc32(f"{name}{array.shape}".encode() + values.tobytes(), before)
    return before
