"""Frees a Graph's batch size. Graphs have concrete shapes, so this compares traces at several sizes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrun.errors import InputError
from mlrun.graph import Graph, Node

# Two fix each line and the third tests it. Odd primes, which few layers have as a width.
SIZES = (7, 11, 17)


@dataclasses.dataclass(frozen=True)
class Size:
    """`slope * rows + offset`."""

    slope: int
    offset: int


class Repeat(NamedTuple):
    """A constant whose rows are all alike."""

    row: np.ndarray


def generalise(graphs: Sequence[Graph]) -> list[Node]:
    """The nodes of Graphs traced at SIZES, with a Size for each number that follows the batch.

    A constant that follows it has a Repeat as its value, or becomes the op `arange`.
    """
    for nodes in zip(*(graph.nodes for graph in graphs), strict=False):
        if len({(node.op, node.inputs, node.dtype, len(node.shape)) for node in nodes}) > 1:
            raise _refusal(nodes[0])
    if len({(len(graph.nodes), graph.outputs) for graph in graphs}) > 1:
        raise _refusal(graphs[0].nodes[-1])
    return [_node(nodes) for nodes in zip(*(graph.nodes for graph in graphs), strict=True)]


def _node(nodes: Sequence[Node]) -> Node:
    first = nodes[0]
    if all(node == first for node in nodes):
        return first
    shape = _merge([node.shape for node in nodes], first)
    if first.op != "constant":
        return dataclasses.replace(first, shape=shape, attrs=_merge([node.attrs for node in nodes], first))
    arrays = [node.options["value"].array for node in nodes]
    row = arrays[0][(*(slice(1) if isinstance(size, Size) else slice(None) for size in shape), ...)]
    if all((array == row).all() for array in arrays):
        return dataclasses.replace(first, shape=shape, attrs=(("value", Repeat(row)),))
    counts = all(np.array_equal(array.ravel(), np.arange(array.size)) for array in arrays)
    if counts and sum(size != 1 for size in shape) == 1:
        return dataclasses.replace(first, op="arange", shape=shape, attrs=())
    raise _refusal(first)


def _merge(values: Sequence[Any], node: Node) -> Any:
    first = values[0]
    if all(value == first for value in values):
        return first
    if all(isinstance(value, tuple) and len(value) == len(first) for value in values):
        return tuple(_merge(items, node) for items in zip(*values, strict=True))
    if all(isinstance(value, int) for value in values):
        slope = (values[1] - first) // (SIZES[1] - SIZES[0])
        offset = first - slope * SIZES[0]
        if all(value == slope * rows + offset for value, rows in zip(values, SIZES, strict=True)):
            return Size(slope, offset)
    raise _refusal(node)


def _refusal(node: Node) -> InputError:
    return InputError(
        f"ONNX needs a free batch size, but the model computes something else for each size, at {node.line}. "
        "Treat each row alike there, or export the weights as .safetensors."
    )
