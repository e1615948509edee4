"""A Graph written out as one straight Python function, since looking up each call would take longer than most calls.

Value n is the variable `vn`, what it saved `kn`, and its gradient `gn`. No text from the Graph enters the source.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mlrun.autograd.primitives.primitive import ByInput, sum_to
from mlrun.engines.numpy.schedule import Call, schedule, views_of_weights
from mlrun.graph import Arrays, Graph


class Plan:
    """With `wanted` inputs, `run` also gives the gradient of the output `objective` with respect to each.

    No output shares memory with a `model/` input, which the update overwrites. An array given as `grad/<name>`
    may be overwritten with that gradient, which saves the update from copying it.
    """

    def __init__(self, graph: Graph, wanted: Sequence[str] = ()) -> None:
        self._graph, self._wanted = graph, wanted
        self._path = graph.gradient_path("objective", wanted) if wanted else set()
        self._calls = schedule(graph, self._path)
        self._globals: dict[str, Any] = {"np": np, "sum_to": sum_to}

    @functools.cached_property
    def run(self) -> Callable[[Mapping[str, Any]], tuple[Arrays, Arrays]]:
        lines = ["def run(inputs):", *self._forward(), *self._backward()]
        exec(_compiled("\n    ".join(lines)), self._globals)
        return self._globals.pop("run")

    def _forward(self) -> Iterator[str]:
        graph = self._graph
        for index, node in enumerate(graph.nodes):
            if node.op == "input":
                yield f"v{index} = inputs[{self._bound(node.options['name'])}]"
            elif node.op == "constant":
                self._globals[f"v{index}"] = node.options["value"].array
        for call in self._calls:
            index, primitive = call.position, call.primitive
            out = "" if call.overwrites is None else f", out=v{call.overwrites}"
            result = f"{self._bound(primitive.forward)}({self._arguments(call)}{out})"
            if not primitive.saves:
                yield f"v{index} = {result}"
            else:
                yield f"v{index}, k{index} = {result}" if index in self._path else f"v{index} = {result}[0]"
            yield from (f"del v{source}" for source in sorted(call.frees))
        views = views_of_weights(graph)
        values = {name: f"np.array(v{index})" if index in views else f"v{index}" for name, index in graph.outputs}
        yield f"outputs = {self._dict(values)}"

    def _backward(self) -> Iterator[str]:
        """A gradient is None until something reaches it, and stays so if a user's Function gives None."""
        graph, places = self._graph, {name: self._graph.inputs[name] for name in self._wanted}
        yield from (f"g{index} = None" for index in sorted({*self._path, *places.values()}))
        if self._path:
            root = graph.nodes[index := dict(graph.outputs)["objective"]]
            yield f"g{index} = {self._bound(np.ones(root.shape, root.dtype))}.copy()"
        for call in reversed([call for call in self._calls if call.position in self._path]):
            yield f"if g{call.position} is not None:"
            yield from (f"    {line}" for line in self._pull(call))
            yield f"del v{call.position}, g{call.position}" + f", k{call.position}" * call.primitive.saves
        grads = {name: f"np.zeros_like(v{index}) if g{index} is None else g{index}" for name, index in places.items()}
        yield f"return outputs, {self._dict(grads)}"

    def _pull(self, call: Call) -> Iterator[str]:
        index, backward, sources = call.position, call.primitive.backward, call.node.inputs
        needs, kept = [source in self._path for source in sources], f"{'k' if call.primitive.saves else 'v'}{index}"
        if isinstance(backward, ByInput):
            pulled = [
                rule and f"{self._bound(rule)}(g{index}, {kept}, {self._arguments(call)})" for rule in backward.rules
            ]
        else:
            arguments = f"{self._arguments(call)}{self._room(call)}"
            yield f"pulled = {self._bound(backward)}(g{index}, {self._bound(needs)}, {kept}, {arguments})"
            pulled = [f"pulled[{place}]" for place in range(len(sources))]
        for source, need, each in zip(sources, needs, pulled, strict=False):
            if need and each:
                shape = self._bound(self._graph.nodes[source].shape)
                yield f"if (g := {each}) is not None:"
                yield f"    g = g if g.shape == {shape} else sum_to(g, {shape})"
                yield f"    g{source} = g if g{source} is None else g{source} + g"
        yield "g = pulled = None"

    def _room(self, call: Call) -> str:
        """Only for a weight with one reader, since a second would overwrite the first one's share."""
        if call.node.op != "linear":
            return ""
        weight = self._graph.nodes[index := call.node.inputs[1]]
        if weight.op != "input" or sum(each.node.inputs.count(index) for each in self._calls) > 1:
            return ""
        return f", room=inputs.get({self._bound('grad/' + weight.options['name'])})"

    def _arguments(self, call: Call) -> str:
        """Attributes are named by the primitives' own code."""
        attrs = (f"{name}={self._bound(value)}" for name, value in call.node.attrs)
        return ", ".join([*(f"v{source}" for source in call.node.inputs), *attrs])

    def _dict(self, values: Mapping[str, str]) -> str:
        return "{" + ", ".join(f"{self._bound(name)}: {value}" for name, value in values.items()) + "}"

    def _bound(self, value: Any) -> str:
        """A name by which the function finds `value`."""
        name = f"b{len(self._globals)}"
        self._globals[name] = value
        return name


@functools.lru_cache(64)
def _compiled(source: str) -> Any:
    return compile(source, "<plan>", "exec")
