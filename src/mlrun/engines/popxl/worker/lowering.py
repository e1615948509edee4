"""Turns a Graph into ops of the current popxl graph."""

from __future__ import annotations

from typing import AbstractSet, Callable, Sequence

import popxl
import popxl.ops as ops

from mlrun.engines.popxl.worker.primitives import RULES, TIE_RULES
from mlrun.engines.popxl.worker.tensors import Tensor, cast, computed_type, reshape, stored_type
from mlrun.graph import Graph, Node

_TAKES_BOOLEANS = ("not", "and", "or", "cast")


class LoweringError(Exception):
    """popxl refused a node."""


class Lowering:
    """Emits each node once, when it is first needed. `differentiated` holds the nodes that a gradient will pass."""

    def __init__(
        self, graph: Graph, source: Callable[[str], Tensor], differentiated: AbstractSet[int] = frozenset()
    ) -> None:
        self.graph, self._source, self._differentiated = graph, source, differentiated
        self._values: dict[int, Tensor] = {}

    def output(self, index: int) -> Tensor:
        """A node's value, in the type that is streamed and stored."""
        missing, waiting = set(), [index]
        while waiting:
            each = waiting.pop()
            if each not in missing and each not in self._values:
                missing.add(each)
                waiting.extend(self.graph.nodes[each].inputs)
        for each in sorted(missing):
            node = self.graph.nodes[each]
            try:
                self._values[each] = cast(self._emit(each, node), computed_type(node.dtype))
            except Exception as error:
                raise LoweringError(f"{node.op}{node.line and ' at '}{node.line}: {error}") from error
        return cast(self._values[index], stored_type(self.graph.nodes[index].dtype))

    def _emit(self, index: int, node: Node) -> Tensor:
        if node.op == "input":
            return self._source(node.options["name"])
        if node.op == "constant":
            dtype = computed_type(node.dtype)
            return popxl.constant(node.options["value"].array.astype(dtype.as_numpy()), dtype)
        differentiated = index in self._differentiated
        operands = [self._operand(each, differentiated) for each in node.inputs]
        return reshape(apply(node, operands, differentiated), node.shape)

    def _operand(self, index: int, of_differentiated: bool) -> Tensor:
        node, value = self.graph.nodes[index], self._values[index]
        # popxl grows gradients towards every input before it prunes, and fails where one reaches a comparison.
        if of_differentiated and index not in self._differentiated and node.passes_gradient and node.inputs:
            return ops.detach(value)
        return value


def apply(node: Node, operands: Sequence[Tensor], differentiated: bool = False) -> Tensor:
    kept = len(operands) if node.op in _TAKES_BOOLEANS else int(node.op == "where")
    numbers = [ops.cast(t, popxl.int32) if t.dtype == popxl.bool else t for t in operands[kept:]]
    rules = TIE_RULES if differentiated and node.op in TIE_RULES else RULES
    return rules[node.op](*operands[:kept], *numbers, **node.options)
