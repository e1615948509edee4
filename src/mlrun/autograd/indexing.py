"""NumPy's indexing, expressed with the slice, take, transpose and reshape primitives."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from mlrun.autograd.tensor import Tensor


def select(x: Tensor, index: Any) -> Tensor:
    given = _normalise(x, index if isinstance(index, tuple) else (index,))
    parts = _fill(x, given)
    if all(part is None or isinstance(part, int | slice) for part in parts):
        return _basic(x, parts)
    # Beside an array, NumPy treats a plain number as an array too.
    picking = [axis for axis, part in enumerate(parts) if _picks(part)]
    sliced = _basic(x, [slice(None) if _picks(part) else part for part in parts])
    others = [axis for axis in range(sliced.ndim) if axis not in picking]
    flat: Any = 0
    for axis in picking:
        size = sliced.shape[axis]
        each = x._wrap(parts[axis])._as_index(size, lowest=-size)
        flat = flat * size + each + (each < 0) * size
    rows = math.prod(sliced.shape[axis] for axis in picking)
    table = sliced.permute(picking + others).reshape(rows, *(sliced.shape[axis] for axis in others))
    out = table._op("take", flat, axis=0)
    # The picked axes stay in place when they were written side by side, and otherwise come first.
    written = [place for place, part in enumerate(given) if _picks(part)]
    ahead = picking[0] if written[-1] - written[0] == len(written) - 1 else 0
    order = list(range(out.ndim))
    return out.permute(order[flat.ndim : flat.ndim + ahead] + order[: flat.ndim] + order[flat.ndim + ahead :])


def _picks(part: Any) -> bool:
    return part is not None and part is not Ellipsis and not isinstance(part, slice)


def _normalise(x: Tensor, index: tuple[Any, ...]) -> list[Any]:
    """Each part as None, Ellipsis, a slice, an int or a Tensor of whole numbers."""
    parts: list[Any] = []
    masks = []
    for part in index:
        if not _picks(part):
            parts.append(part)
        elif isinstance(part, int | np.integer) and not isinstance(part, bool):
            parts.append(operator.index(part))
        elif (tensor := x._wrap(part)).dtype.kind != "b":
            parts.append(tensor if tensor.size else tensor.to(np.int64))
        elif tensor.ndim == 0:
            raise IndexError("a single boolean cannot be an index; use None to add an axis")
        else:
            masks.append((len(parts), tensor.shape))
            # A mask decides the result's shape, so its values must be read.
            parts.extend(x._wrap(each) for each in np.nonzero(tensor.data))
    for place, shape in masks:
        if any(each is Ellipsis for each in parts[:place]):
            start = x.ndim - sum(each is not None for each in parts[place:])
        else:
            start = sum(each is not None for each in parts[:place])
        if x.shape[start : start + len(shape)] != shape:
            raise IndexError(f"a mask of shape {shape} does not fit a Tensor of shape {x.shape}")
    return parts


def _fill(x: Tensor, parts: list[Any]) -> list[Any]:
    """Replaces the ellipsis, written or implied, by whole slices."""
    ellipses = [place for place, part in enumerate(parts) if part is Ellipsis]
    missing = x.ndim - sum(part is not None and part is not Ellipsis for part in parts)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for a Tensor of shape {x.shape}")
    place = ellipses[0] if ellipses else len(parts)
    return parts[:place] + [slice(None)] * missing + parts[place + 1 :]


def _basic(x: Tensor, parts: list[Any]) -> Tensor:
    bounds: list[tuple[int, int, int]] = []
    shape = []
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        axis = len(bounds)
        size = x.shape[axis]
        if isinstance(part, int):
            if not -size <= part < size:
                raise IndexError(f"index {part} does not fit axis {axis} of shape {x.shape}")
            bounds.append((part % size, part % size + 1, 1))
            continue
        chosen = range(size)[part]
        shape.append(len(chosen))
        if chosen.step < 0:  # other engines cannot slice backwards
            x = x._op("take", x._wrap(np.array(chosen, np.int64)), axis=axis)
            chosen = range(len(chosen))
        bounds.append((chosen[0], chosen[-1] + 1, chosen.step) if chosen else (0, 0, 1))
    if bounds != [(0, size, 1) for size in x.shape]:
        x = x._op("slice", bounds=tuple(bounds))
    return x.reshape(shape)
