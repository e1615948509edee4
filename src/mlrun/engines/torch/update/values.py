"""The update Graph in a form that can be rewritten: values that point at their operands, each computed once."""

import graphlib
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlrun.graph import Graph

_ON_HOST = ("hyper/", "each/", "used", "active")


@dataclass(eq=False)
class Value:
    op: str
    inputs: tuple["Value", ...]
    shape: tuple[int, ...]
    dtype: str
    options: dict[str, Any] = field(default_factory=dict)
    on_host: bool = False  # it follows from hyperparameters alone, so reading it never waits for the device

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        """Of an input, and else empty."""
        return self.options["name"] if self.op == "input" else ""

    def through(self, op: str, **options: Any) -> "Value":
        """A value of the same shape and dtype on the device, computed from this one."""
        return Value(op, (self,), self.shape, self.dtype, options)


class Condition(NamedTuple):
    """Holds if all its flags do."""

    on_device: Value | None
    on_host: tuple[Value, ...]


def values_of(graph: Graph) -> dict[str, Value]:
    """The outputs. Equal nodes become one value."""
    values: list[Value] = []
    known: dict[Any, Value] = {}
    for node in graph.nodes:
        inputs = tuple(values[index] for index in node.inputs)
        if (key := (node.op, inputs, node.attrs)) not in known:
            value = Value(node.op, inputs, node.shape, node.dtype, node.options)
            value.on_host = value.name.startswith(_ON_HOST) if value.name else all(each.on_host for each in inputs)
            known[key] = _simplified(value)
        values.append(known[key])
    return {name: values[index] for name, index in graph.outputs}


def _simplified(value: Value) -> Value:
    """A squared norm needs no array of squares, and the sum of many is one kernel."""
    first = value.inputs[0] if value.inputs else value
    if value.on_host:
        return value
    if value.op == "sum" and value.size == 1 and first.op == "mul" and first.inputs[0] is first.inputs[1]:
        total = Value("squared_norm", first.inputs[:1], (), value.dtype)
        return Value("reshape", (total,), value.shape, value.dtype, {"shape": value.shape})
    if value.op == "reshape" and first.op == "reshape" and first.inputs[0].shape == value.shape:
        return first.inputs[0]
    if value.op == "add" and not value.shape and any(each.op in ("squared_norm", "total") for each in value.inputs):
        parts = [part for each in value.inputs for part in (each.inputs if each.op == "total" else [each])]
        return Value("total", tuple(parts), (), value.dtype)
    if value.op == "sub" and (signed := _sign_of(*value.inputs)):
        return Value("sign", (signed,), value.shape, value.dtype)
    return value


def _sign_of(above: Value, below: Value) -> Value | None:
    """The x of `(0 < x) - (x < 0)`, since comparisons have no kernels for lists."""
    if not all(each.op == "cast" and each.inputs[0].op == "less" for each in (above, below)):
        return None
    zero, x = above.inputs[0].inputs
    is_zero = zero.op == "constant" and not zero.shape and not zero.options["value"].array
    return x if is_zero and below.inputs[0].inputs == (x, zero) and x.dtype == above.dtype else None


def in_order(roots: Iterable[Value], done: Collection[Value] = ()) -> list[Value]:
    """The roots and all that they need, apart from what is `done`, with each after its operands."""
    needs: dict[Value, list[Value]] = {}
    waiting = [root for root in roots if root not in done][::-1]
    while waiting:
        if (value := waiting.pop()) not in needs:
            needs[value] = [each for each in value.inputs if each not in done]
            waiting += needs[value]
    return list(graphlib.TopologicalSorter(needs).static_order())


def readers_of(roots: Iterable[Value]) -> dict[Value, list[Value]]:
    readers: dict[Value, list[Value]] = {}
    for value in in_order(roots):
        readers[value] = []
        for operand in value.inputs:
            readers[operand].append(value)
    return readers


def guarded(name: str, value: Value) -> tuple[Condition, Value]:
    """When the State entry of this name changes, and to what, given the Graph's output for it."""
    if value.op != "where" or value.inputs[2].name != name or value.inputs[1].shape != value.shape:
        return Condition(None, ()), value
    flag, on_host = value.inputs[0], []
    while not flag.shape and flag.op == "and" and flag.inputs[1].on_host:
        on_host.append(flag.inputs[1])
        flag = flag.inputs[0]
    return Condition(flag, tuple(on_host)), value.inputs[1]


def path_of(name: str) -> str | None:
    """The parameter or buffer that an input or a State entry belongs to."""
    if name.startswith("model/"):
        return name.removeprefix("model/")
    return name.split("/", 2)[2] if name.startswith(("grad/", "written/", "optimizer/")) else None
