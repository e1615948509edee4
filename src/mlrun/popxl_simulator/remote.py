"""Remote buffers, and the variables that live in them whole or as shards."""

from __future__ import annotations

import math
from typing import Any, Iterable

from . import dtypes
from .context import get_ir, get_main_graph
from .grouping import ReplicaGrouping
from .read_only import ReadOnly
from .sources import variable
from .tensor import Shape, Tensor, Variable


def shard_size(elements: int, shards: int) -> int:
    return -(-elements // shards)


class RemoteBuffer(ReadOnly):
    remote_buffer_id: int
    tensor_shape: Shape
    tensor_dtype: dtypes.dtype

    def __init__(self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int) -> None:
        ir = get_ir()
        ir._require_open()
        self.tensor_shape, self.tensor_dtype = tuple(map(int, tensor_shape)), tensor_dtype
        self._meta_shape: Shape = ()
        self._shard_over: int | None = None
        self.entries = entries
        ir._buffers.append(self)
        self.remote_buffer_id = len(ir._buffers)

    @property
    def entries(self) -> int:
        return self._entries

    @entries.setter
    def entries(self, entries: int) -> None:
        if entries < 1:
            raise ValueError(f"A remote buffer needs at least one entry, not {entries}.")
        self._entries = entries

    @property
    def meta_shape(self) -> Shape:
        return self._meta_shape

    @meta_shape.setter
    def meta_shape(self, shape: Shape) -> None:
        self._meta_shape = tuple(shape)

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        shape = self.tensor_shape if num_shards == 1 else self._meta_shape
        if t.shape != shape or t.dtype is not self.tensor_dtype:
            raise ValueError(f"{t} does not match {self}.")

    def _shard_count(self, grouping: ReplicaGrouping) -> int | None:
        """How many of a group's replicas share one copy of a variable, or None if no number fits the entries' size."""
        elements = math.prod(self._meta_shape)
        counts = [self._shard_over] if self._shard_over else range(grouping.group_size, 0, -1)
        for count in counts:
            if grouping.group_size % count == 0 and self.tensor_shape == (shard_size(elements, count),):
                return count
        return None

    def __repr__(self) -> str:
        return f"RemoteBuffer[{self.remote_buffer_id} {self.tensor_dtype} {self._entries} x {self.tensor_shape}]"


def remote_buffer(tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1) -> RemoteBuffer:
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)


def replica_sharded_buffer(
    shape: Shape,
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """`shape` is the variable's shape on the host, so it includes the group axis."""
    grouping = replica_grouping or get_ir().replica_grouping()
    shards = grouping.group_size if shard_over is None else shard_over
    if shards < 1 or grouping.group_size % shards:
        raise ValueError(f"shard_over ({shards}) must divide the replica group size ({grouping.group_size}).")
    whole = tuple(shape[1:] if grouping.num_groups > 1 else shape)
    buffer = RemoteBuffer((shard_size(math.prod(whole), shards),), dtype, entries)
    buffer.meta_shape, buffer._shard_over = whole, shards
    return buffer


def remote_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    handle = variable(data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow)
    handle._remote = (remote_buffer, offset)
    return handle


def remote_replica_sharded_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    if get_ir().replication_factor == 1:
        raise ValueError("A replica sharded variable needs a replication factor above 1.")
    handle = variable(data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow)
    if remote_buffer.meta_shape not in ((), handle.shape):
        raise ValueError(f"{remote_buffer} has meta_shape {remote_buffer.meta_shape}, so it cannot hold {handle}.")
    remote_buffer.meta_shape = handle.shape
    handle._remote, handle._sharded = (remote_buffer, offset), True
    return handle


def replica_sharded_variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> tuple[Variable, Tensor]:
    array = dtypes.to_numpy(data, dtype, downcast)
    dtype = dtypes.dtype.as_dtype(array)
    buffer = replica_sharded_buffer(array.shape, dtype, replica_grouping, shard_over)
    handle = remote_replica_sharded_variable(
        array, buffer, 0, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    shard = Tensor._create(get_main_graph(), f"{handle.name}_rts", buffer.tensor_shape, dtype, buffer.meta_shape)
    get_ir()._resident_shards[shard] = buffer
    return handle, shard
