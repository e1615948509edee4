"""Several trials' Graphs as one, whose inputs and outputs have a leading trial axis. It uses only existing primitives.

No rule lets one trial's values reach another's, not even through a product with zero, so a NaN stays where it is.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlrun.graph import ELEMENTWISE, Constant, Graph, Node

Shape = tuple[int, ...]


def outline(graph: Graph) -> Hashable:
    """Equal for Graphs that differ only in the values of constants, such as a dropout rate. Those can be stacked."""
    calls = [index for index, node in enumerate(graph.nodes) if node.op != "constant"]
    places: dict[int, Hashable] = {index: (node.shape, node.dtype) for index, node in enumerate(graph.nodes)}
    places |= {index: place for place, index in enumerate(calls)}
    nodes = (graph.nodes[index] for index in calls)
    shapes = tuple((node.op, node.attrs, node.shape, node.dtype, *map(places.get, node.inputs)) for node in nodes)
    return shapes, tuple((name, places[index]) for name, index in graph.outputs)


def can_stack(graph: Graph) -> bool:
    return all(node.op in RULES or node.op in ("input", "constant") for node in graph.nodes)


def stack_graphs(graphs: Sequence[Graph]) -> Graph:
    """The Graphs must have one outline."""
    build, first, moved = _Builder(len(graphs)), graphs[0], dict[int, int]()

    # Constants are matched where they are used, since the tracer merges those that happen to be equal.
    def stacked(indices: Sequence[int]) -> int:
        if indices[0] in moved:
            return moved[indices[0]]
        values = (graph.nodes[index].options["value"].array for graph, index in zip(graphs, indices, strict=True))
        return build.constant(np.stack(list(values)))

    calls = ([(index, node) for index, node in enumerate(graph.nodes) if node.op != "constant"] for graph in graphs)
    for alike in zip(*calls, strict=True):
        index, build.source = alike[0]
        operands = map(stacked, zip(*(node.inputs for _, node in alike), strict=True))
        op = build.source.op
        moved[index] = build.result(op) if op == "input" else RULES[op](build, build.source, *operands)
    outputs = zip(*([index for _, index in graph.outputs] for graph in graphs), strict=True)
    return Graph.of(build.nodes, {name: stacked(each) for (name, _), each in zip(first.outputs, outputs, strict=True)})


class _Builder:
    """Appends nodes, and names them by position. Each stands in for `source`, whose dtype and line it takes."""

    source: Node

    def __init__(self, trials: int) -> None:
        self.trials, self.nodes = trials, list[Node]()

    def shape(self, x: int) -> Shape:
        """Without the trial axis."""
        return self.nodes[x].shape[1:]

    def add(self, op: str, shape: Shape, /, *inputs: int, dtype: str | None = None, **attrs: Any) -> int:
        options = tuple(sorted(attrs.items()))
        self.nodes.append(
            Node(op, inputs, options, shape, dtype or self.source.dtype, self.source.module, self.source.line)
        )
        return len(self.nodes) - 1

    def result(self, op: str, *inputs: int, **changed: Any) -> int:
        """The source node over stacked operands, with some of its attributes changed."""
        attrs = tuple(sorted((self.source.options | changed).items()))
        shape = (self.trials, *self.source.shape)
        self.nodes.append(replace(self.source, op=op, inputs=inputs, attrs=attrs, shape=shape))
        return len(self.nodes) - 1

    def constant(self, array: np.ndarray) -> int:
        return self.add("constant", array.shape, dtype=array.dtype.name, value=Constant.of(array))

    def move(self, op: str, x: int, new: Shape, /, **attrs: Any) -> int:
        self.nodes.append(replace(self.nodes[x], op=op, inputs=(x,), attrs=tuple(attrs.items()), shape=new))
        return len(self.nodes) - 1

    def reshape(self, x: int, *shape: int) -> int:
        node = self.nodes[x]
        if node.shape == shape:
            return x
        return (
            self.reshape(node.inputs[0], *shape)
            if node.op == "reshape"
            else self.move("reshape", x, shape, shape=shape)
        )

    def swap(self, x: int, first: int, second: int) -> int:
        shape = self.nodes[x].shape
        axes = list(range(len(shape)))
        axes[first], axes[second] = second, first
        return self.move("transpose", x, tuple(shape[axis] for axis in axes), axes=tuple(axes))

    def aligned(self, x: int) -> int:
        """With as many axes as the result, since broadcasting would put new ones before the trial axis."""
        return self.reshape(x, self.trials, *(1,) * (len(self.source.shape) - len(self.shape(x))), *self.shape(x))

    def operand(self, x: int) -> int:
        """For elementwise ops, which are faster with a number that all trials share than with a column of it."""
        node = self.nodes[x]
        if node.op == "constant" and node.size == self.trials:
            values = node.options["value"].array.ravel()
            if values.tobytes() == values[:1].tobytes() * self.trials:
                return self.constant(values[:1].reshape(()))
        return self.aligned(x)

    def into_channels(self, x: int) -> int:
        """(trials, N, C, ...) as (N, trials * C, ...)."""
        rows, channels, *rest = self.shape(x)
        return self.reshape(self.swap(x, 0, 1), rows, self.trials * channels, *rest)

    def into_rows(self, x: int) -> int:
        """(trials, C, ...) as (trials * C, ...)."""
        first, *rest = self.shape(x)
        return self.reshape(x, self.trials * first, *rest)


def _elementwise(build: _Builder, node: Node, *operands: int) -> int:
    stacked = [build.operand(x) for x in operands]
    if not any(build.nodes[x].shape for x in stacked):  # something must bring the trial axis
        stacked = [build.aligned(x) for x in operands]
    return build.result(node.op, *stacked)


def _along_axis(build: _Builder, node: Node, *operands: int) -> int:
    return build.result(node.op, *operands, axis=node.options["axis"] + 1)


def _over_axes(build: _Builder, node: Node, x: int) -> int:
    return build.result(node.op, x, axes=tuple(axis + 1 for axis in node.options["axes"]))


def _linear(build: _Builder, node: Node, x: int, weight: int, bias: int | None = None) -> int:
    """As weight @ x.T, whose gradient comes out in the weight's own memory order."""
    trials, (outputs, inputs), rows = build.trials, build.shape(weight), math.prod(node.shape[:-1])
    columns = build.swap(build.reshape(x, trials, rows, inputs), 1, 2)
    out = build.add("matmul", (trials, outputs, rows), weight, columns)
    if bias is not None:
        out = build.add("add", (trials, outputs, rows), out, build.reshape(bias, trials, outputs, 1))
    return build.reshape(build.swap(out, 1, 2), trials, *node.shape)


