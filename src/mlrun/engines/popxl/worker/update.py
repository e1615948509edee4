"""Lowers the update Graph, whose State and gradients may be shards."""

from __future__ import annotations

from typing import Callable, Container

from mlrun.engines.popxl.worker.lowering import Lowering, apply
from mlrun.engines.popxl.worker.replicas import Replicas
from mlrun.engines.popxl.worker.tensors import Tensor, cast, reshape, stored_type
from mlrun.graph import ELEMENTWISE, Graph, Node


class ShardedLowering(Lowering):
    """Elementwise ops and full reductions work on shards, which covers every shipped optimizer.

    Any other op gets its operands gathered.
    """

    def __init__(
        self, graph: Graph, source: Callable[[str], Tensor], sharded: Container[str], replicas: Replicas
    ) -> None:
        super().__init__(graph, source)
        self._replicas = replicas
        self._shards = {index for name, index in graph.inputs.items() if name in sharded}

    def result(self, index: int, sharded: bool) -> Tensor:
        value = self.output(index)
        if sharded == (index in self._shards):
            return value
        return self._replicas.own_shard(value) if sharded else self._gathered(index)

    def _emit(self, index: int, node: Node) -> Tensor:
        if self._shards.isdisjoint(node.inputs):
            return super()._emit(index, node)
        given = [(self.graph.nodes[each], self._values[each], each in self._shards) for each in node.inputs]
        aligned = all(each.shape == node.shape if shard else each.size == 1 for each, _, shard in given)
        if node.op in ELEMENTWISE and aligned:
            self._shards.add(index)
            return apply(node, [value if shard else reshape(value, ()) for _, value, shard in given])
        if node.op in ("sum", "max") and node.size == 1 and node.dtype == "float32":
            ((operand, value, _),) = given
            return reshape(self._replicas.reduce(node.op, value, operand.size), node.shape)
        operands = [self._gathered(each) if each in self._shards else self._values[each] for each in node.inputs]
        return reshape(apply(node, operands), node.shape)

    def _gathered(self, index: int) -> Tensor:
        node = self.graph.nodes[index]
        return self._replicas.gather(cast(self._values[index], stored_type(node.dtype)), node.shape)
