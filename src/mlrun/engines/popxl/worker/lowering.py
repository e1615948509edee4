"""Turns a Graph into ops of the current popxl graph."""

from __future__ import annotations

from typing import Callable, Sequence

import popxl
import popxl.ops as ops

from mlrun.engines.popxl.worker.primitives import RULES
from mlrun.engines.popxl.worker.tensors import Tensor, cast, computed_type, reshape, stored_type
from mlrun.graph import Graph, Node

_TAKES_BOOLEANS = ("not", "and", "or", "cast")


class LoweringError(Exception):
    """popxl refused a node."""


class Lowering:
    """Emits each node once, when it is first needed, unless `values` has been given its tensor."""

    def __init__(self, graph: Graph, source: Callable[[str], Tensor]) -> None:
        self.graph, self._source = graph, source
        self.values: dict[int, Tensor] = {}

    def value(self, index: int) -> Tensor:
        missing, waiting = set(), [index]
        while waiting:
            each = waiting.pop()
            if each not in missing and each not in self.values:
                missing.add(each)
                waiting.extend(self.graph.nodes[each].inputs)
        for each in sorted(missing):
            node = self.graph.nodes[each]
            try:
                self.values[each] = cast(self._emit(each, node), computed_type(node.dtype))
            except Exception as error:
                raise LoweringError(f"{node.op}{node.line and ' at '}{node.line}: {error}") from error
        return self.values[index]

    def output(self, index: int) -> Tensor:
        """A node's value, in the type that is streamed and stored."""
        return cast(self.value(index), stored_type(self.graph.nodes[index].dtype))

    def outputs(self) -> dict[str, Tensor]:
        return {name: self.output(index) for name, index in self.graph.outputs}

    def _emit(self, index: int, node: Node) -> Tensor:
        if node.op == "input":
            return self._source(node.options["name"])
        if node.op == "constant":
            dtype = computed_type(node.dtype)
            return popxl.constant(node.options["value"].array.astype(dtype.as_numpy()), dtype)
        return reshape(apply(node, [self.values[each] for each in node.inputs]), node.shape)


def apply(node: Node, operands: Sequence[Tensor]) -> Tensor:
    kept = len(operands) if node.op in _TAKES_BOOLEANS else int(node.op == "where")
    numbers = [ops.cast(t, popxl.int32) if t.dtype == popxl.bool else t for t in operands[kept:]]
    return RULES[node.op](*operands[:kept], *numbers, **node.options)
