"""The autograd tape, kept: an immutable list of primitive calls with named inputs and outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

# The ops that act on each element, with NumPy's broadcasting.
ELEMENTWISE = (
    *("neg", "exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid", "softplus", "abs", "relu", "gelu", "pow", "cast"),
    *("detach", "add", "sub", "mul", "div", "maximum", "where"),
    *("equal", "less", "less_equal", "isfinite", "not", "and", "or"),
)


@dataclass(frozen=True)
class Constant:
    """An array that can be hashed and compared."""

    dtype: str
    shape: tuple[int, ...]
    raw: bytes = field(repr=False)

    @classmethod
    def of(cls, array: np.ndarray) -> Constant:
        # A dtype's name does not hold its byte order.
        return cls(array.dtype.name, array.shape, array.astype(array.dtype.name, copy=False).tobytes())

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.raw, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Node:
    """One call. `op` names a primitive, or is "input" (attr `name`), "constant" (attr `value`) or "custom"."""

    op: str
    inputs: tuple[int, ...]  # positions of earlier nodes
    attrs: tuple[tuple[str, Any], ...]
    shape: tuple[int, ...]
    dtype: str
    module: str = field(default="", compare=False)
    line: str = field(default="", compare=False)
    # The code of a user's Function, which only the NumPy engine can run.
    custom: Any = field(default=None, compare=False, repr=False)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.attrs)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def passes_gradient(self) -> bool:
        return self.dtype.startswith("float") and self.op not in ("detach", "channel_moments")


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    outputs: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, nodes: Sequence[Node], outputs: Mapping[str, int]) -> Graph:
        """The graph that computes `outputs`, without the nodes that none of them needs."""
        needed = set(outputs.values())
        for index in reversed(range(len(nodes))):
            if index in needed:
                needed.update(nodes[index].inputs)
        moved = {old: new for new, old in enumerate(sorted(needed))}
        kept = tuple(replace(nodes[old], inputs=tuple(moved[i] for i in nodes[old].inputs)) for old in moved)
        return cls(kept, tuple((name, moved[index]) for name, index in outputs.items()))

    @cached_property
    def inputs(self) -> dict[str, int]:
        return {node.options["name"]: index for index, node in enumerate(self.nodes) if node.op == "input"}

    @cached_property
    def noise(self) -> dict[str, Node]:
        return {name: self.nodes[index] for name, index in self.inputs.items() if name.startswith("noise/")}

    def products(self) -> Iterator[tuple[Node, int]]:
        """Each convolution and matrix product, with the multiplications behind one element of its result."""
        for node in self.nodes:
            if node.op == "conv2d":
                yield node, math.prod(self.nodes[node.inputs[1]].shape[1:])
            elif node.op in ("linear", "matmul"):
                yield node, self.nodes[node.inputs[0]].shape[-1]

    def gradient_path(self, output: str, inputs: Iterable[str]) -> set[int]:
        """The nodes through which the gradient of `output` flows to any of the named inputs."""
        varying = {self.inputs[name] for name in inputs if name in self.inputs}
        for index, node in enumerate(self.nodes):
            if node.passes_gradient and not varying.isdisjoint(node.inputs):
                varying.add(index)
        path = {dict(self.outputs)[output]} & varying
        for index in reversed(range(len(self.nodes))):
            if index in path:
                path.update(varying.intersection(self.nodes[index].inputs))
        return path
