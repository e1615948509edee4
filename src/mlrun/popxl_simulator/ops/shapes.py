"""Ops that rearrange elements. A trailing underscore gives an alias, which has no gradient."""

from __future__ import annotations

import builtins
import itertools
from typing import Any, Iterable, Sequence

import numpy as np

from .. import dtypes
from ..building import (
    Kernel,
    add_alias,
    add_output,
    add_output_like,
    compute,
    elementwise,
    normalise_axis,
    record,
    require_in_graph,
    view,
)
from ..context import CONTEXT
from ..errors import PopartError
from ..graph import Op, Vjp
from ..tensor import Tensor
from .arithmetic import PASS


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: str = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    if init_type not in ("zero", "undef"):
        raise ValueError(f"init_type must be 'zero' or 'undef', not {init_type!r}.")
    fill: Kernel = np.zeros if init_type == "zero" else dtypes.garbage
    made: Tensor = add_output(record(Op("init", [], lambda: fill(made.shape, dtype.as_numpy()))), shape, dtype, name)
    made._meta_shape = made._shard_of = tuple(meta_shape or ())
    made._uniform = True
    return made


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    return add_output_like(record(Op("identity", [t], np.asarray, vjps=[PASS])), t, output_name)


rename = identity


def detach(t: Tensor) -> Tensor:
    return elementwise("detach", np.asarray, [t])


def detach_(t: Tensor) -> Tensor:
    return add_alias(record(Op("detach_", [t])), t)


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    require_in_graph("ipu_copy", t)
    if (t._producer.ipu if t._producer else CONTEXT.ipu) == destination and source in (None, destination):
        raise PopartError(f"ipu_copy: {t} is already on IPU {destination}.")
    op = record(Op("ipu_copy", [t], np.asarray), crosses_ipus=True)
    op.ipu = destination
    return add_output_like(op, t)


def _reshaper(shape: Sequence[int]) -> Kernel:
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"reshape takes one tuple or list, not {shape!r}.")
    if any(size == 0 or size < -1 for size in shape) or shape.count(-1) > 1:
        raise ValueError(f"A shape takes positive sizes and at most one -1, not {shape}.")
    target = tuple(shape)
    return lambda x: x.reshape(target)


def reshape(t: Tensor, shape: Sequence[int]) -> Tensor:
    """The result has no meta_shape, even if `t` is a shard."""
    result = compute("reshape", _reshaper(shape), [t], [Vjp(lambda dy: dy.reshape(t.shape))], accepts_shards=True)
    result._shard_of = t._shard_of
    return result


def reshape_(t: Tensor, shape: Sequence[int]) -> Tensor:
    return view("reshape_", _reshaper(shape), t)


def flatten(t: Tensor) -> Tensor:
    return reshape(t, (-1,))


def flatten_(t: Tensor) -> Tensor:
    return reshape_(t, (-1,))