def _by_channel(build: _Builder, node: Node, x: int, *parameters: int) -> int:
    """Channels never mix in these ops, or only within a group, so the trials become more channels."""
    (rows, channels, *rest), attrs = node.shape, node.options
    if "groups" in attrs:
        attrs["groups"] *= build.trials
    operands = (build.into_channels(x), *map(build.into_rows, parameters))
    out = build.add(node.op, (rows, build.trials * channels, *rest), *operands, **attrs)
    return build.swap(build.reshape(out, rows, build.trials, channels, *rest), 0, 1)


def _layer_norm(build: _Builder, node: Node, x: int, weight: int, bias: int) -> int:
    plain = (build.constant(np.full(node.shape[-1], value, node.dtype)) for value in (1, 0))
    shape = (build.trials, *node.shape)
    scaled = build.add("mul", shape, build.result(node.op, x, *plain), build.aligned(weight))
    return build.add("add", shape, scaled, build.aligned(bias))


def _take(build: _Builder, node: Node, x: int, index: int) -> int:
    """As a gather. Offsets into one long table would let an index that is too large read the next trial's rows."""
    axis, shape, picks = node.options["axis"], build.shape(x), math.prod(build.shape(index))
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    picked = (build.trials, before, picks, after)
    spread = build.move("broadcast", build.reshape(index, build.trials, 1, picks, 1), picked, shape=picked)
    out = build.add("gather", picked, build.reshape(x, build.trials, before, shape[axis], after), spread, axis=2)
    return build.reshape(out, build.trials, *node.shape)


RULES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("argmax", "log_softmax", "concat", "gather"), _along_axis),
    **dict.fromkeys(("sum", "max", "variance"), _over_axes),
    **dict.fromkeys(("conv2d", "max_pool2d", "avg_pool2d", "batch_norm", "channel_moments"), _by_channel),
    "reshape": lambda build, node, x: build.reshape(x, build.trials, *node.shape),
    "transpose": lambda build, node, x: build.result(node.op, x, axes=(0, *(a + 1 for a in node.options["axes"]))),
    "broadcast": lambda build, node, x: build.result(node.op, build.aligned(x), shape=(build.trials, *node.shape)),
    "slice": lambda build, node, x: build.result(node.op, x, bounds=((0, build.trials, 1), *node.options["bounds"])),
    "matmul": lambda build, node, a, b: build.result(node.op, build.aligned(a), build.aligned(b)),
    "linear": _linear,
    "layer_norm": _layer_norm,
    "take": _take,
}
