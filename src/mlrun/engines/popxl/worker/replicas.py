"""Communication between replicas. State is sharded inside a group and replicated across groups.

A shard is an ordinary tensor: one of the equal, consecutive parts of the flattened and zero-padded whole. popxl's own
sharded tensors (those with a meta_shape) are reordered and padded by the compiler, which follows them through
arithmetic but not through `where`, `maximum` or comparisons, and every update needs those.
"""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np
import popxl
import popxl.ops as ops

from mlrun.engines.popxl.rounds import Layout
from mlrun.engines.popxl.worker.tensors import Tensor, filled, pad, reshape, strided


class Replicas:
    def __init__(self, ir: popxl.Ir, layout: Layout) -> None:
        size, stride = layout.group_size, layout.group_stride
        self._group, self._size = ir.replica_grouping(stride, size), size
        self.each_alone = ir.replica_grouping(1, 1)
        self._places = [replica // stride % size for replica in range(layout.replicas)]  # within its group
        # A replica's counterparts in the other groups are not evenly spaced in general, and a collective needs them
        # to be. So they are reached in two hops: among interleaved groups, then among blocks of such groups.
        hops = [(1, stride), (size * stride, layout.replicas // (size * stride))]
        self._across = [ir.replica_grouping(step, count) for step, count in hops if count > 1]

    def deal(self, array: np.ndarray) -> np.ndarray:
        """On the host: each replica's shard, as a row."""
        shards = np.zeros((self._size, self._shard_size(array.size)), array.dtype)
        shards.reshape(-1)[: array.size] = array.reshape(-1)
        return shards[self._places]

    def join(self, rows: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """On the host: the whole array, from the first group's rows."""
        shards = rows[[self._places.index(place) for place in range(self._size)]]
        return shards.reshape(-1)[: math.prod(shape)].reshape(shape)

    def total(self, t: Tensor, sharded: bool) -> Tensor:
        """The sum over all replicas, or this replica's shard of it."""
        t = self._flat(t) if sharded else t
        with popxl.in_sequence():
            if sharded:
                t = ops.collectives.replicated_reduce_scatter(t, "add", self._group)
            elif self._size > 1:
                t = ops.collectives.replicated_all_reduce(t, "add", self._group)
            for grouping in self._across:
                t = ops.collectives.replicated_all_reduce(t, "add", grouping)
        return t

    def gather(self, shard: Tensor, shape: Sequence[int]) -> Tensor:
        with popxl.in_sequence():
            flat = ops.collectives.replicated_all_gather(shard, group=self._group, output_shape="concat")
        return reshape(strided(flat, 0, 0, math.prod(shape)), shape)

    def own_shard(self, whole: Tensor) -> Tensor:
        part = ops.collectives.replicated_slice(self._flat(whole), 0, self._group)
        return reshape(part, (self._shard_size(whole.nelms),))

    def reduce(self, op: str, shard: Tensor, elements: int) -> Tensor:
        """The "sum" or "max" of a sharded tensor, leaving out its padding."""
        if elements % self._size:
            remaining = elements - np.arange(self._size, dtype=np.int32) * shard.nelms
            places = popxl.constant(np.arange(shard.nelms, dtype=np.int32), popxl.int32)
            real = ops.greater(self.own_shard(popxl.constant(remaining, popxl.int32)), places)
            shard = ops.where(real, shard, filled(shard, 0 if op == "sum" else -math.inf))
        local, across = (ops.sum(shard), "add") if op == "sum" else (ops.max(shard), "max")
        with popxl.in_sequence():
            return ops.collectives.replicated_all_reduce(local, across, self._group)

    def _shard_size(self, elements: int) -> int:
        return -(-elements // self._size)

    def _flat(self, t: Tensor) -> Tensor:
        return pad(reshape(t, (t.nelms,)), 0, 0, -t.nelms % self._size)
