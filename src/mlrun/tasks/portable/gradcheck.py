"""A portable model's loss, for a gradient check: its value comes from NumPy, and its gradient from any engine."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from mlrun.autograd import Tensor
from mlrun.autograd.primitives import PRIMITIVES
from mlrun.autograd.primitives.windows import channels_last, pad, windows
from mlrun.autograd.tracing import Tracer
from mlrun.checks.diagnosis import Op, custom_place, in_layer, stop_note
from mlrun.data.keys import reseed_globals
from mlrun.data.source import Microbatch
from mlrun.engines.numpy.plan import Plan
from mlrun.graph import Arrays, Graph, Node, State
from mlrun.tasks.portable.forward import Forward
from mlrun.training.engine import Session
from mlrun.training.noise import with_noise


def _tied_windows(out: np.ndarray, x: np.ndarray, kernel: Any, stride: Any, padding: Any) -> np.ndarray:
    view = windows(pad(channels_last(x), padding, -np.inf), kernel, stride)
    return (view == channels_last(out)[:, :, :, None, None]).sum((3, 4)) > 1


# Where a primitive has no single derivative, from its output, inputs and attributes.
_ON_KINK: dict[str, Callable[..., np.ndarray]] = {
    "relu": lambda out, x: x == 0,
    "abs": lambda out, x: x == 0,
    "maximum": lambda out, x, y: x == y,
    "max": lambda out, x, axes: (x == out).sum(axes) > 1,
    "max_pool2d": _tied_windows,
}


class GraphSubject:
    """What is detached is held at its value at the point, so that a stopped gradient is no false alarm."""

    unreached: Collection[str] = ()

    def __init__(
        self, graph: Graph, state: State, batch: Microbatch, names: Sequence[str], session: Session | None = None
    ) -> None:
        self._state, self._batch, self._session = state, batch, session
        self.start = {name: state[name] for name in names}
        self._prepare(graph)

    def _prepare(self, graph: Graph) -> None:
        graph = self.graph = Graph.of(graph.nodes, {"objective": dict(graph.outputs)["objective"]})
        self._batch = with_noise(self._batch, {self._batch.rows: graph})
        self._stops = {f"held/{index}": index for index, node in enumerate(graph.nodes) if node.op == "detach"}
        nodes = list(graph.nodes)
        for name, index in self._stops.items():
            nodes[index] = dataclasses.replace(nodes[index], op="input", inputs=(), attrs=(("name", name),))
        self._value = Plan(Graph.of(nodes, dict(graph.outputs)))
        self._held: Arrays = {}

    def gradient(self, point: Arrays) -> Arrays:
        self._held = self._run(Graph.of(self.graph.nodes, self._stops), point)
        if self._session:
            self._session.load(self._state | point)
            return self._session.gradients(self._batch)[1]
        used = [name for name in point if name in self.graph.inputs]
        grads = Plan(self.graph, used).run(self._inputs(point))[1]
        return {name: grads[name] if name in grads else np.zeros_like(array) for name, array in point.items()}

    def value(self, point: Arrays) -> float:
        return float(self._value.run(self._inputs(point) | self._held)[0]["objective"])

    def ops(self) -> Iterator[Op]:
        """Those that the gradient passes through: the user's own first, as the likelier, and each kind in order."""
        values, path = self._every_value(), self.graph.gradient_path("objective", self.start)
        for index in sorted(path, key=lambda index: (self.graph.nodes[index].op != "custom", index)):
            node = self.graph.nodes[index]
            if node.op != "input":
                yield _as_op(node, [values[source] for source in node.inputs], [each in path for each in node.inputs])

    def notes(self) -> list[str]:
        values, nodes = self._every_value(), self.graph.nodes
        ties = sum(
            int(_ON_KINK[node.op](values[index], *(values[each] for each in node.inputs), **node.options).sum())
            for index, node in enumerate(nodes)
            if node.op in _ON_KINK
        )
        stops = list(dict.fromkeys(stop_note(nodes[index].line) for index in self._stops.values()))
        return [f"{ties:,} values lie exactly on a kink or a tie.", *stops] if ties else stops

    def _every_value(self) -> list[np.ndarray]:
        outputs = tuple((str(index), index) for index in range(len(self.graph.nodes)))
        return [np.asarray(value) for value in self._run(Graph(self.graph.nodes, outputs), self.start).values()]

    def _run(self, graph: Graph, point: Arrays) -> Arrays:
        with np.errstate(all="ignore"):
            return Plan(graph).run(self._inputs(point))[0]

    def _inputs(self, point: Arrays) -> Arrays:
        return {**self._state, **self._batch.arrays, **point}


class _Permissive(Tracer):
    def refuse_read(self, tensor: Tensor) -> None:
        pass


class UntracedSubject(GraphSubject):
    """A model that reads its values is traced anew at each point, with the branches that it takes there."""

    def __init__(self, forward: Forward, state: State, batch: Microbatch, names: Sequence[str]) -> None:
        self._forward = forward
        super().__init__(self._trace(state, batch), state, batch, names)

    def gradient(self, point: Arrays) -> Arrays:
        self._prepare(self._trace(self._state | point, self._batch))
        super().gradient(point)
        return self._forward.run("train", self._state | point, self._batch, list(point))[1]

    def notes(self) -> list[str]:
        return [*super().notes(), "Whatever the model reads through .data or .item() counts as a constant."]

    def _trace(self, state: State, batch: Microbatch) -> Graph:
        self._forward.run("train", state, batch)  # which loads the weights
        reseed_globals(*batch.key, "forward")
        return self._forward.trace("train", batch, _Permissive())


def _as_op(node: Node, arrays: list[np.ndarray], needs: list[bool]) -> Op:
    primitive = node.custom or PRIMITIVES[node.op]
    names = [f"argument {place + 1}" for place in range(len(arrays))]

    def given(point: Arrays) -> list[np.ndarray]:
        return [point.get(name, array) for name, array in zip(names, arrays, strict=True)]

    def backward(point: Arrays, weights: np.ndarray) -> Arrays:
        inputs = given(point)
        grads = primitive.pull(weights, needs, primitive.run(inputs, node.options)[1], inputs, node.options)
        found = {name: grad for name, grad in zip(names, grads, strict=False) if grad is not None}
        return {name: found.get(name, np.zeros_like(array)) for name, array in point.items()}

    return Op(
        node.options["name"] if node.custom else node.op,
        in_layer(custom_place(primitive.backward, node.line), node.module),
        {name: array for name, array, need in zip(names, arrays, needs, strict=True) if need},
        lambda point: np.asarray(primitive.run(given(point), node.options)[0]),
        backward,
    )
