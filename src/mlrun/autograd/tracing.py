"""Turns one run of a function over Tensors into a Graph. The tracer knows no calculus."""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from mlrun.autograd.context import GRAD_ENABLED, MODULE_PATH, TRACER, setting
from mlrun.autograd.primitives import Primitive
from mlrun.autograd.tensor import Tensor
from mlrun.graph import Constant, Graph, Node

_LIBRARY = tuple(str(Path(__file__).parents[1] / package) for package in ("autograd", "nn"))
UNTRACED = "or set engine.trace=false to run the model as plain Python on the NumPy engine"


class TraceError(RuntimeError):
    """The function does something that a Graph cannot repeat."""


class UnrepeatableError(TraceError):
    """The function computes something else each time."""


class Tracer:
    def __init__(self) -> None:
        self._nodes: dict[Node, int] = {}  # equal calls are recorded once
        # Holding each Tensor keeps its id from being reused.
        self._traced: dict[int, tuple[int, Tensor]] = {}

    def declare(self, name: str, tensor: Tensor) -> Tensor:
        self._traced[id(tensor)] = self._add("input", (), {"name": name}, tensor), tensor
        return tensor

    def run(self, primitive: Primitive, inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> tuple[np.ndarray, Any]:
        return primitive.run([each._data for each in inputs], attrs)

    def record(
        self, primitive: Primitive, inputs: Sequence[Tensor], attrs: Mapping[str, Any], out: Tensor, detached: bool
    ) -> None:
        if not any(id(each) in self._traced for each in inputs):
            return  # computed from constants, so a constant itself
        custom = primitive if primitive.name == "custom" else None
        if custom:  # two Functions of one name are not one op
            attrs = {**attrs, "call": len(self._nodes)}
        index = self._add(primitive.name, tuple(map(self._index, inputs)), attrs, out, custom)
        self._traced[id(out)] = self._add("detach", (index,), {}, out) if detached else index, out

    def refuse_read(self, tensor: Tensor) -> None:
        if id(tensor) in self._traced:
            raise TraceError(
                "a Tensor's value is used (by `if`, a mask, .item() or .data), which a traced model cannot repeat "
                f"on other batches. Use mlrun.autograd.where, {UNTRACED}."
            )

    def finish(self, outputs: Mapping[str, Tensor]) -> Graph:
        positions = {name: self._index(tensor) for name, tensor in outputs.items()}
        return Graph.of(list(self._nodes), positions)

    def _index(self, tensor: Tensor) -> int:
        if id(tensor) in self._traced:
            return self._traced[id(tensor)][0]
        if tensor.requires_grad:
            raise TraceError(
                f"a Tensor of shape {tensor.shape} requires a gradient but is no parameter of the model, so it "
                "would never be trained. Create it, or its layer, in __init__ and keep it as an attribute."
            )
        return self._add("constant", (), {"value": Constant.of(tensor._data)}, tensor)

    def _add(self, op: str, inputs: tuple[int, ...], attrs: Mapping[str, Any], out: Tensor, custom: Any = None) -> int:
        options = tuple(sorted(attrs.items()))
        node = Node(op, inputs, options, out.shape, out.dtype.name, MODULE_PATH.get(), _calling_line(), custom)
        return self._nodes.setdefault(node, len(self._nodes))


def trace(function: Callable[[Tracer], Mapping[str, Tensor]], tracer: Tracer | None = None) -> Graph:
    """Runs `function`, which declares its inputs to the tracer and returns its outputs by name."""
    tracer = tracer or Tracer()
    with setting(TRACER, tracer), setting(GRAD_ENABLED, True), np.errstate(all="ignore"):
        return tracer.finish(function(tracer))


def require_same(first: Graph, second: Graph) -> None:
    """Two traces of one model on different data differ only if it depends on something that tracing cannot see."""
    if first == second:
        return
    pairs = zip(first.nodes, second.nodes, strict=False)
    node = next((one for one, other in pairs if one != other), first.nodes[-1])
    raise UnrepeatableError(
        f"the model computed something different the second time it was called, at {node.line}. A random number or "
        f"a counter there would be frozen at its first value. Use mlrun.nn.rand, randn or a buffer, {UNTRACED}."
    )


def _calling_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""
