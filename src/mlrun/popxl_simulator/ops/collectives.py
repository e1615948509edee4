"""Communication between the replicas of a group."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import numpy as np

from ..building import add_alias, add_output, add_output_like, record, require_in_graph
from ..context import get_ir
from ..counters import COUNTERS
from ..device import Device, split_into_shards
from ..errors import PopartError
from ..graph import Op
from ..grouping import ReplicaGrouping
from ..plan import Value
from ..remote import shard_size
from ..tensor import Tensor
from .shapes import reshape, transpose

_REDUCTIONS: dict[str, Callable[[Value], Any]] = {
    "add": lambda arrays: functools.reduce(np.add, arrays),
    "mean": lambda arrays: functools.reduce(np.add, arrays) / len(arrays),
    "min": lambda arrays: functools.reduce(np.minimum, arrays),
    "max": lambda arrays: functools.reduce(np.maximum, arrays),
    "and": lambda arrays: functools.reduce(np.logical_and, arrays),
    "or": lambda arrays: functools.reduce(np.logical_or, arrays),
    "square_add": lambda arrays: functools.reduce(np.add, map(np.square, arrays)),
}
_REDUCTIONS["mul"] = _REDUCTIONS["mean"]  # a slip in the SDK


def _reduction(op: str) -> Callable[[Value], Any]:
    if op not in _REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(_REDUCTIONS)}, not {op!r}.")
    return _REDUCTIONS[op]


def _resolve(group: ReplicaGrouping | None) -> ReplicaGrouping:
    group = get_ir().replica_grouping() if group is None else group
    group._require_const()
    return group


def _collective(
    name: str, t: Tensor, group: ReplicaGrouping, exchange: Callable[[Value], Sequence[Any]], **details: Any
) -> Op:
    """`exchange` maps the arrays of one group's members to their results."""
    require_in_graph(name, t)
    dtype = t.dtype.as_numpy()

    def run(device: Device, value: Value) -> list[Value]:
        if len(group._assignment) != device.replicas:
            raise PopartError(f"{name} uses a grouping made before the replication factor was set.")
        COUNTERS.collectives += 1
        results = list(value)
        for members in group._members:
            for replica, result in zip(members, exchange([value[member] for member in members])):
                results[replica] = np.asarray(result, dtype)
        return [results]

    return record(Op(name, [t], run=run, **details))


def _own_shards(arrays: Value) -> Value:
    return [split_into_shards(array, len(arrays))[position] for position, array in enumerate(arrays)]


def _all_reduce(name: str, t: Tensor, op: str, group: ReplicaGrouping | None, **details: Any) -> Op:
    reduce = _reduction(op)
    return _collective(name, t, _resolve(group), lambda arrays: [reduce(arrays)] * len(arrays), **details)


def replicated_all_reduce(t: Tensor, op: str = "add", group: ReplicaGrouping | None = None) -> Tensor:
    return add_output_like(_all_reduce("replicated_all_reduce", t, op, group), t)


def replicated_all_reduce_(t: Tensor, op: str = "add", group: ReplicaGrouping | None = None) -> Tensor:
    return add_alias(_all_reduce("replicated_all_reduce_", t, op, group, modifies=[0]), t)


def _add_part(op: Op, group: ReplicaGrouping, as_shard: bool) -> Tensor:
    (whole,) = op.inputs
    part = add_output(op, [shard_size(whole.nelms, group.group_size)], whole.dtype)
    if as_shard:
        part._meta_shape = part._shard_of = whole.shape
    return part


def _own_part(name: str, t: Tensor, group: ReplicaGrouping, as_shard: bool) -> Tensor:
    def backward(walk: object, op: Op, upstream: Sequence[Tensor]) -> list[Tensor]:
        return [_gather(upstream[0], group, t.shape)]

    return _add_part(_collective(name, t, group, _own_shards, backward=backward), group, as_shard)


def replicated_reduce_scatter(
    t: Tensor,
    op: str = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    reduce, group = _reduction(op), _resolve(group)

    def exchange(arrays: Value) -> Value:
        return list(split_into_shards(reduce(arrays), len(arrays)))

    made = _collective("replicated_reduce_scatter", t, group, exchange, refuses_gradient=True)
    return _add_part(made, group, configure_output_for_replicated_tensor_sharding)


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    return _own_part("replica_sharded_slice", t, _resolve(group), as_shard=True)


def _move_axis(t: Tensor, source: int, destination: int) -> Tensor:
    # The SDK treats every negative axis as axis 0.
    if max(source, destination) <= 0:
        return t
    order = [axis for axis in range(t.rank) if axis != source]
    order.insert(destination, source)
    return transpose(t, order)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """An axis that shrinks to one element is dropped."""
    group = _resolve(group)
    if t.shape[axis] % group.group_size:
        raise ValueError(f"A group of {group.group_size} does not divide axis {axis} of {t}.")
    moved = _move_axis(t, axis, 0)
    rows = [] if t.shape[axis] == group.group_size else [moved.shape[0] // group.group_size]
    part = _own_part("replicated_slice", moved, group, as_shard=False)
    return _move_axis(reshape(part, [*rows, *moved.shape[1:]]), 0, axis)


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None, output_shape: str = "auto"
) -> Tensor:
    if not isinstance(axis, int):
        raise ValueError(f"The second argument of replicated_all_gather is the axis, not {axis!r}.")
    if output_shape not in ("auto", "concat", "new_axis", "meta_shape"):
        raise ValueError(f"output_shape must be 'auto', 'concat', 'new_axis' or 'meta_shape', not {output_shape!r}.")
    require_in_graph("replicated_all_gather", t)
    group = _resolve(group)
    if output_shape == "meta_shape" or (output_shape == "auto" and t.meta_shape):
        if not t.meta_shape or shard_size(math.prod(t.meta_shape), group.group_size) != t.nelms:
            raise PopartError(f"{t} with meta_shape {t.meta_shape} is not a shard over {group.group_size} replicas.")
        return _gather(t, group, t.meta_shape)
    if t._shard_of:
        raise PopartError(f"{t} is a shard in the compiler's order, so it can be gathered only into its meta_shape.")
    if t.rank == 0:
        raise IndexError("replicated_all_gather cannot take a scalar. Reshape it to (1,).")
    moved = _move_axis(t, axis, 0)
    stacked = (group.group_size, *t.shape)
    joined = (group.group_size * moved.shape[0], *moved.shape[1:])
    return _move_axis(_gather(moved, group, stacked if output_shape == "new_axis" else joined), 0, axis)


def _gather(t: Tensor, group: ReplicaGrouping, shape: tuple[int, ...]) -> Tensor:
    def join(arrays: Value) -> Value:
        whole = np.concatenate([array.reshape(-1) for array in arrays])[: math.prod(shape)]
        return [whole.reshape(shape)] * len(arrays)

    def own_part(arrays: Value) -> Value:
        return [shard.reshape(t.shape) for shard in _own_shards(arrays)]

    def backward(walk: object, op: Op, upstream: Sequence[Tensor]) -> list[Tensor]:
        """Each replica's own slice, with no sum across the group."""
        sliced = _collective("replicated_all_gather_grad", upstream[0], group, own_part, refuses_gradient=True)
        return [add_output_like(sliced, t)]

    return add_output(_collective("replicated_all_gather", t, group, join, backward=backward), shape, t.dtype)
