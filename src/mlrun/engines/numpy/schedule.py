"""What is decided about a Graph before it runs: which calls to make, and which memory to reuse or let go."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlrun.autograd.primitives import PRIMITIVES, Primitive
from mlrun.graph import ELEMENTWISE, Graph, Node

# Ops whose result may be a view of an operand.
_VIEWS = ("reshape", "transpose", "broadcast", "slice", "detach", "where", "custom")


class Call(NamedTuple):
    position: int
    node: Node
    primitive: Primitive
    overwrites: int | None  # an input whose memory can take the result
    frees: set[int]  # values that nothing later reads


def schedule(graph: Graph, path: set[int]) -> list[Call]:
    """`path` holds the nodes that will be differentiated, whose values and operands are kept."""
    nodes = [node if index in path else _as_dot(node, graph.nodes) for index, node in enumerate(graph.nodes)]
    outputs = {index for _, index in graph.outputs}
    needed = set(outputs)
    for index in reversed(range(len(nodes))):
        needed.update(nodes[index].inputs if index in needed else ())
    primitives = {
        index: nodes[index].custom or PRIMITIVES[nodes[index].op]
        for index in sorted(needed)
        if nodes[index].op not in ("input", "constant")
    }
    kept = outputs | path | {source for index in path for source in nodes[index].inputs}
    last_reader = {source: index for index in primitives for source in nodes[index].inputs}
    # A ufunc's result is memory of our own, unless another op may have handed on a view of it.
    fresh = {index for index, primitive in primitives.items() if isinstance(primitive.forward, np.ufunc)}
    own = fresh - {source for index in primitives if nodes[index].op in _VIEWS for source in nodes[index].inputs}
    calls = []
    for index, primitive in primitives.items():
        node = nodes[index]
        frees = {each for each in node.inputs if last_reader[each] == index and each in primitives} - kept
        alike = [
            each for each in sorted(frees & own) if (nodes[each].shape, nodes[each].dtype) == (node.shape, node.dtype)
        ]
        in_place = alike and index in fresh and node.op in ELEMENTWISE and node.shape != ()
        calls.append(Call(index, node, primitive, alike[0] if in_place else None, frees))
    return calls


def views_of_weights(graph: Graph) -> set[int]:
    views = {index for name, index in graph.inputs.items() if name.startswith("model/")}
    for index, node in enumerate(graph.nodes):
        if node.op in _VIEWS and not views.isdisjoint(node.inputs):
            views.add(index)
    return views


def _as_dot(node: Node, nodes: Sequence[Node]) -> Node:
    """A squared norm, `(x * x).sum()` over the last axes, as a dot product: one pass, and no array."""
    if node.op != "reshape" or (total := nodes[node.inputs[0]]).op != "sum":
        return node
    square, lead = nodes[total.inputs[0]], len(node.shape)
    if square.op != "mul" or len(set(square.inputs)) > 1 or not square.size or square.shape[:lead] != node.shape:
        return node
    if total.options["axes"] != tuple(range(lead, len(square.shape))):
        return node
    return replace(node, op="dot", inputs=square.inputs[:1], custom=_DOT)


def _dot(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    rows = x.reshape(*shape, -1)
    return np.vecdot(rows, rows) if shape else rows.dot(rows)


_DOT = Primitive("dot", _dot)
