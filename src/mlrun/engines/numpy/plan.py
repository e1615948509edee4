"""A Graph made ready to run many times: its calls looked up, and its backward pass and memory reuse decided once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mlrun.autograd.primitives import PRIMITIVES, Primitive
from mlrun.graph import Arrays, Graph, Node

# Ops whose result may be a view of an operand.
_VIEWS = ("reshape", "transpose", "broadcast", "slice", "detach", "where", "custom")


class _Call(NamedTuple):
    index: int  # type: ignore[assignment]
    primitive: Primitive
    inputs: tuple[int, ...]
    attrs: dict[str, Any]
    overwrites: int | None  # an input whose memory can take the result
    frees: tuple[int, ...]  # values that nothing later reads


class Plan:
    """With `wanted` inputs, `run` also gives the gradient of the output `objective` with respect to each.

    No output shares memory with a `model/` input, which the update overwrites.
    """

    def __init__(self, graph: Graph, wanted: Sequence[str] = ()) -> None:
        self._graph, self._wanted = graph, wanted
        self._start = [node.options["value"].array if node.op == "constant" else None for node in graph.nodes]
        path = graph.gradient_path("objective", wanted) if wanted else set()
        self._calls, self._aliases = _schedule(graph, path), _aliases(graph)
        self._inputs, self._root = list(graph.inputs.items()), dict(graph.outputs).get("objective", -1)
        self._reverse = [
            (call, [index in path for index in call.inputs]) for call in reversed(self._calls) if call.index in path
        ]

    def run(self, inputs: Mapping[str, Any]) -> tuple[Arrays, Arrays]:
        values: list[Any] = self._start.copy()
        for name, index in self._inputs:
            values[index] = inputs[name]
        saved, value = {}, values.__getitem__
        for index, primitive, sources, attrs, overwrites, frees in self._calls:
            if overwrites is not None:
                values[index] = primitive.forward(*map(value, sources), out=values[overwrites])
            elif primitive.saves:
                values[index], kept = primitive.forward(*map(value, sources), **attrs)
                if self._reverse:
                    saved[index] = kept
            elif attrs:
                values[index] = primitive.forward(*map(value, sources), **attrs)
            else:
                values[index] = primitive.forward(*map(value, sources))
            for source in frees:
                values[source] = None
        outputs = {name: values[index] for name, index in self._graph.outputs}
        for name in self._aliases:
            outputs[name] = np.array(outputs[name])
        return outputs, self._backward(values, saved) if self._wanted else {}

    def _backward(self, values: list[Any], saved: dict[int, Any]) -> Arrays:
        grads = {self._root: np.ones_like(values[self._root])}
        for (index, primitive, sources, attrs, _, _), needs in self._reverse:
            if index not in grads:  # a custom op gave None
                continue
            kept = saved.pop(index) if primitive.saves else values[index]
            pulled = primitive.pull(grads.pop(index), needs, kept, [values[source] for source in sources], attrs)
            values[index] = None
            for source, grad in zip(sources, pulled, strict=True):
                if grad is not None:
                    grads[source] = grads[source] + grad if source in grads else grad
        nodes, places = self._graph.nodes, {name: self._graph.inputs[name] for name in self._wanted}
        return {
            name: grads[index] if index in grads else np.zeros(nodes[index].shape, nodes[index].dtype)
            for name, index in places.items()
        }


def _aliases(graph: Graph) -> list[str]:
    views = {index for name, index in graph.inputs.items() if name.startswith("model/")}
    for index, node in enumerate(graph.nodes):
        if node.op in _VIEWS and not views.isdisjoint(node.inputs):
            views.add(index)
    return [name for name, index in graph.outputs if index in views]


def _sum_of_squares(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    lead = x.shape[: axes[0]]
    rows = x.reshape(*lead, -1)
    return np.vecdot(rows, rows).reshape(lead + (1,) * len(axes))


def _fused(graph: Graph, path: set[int]) -> list[Node]:
    """A gradient's squared norm as a dot product, which makes one pass and no array. Positions stay as they are."""
    nodes = list(graph.nodes)
    for index, node in enumerate(graph.nodes):
        if node.op == "sum" and index not in path and (square := nodes[node.inputs[0]]).op == "mul" and square.size:
            axes = node.options["axes"]
            if square.inputs[0] == square.inputs[1] and axes == tuple(range(axes[0], len(node.shape))):
                nodes[index] = replace(node, inputs=square.inputs[:1], custom=Primitive("dot", _sum_of_squares))
    return nodes


def _schedule(graph: Graph, path: set[int]) -> list[_Call]:
    nodes = _fused(graph, path)
    needed = {index for _, index in graph.outputs}
    for index in reversed(range(len(nodes))):
        needed.update(nodes[index].inputs if index in needed else ())
    primitives = {
        index: node.custom or PRIMITIVES[node.op]
        for index, node in enumerate(nodes)
        if index in needed and node.op not in ("input", "constant")
    }
    kept = {index for _, index in graph.outputs} | path | {source for index in path for source in nodes[index].inputs}
    last_reader = {source: index for index in primitives for source in nodes[index].inputs}
    # A ufunc's result is memory of our own, unless another op may have handed on a view of it.
    fresh = {index for index, primitive in primitives.items() if isinstance(primitive.forward, np.ufunc)}
    viewed = {
        source for index in primitives.keys() - fresh if nodes[index].op != "sum" for source in nodes[index].inputs
    }
    calls = []
    for index, primitive in primitives.items():
        node = nodes[index]
        frees = tuple(source for source in node.inputs if last_reader[source] == index and source not in kept)
        reusable = [
            source
            for source in frees
            if source in fresh
            and source not in viewed
            and (nodes[source].shape, nodes[source].dtype) == (node.shape, node.dtype)
        ]
        elementwise = index in fresh and node.op != "matmul" and node.shape != ()
        calls.append(
            _Call(index, primitive, node.inputs, node.options, reusable[0] if elementwise and reusable else None, frees)
        )
    return calls
