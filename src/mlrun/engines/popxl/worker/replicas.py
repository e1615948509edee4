"""Communication between replicas. State is sharded inside a group and replicated across groups."""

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
        self.group, self._size = ir.replica_grouping(stride, size), size
        # A replica's counterparts in the other groups are not evenly spaced in general, and a collective needs them
        # to be. So they are reached in two hops: among interleaved groups, then among blocks of such groups.
        hops = [(1, stride), (size * stride, layout.replicas // (size * stride))]
        self._across = [ir.replica_grouping(step, count) for step, count in hops if count > 1]

    def padded(self, elements: int) -> int:
        """The SDK's documentation demands that a sharded variable divide evenly."""
        return elements + -elements % self._size

    def total(self, t: Tensor, sharded: bool) -> Tensor:
        """The sum over all replicas, or this replica's shard of it."""
        if sharded:
            t = ops.collectives.replicated_reduce_scatter(self._flat(t), "add", self.group, True)
        elif self._size > 1:
            t = ops.collectives.replicated_all_reduce(t, "add", self.group)
        for grouping in self._across:
            t = ops.collectives.replicated_all_reduce(t, "add", grouping)
        return t

    def gather(self, shard: Tensor, shape: Sequence[int]) -> Tensor:
        flat = ops.collectives.replicated_all_gather(shard, group=self.group, output_shape="meta_shape")
        return reshape(strided(flat, 0, 0, math.prod(shape)), shape)

    def own_shard(self, whole: Tensor) -> Tensor:
        return ops.collectives.replica_sharded_slice(self._flat(whole), self.group)

    def reduce(self, op: str, shard: Tensor, elements: int) -> Tensor:
        """The "sum" or "max" of all the real elements of a sharded tensor."""
        if self.padded(elements) != elements:
            real = self.own_shard(popxl.constant(np.ones(elements, np.float32), popxl.float32))
            shard = ops.where(ops.greater(real, filled(real, 0)), shard, filled(shard, 0 if op == "sum" else -math.inf))
        local, across = (ops.sum(shard), "add") if op == "sum" else (ops.max(shard), "max")
        return ops.collectives.replicated_all_reduce(local, across, self.group)

    def _flat(self, t: Tensor) -> Tensor:
        return pad(reshape(t, (t.nelms,)), 0, 0, self.padded(t.nelms) - t.nelms)
