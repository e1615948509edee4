"""What every program has: a loop of rounds, as rounds.py describes them. The scoring programs have little more."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import popxl
import popxl.ops as ops

from mlrun.engines.popxl.rounds import Layout, Task, input_nodes, is_state
from mlrun.engines.popxl.worker.backward import Differentiated
from mlrun.engines.popxl.worker.lowering import Lowering
from mlrun.engines.popxl.worker.replicas import Replicas
from mlrun.engines.popxl.worker.tensors import Tensor, label, stored_type
from mlrun.engines.popxl.worker.variables import Access, Variable
from mlrun.graph import Arrays, Graph, Program, State


class Streams:
    """Every stream is used exactly once in a round, as `num_host_transfers` requires."""

    def __init__(self, ir: popxl.Ir) -> None:
        self._ir = ir
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}

    def load(self, key: str, dtype: str = "int32", shape: Sequence[int] = ()) -> Tensor:
        with self._ir.main_graph:
            self.inputs[key] = popxl.h2d_stream(shape, stored_type(dtype), f"in_{len(self.inputs)}_{label(key)}")
        with popxl.in_sequence():
            return ops.host_load(self.inputs[key])

    def store(self, prefix: str, tensors: Mapping[str, Tensor]) -> None:
        for name, t in tensors.items():
            key = prefix + name
            with self._ir.main_graph:
                self.outputs[key] = popxl.d2h_stream(t.shape, t.dtype, f"out_{len(self.outputs)}_{label(key)}")
            with popxl.in_sequence():
                ops.host_store(self.outputs[key], t)


class MainGraph:
    """A round is built under `in_sequence(False)`, and only its transfers, collectives and writes are in sequence.

    Each of those then waits for all that was built before it. Were arithmetic in sequence too, constant folding could
    remove a link from the chain, and with it the order between a variable's readers and its writer.
    """

    def __init__(self, task: Task, layout: Layout, arrays: Arrays) -> None:
        self.task, self.layout = task, layout
        self.ir = popxl.Ir(replication=layout.replicas)
        self.ir.num_host_transfers = task.rounds
        self.streams, self._replicas = Streams(self.ir), Replicas(self.ir, layout)
        with self.ir.main_graph:
            self.variables = {name: Variable(name, array, layout, self._replicas) for name, array in arrays.items()}

    def _repeat(self, build_round: Callable[[Access, Tensor], Tensor]) -> None:
        """`build_round` takes and returns an int32 scalar, which starts each call at 0."""
        body = self.ir.create_empty_graph("round")
        with body, popxl.in_sequence(False):
            carried = popxl.graph_input((), popxl.int32, "carried")
            popxl.graph_output(build_round(Access(self.variables, self._replicas), carried))
        on_chip = [each.on_chip for each in self.variables.values() if each.on_chip is not None]
        with self.ir.main_graph:
            ops.repeat(body, self.task.rounds, ops.init((), popxl.int32, "start", init_type="zero"), *on_chip)

    def _source(self, rows: int, graph: Graph, state: Callable[[str], Tensor]) -> Callable[[str], Tensor]:
        nodes = input_nodes(graph)

        def source(name: str) -> Tensor:
            if is_state(name):
                return state(name)
            return self.streams.load(f"{rows}/in/{name}", nodes[name].dtype, nodes[name].shape)

        return source


class ScoringGraph(MainGraph):
    """Changes nothing. `scored` gives the State entry that stands in for a `model/` one, such as its average."""

    def __init__(self, task: Task, layout: Layout, program: Program, state: State, scored: Mapping[str, str]) -> None:
        ((self._rows, self._graph),) = task.graphs(program).items()
        self._names = {name: scored.get(name, name) for name in filter(is_state, self._graph.inputs)}
        super().__init__(task, layout, {name: state[name] for name in self._names.values()})
        self._passes = None
        if task.mode == "gradients":
            self._passes = Differentiated(self.ir, self._graph, program.trainable, "train")
        self._repeat(self._round)

    def _round(self, access: Access, number: Tensor) -> Tensor:
        source = self._source(self._rows, self._graph, lambda name: access.read(self._names[name]))
        if self._passes:
            outputs, gradients = self._passes.call(source, popxl.constant(1.0, popxl.float32))
            self.streams.store("grad/", gradients)
        else:
            outputs = Lowering(self._graph, source).outputs()
        self.streams.store(f"{self._rows}/out/", outputs)
        return number + 1
