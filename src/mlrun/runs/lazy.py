"""State entries that are not whole arrays in memory, so that saving and loading need room for one tensor at a time."""

import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlrun.graph import Arrays


class LazyArray:
    """An array whose values are fetched each time that `np.asarray` is called on it."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self) -> np.ndarray:
        raise NotImplementedError

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.read()[rows]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype, copy=copy)


@dataclass(frozen=True, eq=False)
class LiveArray(LazyArray):
    """A tensor that training goes on changing. `fetch` may give a view of it, which is not to be kept.

    A save has read it by the time it returns, unless it has a `lock`. Then the save holds that lock until a
    background thread has read it, and whoever changes the tensor must take the lock first.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    fetch: Callable[[], np.ndarray]
    lock: "threading.Lock | None" = None

    def read(self) -> np.ndarray:
        return self.fetch()


@dataclass(frozen=True, eq=False)
class Shard:
    """One rank's rows of a tensor that has this whole `shape`, from row `start` on. There may be none."""

    local: np.ndarray | LazyArray
    start: int
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """Of the whole tensor."""
        return math.prod(self.shape) * self.local.dtype.itemsize


def in_memory(state: Mapping[str, Any]) -> Arrays:
    """With every entry read."""
    return {name: np.asarray(each) for name, each in state.items()}
