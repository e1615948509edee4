"""Lowers the update Graph, whose State and gradients may be shards."""

from __future__ import annotations

from typing import Callable

import popxl.ops as ops

from mlrun.engines.popxl.rounds import Layout, is_state, parameter_of
from mlrun.engines.popxl.worker.lowering import Lowering, apply
from mlrun.engines.popxl.worker.replicas import Replicas
from mlrun.engines.popxl.worker.tensors import Tensor, cast, reshape, stored_type
from mlrun.engines.popxl.worker.variables import Access
from mlrun.graph import ELEMENTWISE, Graph, Node


class UpdateLowering(Lowering):
    """Elementwise ops and full reductions work on shards, which covers every shipped optimizer.

    Any other op gets its operands gathered.
    """

    def __init__(self, graph: Graph, source: Callable[[str], Tensor], layout: Layout, replicas: Replicas) -> None:
        super().__init__(graph, source)
        self._layout, self._replicas = layout, replicas
        self._shards = {
            index for name, index in graph.inputs.items() if self._is_sharded(index) and not name.startswith("hyper/")
        }
        self._readers: dict[int, list[int]] = {index: [] for index in graph.inputs.values()}
        for index, node in enumerate(graph.nodes):
            for each in self._readers.keys() & node.inputs:
                self._readers[each].append(index)
        self._passed_on = {index for _, index in graph.outputs} & self._readers.keys()

    def run(self, access: Access) -> dict[str, Tensor]:
        """Returns the reports, and overwrites each State entry as soon as nothing more needs its old value.

        It goes parameter by parameter, so that the chip holds the temporaries and remote slots of one at a time.
        """
        nodes, outputs = self.graph.nodes, dict(self.graph.outputs)
        reports = {name: self._result(index, False) for name, index in outputs.items() if not is_state(name)}
        self._forget_squares()
        entries = [name for name in outputs if is_state(name)]
        # Every entry is where(commit, new, old) by one flag. What follows from `new` is then kept only if it is.
        gated = len({nodes[outputs[name]].inputs[:1] for name in entries}) == 1
        gated = gated and all(nodes[outputs[name]].op == "where" for name in entries)
        places = {path: place for place, path in enumerate(dict.fromkeys(map(parameter_of, entries)))}
        entries.sort(key=lambda name: (places[parameter_of(name)], nodes[outputs[name]].inputs[1:2]))
        results: dict[str, Tensor] = {}
        for name in entries:
            results[name] = self._result(outputs[name], self._is_sharded(outputs[name]))
            for ready in [each for each in results if self._is_spent(each)]:
                written, index = access.write(ready, results.pop(ready)), outputs[ready]
                if gated and self._is_like(nodes[index].inputs[1], index):
                    self.values[nodes[index].inputs[1]] = written  # so that `new` need not stay beside it
        for name, t in results.items():
            access.write(name, t)
        return reports

    def _forget_squares(self) -> None:
        """The finite guard squares every gradient, and so does Adam. Squaring again is cheaper than keeping them."""
        for name, index in self.graph.inputs.items():
            for reader in self._readers[index]:
                if name.startswith("grad/") and self.graph.nodes[reader].inputs == (index, index):
                    self.values.pop(reader, None)

    def _is_sharded(self, index: int) -> bool:
        node = self.graph.nodes[index]
        return self._layout.shards(node.shape, node.dtype)

    def _is_like(self, new: int, result: int) -> bool:
        """Whether the stored result can stand in for the node from which it was selected."""
        node, other = self.graph.nodes[new], self.graph.nodes[result]
        alike = node.op != "input" and (node.shape, node.dtype) == (other.shape, "float32")
        return alike and (new in self._shards) == self._is_sharded(result)

    def _is_spent(self, name: str) -> bool:
        index = self.graph.inputs.get(name)
        if index is None:
            return True
        return index not in self._passed_on and all(reader in self.values for reader in self._readers[index])

    def _result(self, index: int, sharded: bool) -> Tensor:
        value = self.output(index)
        if self.graph.nodes[index].op == "input":
            value = ops.identity(value)
        if sharded == (index in self._shards):
            return value
        return self._replicas.own_shard(value) if sharded else self._gathered(index)

    def _emit(self, index: int, node: Node) -> Tensor:
        t = super()._emit(index, node) if self._shards.isdisjoint(node.inputs) else self._emit_on_shards(index, node)
        # A node that changes nothing must not be its operand's tensor, which may be a variable and be overwritten.
        return ops.identity(t) if any(t is self.values[each] for each in node.inputs) else t

    def _emit_on_shards(self, index: int, node: Node) -> Tensor:
        given = [(self.graph.nodes[each], self.values[each], each in self._shards) for each in node.inputs]
        aligned = all(each.shape == node.shape if shard else each.size == 1 for each, _, shard in given)
        if node.op in ELEMENTWISE and aligned:
            self._shards.add(index)
            return apply(node, [value if shard else reshape(value, ()) for _, value, shard in given])
        if node.op in ("sum", "max") and node.size == 1 and node.dtype == "float32":
            ((operand, value, _),) = given
            return reshape(self._replicas.reduce(node.op, value, operand.size), node.shape)
        operands = [self._gathered(each) if each in self._shards else self.values[each] for each in node.inputs]
        return reshape(apply(node, operands), node.shape)

    def _gathered(self, index: int) -> Tensor:
        node = self.graph.nodes[index]
        return self._replicas.gather(cast(self.values[index], stored_type(node.dtype)), node.shape)
