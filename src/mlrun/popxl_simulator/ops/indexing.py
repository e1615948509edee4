"""Ops that address elements through the values of another tensor."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from ..building import compute, normalise_axis, require_in_graph, require_integers, require_same_dtype, update
from ..dtypes import garbage
from ..errors import PopartError
from ..graph import Vjp
from ..tensor import Constant, Tensor, Variable


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """np.take, except that negative indices do not wrap: like any out of range, they read garbage."""
    require_in_graph("gather", t)
    require_integers("gather", indices)
    normalise_axis("gather", axis, t.rank)
    # The SDK wraps a negative axis in unsigned arithmetic, which is right only when the rank is a power of two.
    axis = int(axis) % 2**64 % t.rank
    size, trailing = t.shape[axis], (1,) * (t.rank - axis - 1)
    filler = np.zeros((), t.dtype.as_numpy()) if zero_OOR else garbage((), t.dtype.as_numpy())

    def in_range(index: np.ndarray) -> np.ndarray:
        return np.reshape((index >= 0) & (index < size), index.shape + trailing)

    def take(x: np.ndarray, index: np.ndarray) -> np.ndarray:
        taken, valid = x.take(index.astype(np.intp), axis, mode="clip"), in_range(index)
        return taken if valid.all() else np.where(valid, taken, filler)

    def spread(dy: np.ndarray, index: np.ndarray) -> np.ndarray:
        dx = np.zeros(t.shape, dy.dtype)
        key = (*[slice(None)] * axis, np.clip(index.astype(np.intp), 0, size - 1))
        np.add.at(dx, key, np.where(in_range(index), dy, filler))  # type: ignore[arg-type]
        return dx

    return compute("gather", take, [t, indices], [Vjp(spread, 1)])


# The two differ only in how the IPU lays out memory.
tied_gather = gather


def scatter(
    t: Tensor, indices: Tensor, values: Tensor, axis: int = 0, available_memory_proportion: float | None = None
) -> Tensor:
    require_same_dtype("scatter", t, values)
    require_integers("scatter", indices)
    axis = normalise_axis("scatter", axis, t.rank)
    if indices.shape != values.shape or indices.rank != t.rank:
        raise PopartError(f"scatter needs indices and values of one shape and of the rank of {t}.")

    def positions(index: np.ndarray) -> tuple[np.ndarray, ...]:
        if index.size and not 0 <= index.min() <= index.max() < t.shape[axis]:
            raise PopartError(f"scatter: an index is out of range for axis {axis} of {t}.")
        grid = np.indices(index.shape, sparse=True)
        return (*grid[:axis], index, *grid[axis + 1 :])

    def put(x: np.ndarray, index: np.ndarray, new: np.ndarray | int = 0) -> np.ndarray:
        result = x.copy()
        result[positions(index)] = new
        return result

    vjps = [Vjp(put, 1), None, Vjp(lambda dy, index: dy[positions(index)], 1)]
    return compute("scatter", put, [t, indices, values], vjps)


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """`values` holds the off value, then the on value."""
    require_integers("onehot", t)
    require_in_graph("onehot", num_classes, values)
    if not isinstance(num_classes, (Constant, Variable)) or num_classes.nelms != 1 or values.shape != (2,):
        raise PopartError("onehot needs num_classes as a one-element tensor that holds data, and two values.")
    if not -1 <= axis <= t.rank:
        raise PopartError(f"onehot: axis {axis} is out of range for {t}.")
    classes = np.arange(int(num_classes._data.item()))

    def is_hot(index: np.ndarray) -> np.ndarray:
        return np.moveaxis(index[..., None] == classes, -1, axis)

    vjp = Vjp(lambda dy, index: np.array([dy[~is_hot(index)].sum(), dy[is_hot(index)].sum()]), 0)
    return compute(
        "onehot",
        lambda index, _, pair: np.where(is_hot(index), pair[1], pair[0]),
        [t, num_classes, values],
        [None, None, vjp],
        dtype=values.dtype,
    )


def _window(
    name: str, t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int]
) -> Callable[[np.ndarray], tuple[slice, ...]]:
    require_in_graph(name, t)
    require_integers(name, index)
    if not index.nelms == len(axes) == len(sizes):
        raise PopartError(f"{name} needs one index and one size for each axis.")

    def key(starts: np.ndarray) -> tuple[slice, ...]:
        window = [slice(None)] * t.rank
        for axis, start, size in zip(axes, starts.ravel().tolist(), sizes):
            if not 0 <= start <= t.shape[axis] - size:
                raise PopartError(f"{name}: {size} elements from {start} leave axis {axis} of {t}.")
            window[axis] = slice(start, start + size)
        return tuple(window)

    return key


def _overwritten(x: np.ndarray, key: tuple[slice, ...], new: np.ndarray | int) -> np.ndarray:
    result = x.copy()
    if np.ndim(new) and result[key].shape != np.shape(new):
        raise ValueError(f"the update does not have the window's shape, {result[key].shape}")
    result[key] = new
    return result


def dynamic_slice(t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool) -> Tensor:
    key = _window("dynamic_slice", t, index, axes, sizes)
    vjp = Vjp(lambda dy, starts: _overwritten(np.zeros(t.shape, dy.dtype), key(starts), dy), 1)
    return compute("dynamic_slice", lambda x, starts: x[key(starts)], [t, index], [vjp])


def dynamic_update(
    t: Tensor, index: Tensor, t_update: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    require_same_dtype("dynamic_update", t, t_update)
    key = _window("dynamic_update", t, index, axes, sizes)
    vjps = [Vjp(lambda dy, at: _overwritten(dy, key(at), 0), 1), None, Vjp(lambda dy, at: dy[key(at)], 1)]
    return compute("dynamic_update", lambda x, at, new: _overwritten(x, key(at), new), [t, index, t_update], vjps)


def dynamic_update_(
    t: Tensor, index: Tensor, t_update: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    require_same_dtype("dynamic_update_", t, t_update)
    key = _window("dynamic_update_", t, index, axes, sizes)
    return update("dynamic_update_", lambda x, at, new: _overwritten(x, key(at), new), [t, index, t_update])
