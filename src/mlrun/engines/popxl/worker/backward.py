"""A train Graph's forward and backward passes.

The gradient's path is cut at each selection, whose gradient popxl gets wrong (see selections.py). Every stretch between
cuts is a subgraph that popxl differentiates, and the calls are chained by hand. Whatever lies off the path, such as a
comparison, stays in the calling graph, where autodiff never meets it.
"""

from __future__ import annotations

from typing import AbstractSet, Any, Callable, Iterator, Sequence

import popxl
import popxl.ops as ops

from mlrun.engines.popxl.worker.lowering import Lowering
from mlrun.engines.popxl.worker.selections import GRADIENTS
from mlrun.engines.popxl.worker.tensors import Tensor, computed_type, reshape, sum_to
from mlrun.graph import Graph


class Stretch:
    """Nodes of the gradient's path as a subgraph, with its gradient graph. Tensors are known by their nodes."""

    def __init__(self, ir: popxl.Ir, graph: Graph, members: Sequence[int], path: AbstractSet[int], name: str) -> None:
        nodes, inside = graph.nodes, set(members)
        self._inputs = sorted({each for index in members for each in nodes[index].inputs} - inside)
        read = {each for index, node in enumerate(nodes) if index not in inside for each in node.inputs}
        self._outputs = sorted(inside & {*read, *dict(graph.outputs).values()})
        leading_on = {each for index in path - inside for each in nodes[index].inputs}
        self._provided = sorted(inside & {*leading_on, dict(graph.outputs)["objective"]})
        self._required = [each for each in self._inputs if each in path]

        self._forward = ir.create_empty_graph(name)
        with self._forward:
            lowering = Lowering(graph, _no_input)
            for each in self._inputs:
                node = nodes[each]
                lowering.values[each] = popxl.graph_input(node.shape, computed_type(node.dtype), f"node_{each}")
            # Copies, since one tensor may be two outputs, or an input, or be used further inside.
            results = {each: ops.identity(lowering.value(each)) for each in self._outputs}
            for t in results.values():
                popxl.graph_output(t)
        self._backward = popxl.transforms.autodiff(
            self._forward,
            grads_provided=[results[each] for each in self._provided],
            grads_required=[lowering.values[each] for each in self._required],
        )
        self._site: Any = None

    def forward(self, lowering: Lowering) -> None:
        self._site = ops.call_with_info(self._forward, *map(lowering.value, self._inputs))
        # autodiff has appended activations to the outputs.
        lowering.values.update(zip(self._outputs, self._site.outputs))

    def backward(self, lowering: Lowering, gradients: dict[int, Tensor]) -> Iterator[tuple[int, Tensor]]:
        arriving = [gradients.pop(each) for each in self._provided]
        activations = self._backward.inputs_dict(self._site)
        return zip(self._required, ops.call(self._backward.graph, *arriving, inputs_dict=activations))


class Selection:
    def __init__(self, graph: Graph, index: int, path: AbstractSet[int]) -> None:
        self._index, self._node, self._path = index, graph.nodes[index], path

    def forward(self, lowering: Lowering) -> None:
        lowering.value(self._index)

    def backward(self, lowering: Lowering, gradients: dict[int, Tensor]) -> Iterator[tuple[int, Tensor]]:
        node, arriving = self._node, gradients.pop(self._index)
        values = [lowering.values[each] for each in (self._index, *node.inputs)]
        for each, rule in zip(node.inputs, GRADIENTS[node.op]):
            if rule and each in self._path:
                yield each, sum_to(rule(arriving, *values, **node.options), lowering.values[each].shape)


class Differentiated:
    """Built outside any `in_sequence`, so that its subgraphs are ordered by their data alone."""

    def __init__(self, ir: popxl.Ir, graph: Graph, trainable: Sequence[str], name: str) -> None:
        self._graph, path = graph, graph.gradient_path("objective", trainable)
        self._reached = [each for each in trainable if graph.inputs.get(each) in path]
        self._stages = [
            Selection(graph, members[0], path)
            if graph.nodes[members[0]].op in GRADIENTS
            else Stretch(ir, graph, members, path, f"{name}_{members[0]}")
            for members in _cut(graph, path)
        ]

    def call(self, source: Callable[[str], Tensor], scale: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The Graph's outputs, and by State name the gradients of its objective times `scale`."""
        lowering = Lowering(self._graph, source)
        for stage in self._stages:
            stage.forward(lowering)
        outputs = lowering.outputs()
        gradients = {dict(self._graph.outputs)["objective"]: reshape(scale, outputs["objective"].shape)}
        for stage in reversed(self._stages):
            for index, gradient in stage.backward(lowering, gradients):
                gradients[index] = gradients[index] + gradient if index in gradients else gradient
        return outputs, {name: gradients[self._graph.inputs[name]] for name in self._reached}


def _cut(graph: Graph, path: AbstractSet[int]) -> list[list[int]]:
    """The path's nodes in order, with each selection on its own.

    A stretch also ends before a node that needs one of its results by a detour off the path, such as a detach.
    """
    parts: list[list[int]] = [[]]
    detours: set[int] = set()
    for index, node in enumerate(graph.nodes):
        if index not in path:
            if any(each in detours or each in parts[-1] for each in node.inputs):
                detours.add(index)
        elif node.op in GRADIENTS:
            parts += [[index], []]
            detours.clear()
        elif not detours.isdisjoint(node.inputs):
            parts.append([index])
            detours.clear()
        elif node.op != "input":
            parts[-1].append(index)
    return [part for part in parts if part]


def _no_input(name: str) -> Tensor:
    raise AssertionError(f"{name} reaches a stretch only through its graph inputs")
