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


class Ramp(NamedTuple):
    """A constant whose rows are `first + n * step`, such as ones or row numbers."""

    first: np.ndarray
    step: np.ndarray | None = None


def generalise(graphs: Sequence[Graph]) -> list[Node]:
    """The nodes of Graphs traced at SIZES, with a Size for each number that follows the batch.

    A constant that follows it has a Ramp as its value.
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
        return dataclasses.replace(first, shape=shape, attrs=(("value", Ramp(row)),))
    axes = [axis for axis, size in enumerate(shape) if isinstance(size, Size)]
    if len(axes) == 1 and first.dtype != "bool":
        step = arrays[0].take([1], axes[0]) - row
        if all(
            (np.diff(array, axis=axes[0]) == step).all() and (array.take([0], axes[0]) == row).all() for array in arrays
        ):
            return dataclasses.replace(first, shape=shape, attrs=(("value", Ramp(row, step)),))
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