def squeeze(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    ones = [axis for axis, size in enumerate(t.shape) if size == 1]
    dropped = ones if axes is None else [axis + t.rank if axis < 0 else axis for axis in axes]
    if len(set(dropped)) < len(dropped) or not set(dropped) <= set(ones):
        raise ValueError(f"Cannot squeeze axes {axes} of shape {t.shape}.")
    return reshape(t, [size for axis, size in enumerate(t.shape) if axis not in dropped])


def _permutation(t: Tensor, permutation: Sequence[int] | None) -> tuple[int, ...]:
    require_in_graph("transpose", t)
    order = tuple(reversed(range(t.rank)) if permutation is None else permutation)
    if sorted(order) != list(range(t.rank)):
        raise ValueError(f"{order} is not a permutation of the {t.rank} axes of {t}.")
    return order


def transpose(t: Tensor, permutation: Sequence[int] | None = None) -> Tensor:
    order = _permutation(t, permutation)
    inverse = tuple(order.index(axis) for axis in range(t.rank))
    return compute("transpose", lambda x: x.transpose(order), [t], [Vjp(lambda dy: dy.transpose(inverse))])


def transpose_(t: Tensor, permutation: Sequence[int] | None = None) -> Tensor:
    order = _permutation(t, permutation)
    return view("transpose_", lambda x: x.transpose(order), t)


def _slice_key(t: Tensor, *bounds: Any) -> tuple[builtins.slice, ...]:
    require_in_graph("slice", t)
    lists = [[bound] if isinstance(bound, int) else bound for bound in bounds]
    lengths = {len(given) for given in lists if given is not None}
    if len(lengths) > 1:
        raise ValueError(f"slice needs start, stop, step and axis of one length, not {lists}.")
    count = lengths.pop()
    starts, stops, steps, axes = ([None] * count if given is None else given for given in lists)
    key = [builtins.slice(None)] * t.rank
    for position, (start, stop, step, axis) in enumerate(zip(starts, stops, steps, axes)):
        axis = position if axis is None else axis
        if step not in (None, 1, -1):
            raise PopartError(f"slice takes steps of 1 or -1, not {step}. Use ops.subsample.")
        if not 0 <= axis < t.rank:
            raise PopartError(f"slice: axis {axis} is out of range for {t}.")
        key[axis] = builtins.slice(start, stop, step)
    return tuple(key)


def _select(name: str, t: Tensor, key: tuple[builtins.slice, ...]) -> Tensor:
    def spread(dy: np.ndarray) -> np.ndarray:
        dx = np.zeros(t.shape, dy.dtype)
        dx[key] = dy
        return dx

    return compute(name, lambda x: x[key], [t], [Vjp(spread)])


def slice(t: Tensor, start: Any = None, stop: Any = None, step: Any = None, axis: Any = None) -> Tensor:
    if start is None and stop is None and step is None:
        return t
    return _select("slice", t, _slice_key(t, start, stop, step, axis))


def slice_(t: Tensor, start: Any = None, stop: Any = None, step: Any = None, axis: Any = None) -> Tensor:
    if start is None and stop is None and step is None:
        return t
    key = _slice_key(t, start, stop, step, axis)
    return view("slice_", lambda x: x[key], t, refuses_gradient=True)


def subsample(t: Tensor, strides: int | Sequence[int]) -> Tensor:
    strides = [strides] if isinstance(strides, int) else strides
    if len(strides) > t.rank or any(stride < 1 for stride in strides):
        raise ValueError(f"subsample takes at most one positive stride for each axis of {t}, not {strides}.")
    return _select("subsample", t, tuple(builtins.slice(None, None, stride) for stride in strides))


def _bands(sizes: Sequence[int], axis: int) -> list[tuple[builtins.slice, ...]]:
    ends = itertools.accumulate(sizes)
    return [(*[builtins.slice(None)] * axis, builtins.slice(end - size, end)) for size, end in zip(sizes, ends)]


def split(t: Tensor, splits: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    axis = normalise_axis("split", axis, t.rank)
    length = t.shape[axis]
    if isinstance(splits, int):
        if length % splits:
            raise ValueError(f"{splits} parts do not divide axis {axis} of {t}.")
        splits = [length // splits] * splits
    if sum(splits) != length:
        raise PopartError(f"The parts {splits} do not add up to axis {axis} of {t}.")
    return [_select("split", t, band) for band in _bands(splits, axis)]


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    parts = list(ts)
    require_in_graph("concat", *parts)
    if len({t.dtype for t in parts}) > 1:
        raise TypeError(f"concat needs tensors of one type, not {[t.dtype.name for t in parts]}.")
    if len({t.rank for t in parts}) != 1:
        raise PopartError(f"concat needs one or more tensors of one rank, not {parts}.")
    axis = normalise_axis("concat", axis, parts[0].rank)
    vjps = [Vjp(lambda dy, band=band: dy[band]) for band in _bands([t.shape[axis] for t in parts], axis)]
    return compute("concat", lambda *arrays: np.concatenate(arrays, axis), parts, vjps)
