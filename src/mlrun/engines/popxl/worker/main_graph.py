"""The one program of a run: a loop of rounds, as rounds.py describes them."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import popxl
import popxl.ops as ops

from mlrun.engines.popxl.rounds import CONTROLS, Layout, is_state, stream_key, tasks_of
from mlrun.engines.popxl.worker.branches import Branches
from mlrun.engines.popxl.worker.replicas import Replicas
from mlrun.engines.popxl.worker.tensors import Tensor, cast, filled, label, stored_type
from mlrun.engines.popxl.worker.update import ShardedLowering
from mlrun.engines.popxl.worker.variables import Access, Variables
from mlrun.graph import Arrays, Node, Program, State


class Streams:
    """Every stream is used exactly once in a round, as `num_host_transfers` requires."""

    def __init__(self, ir: popxl.Ir) -> None:
        self._ir = ir
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}

    def load(self, key: str, shape: tuple[int, ...], dtype: Any) -> Tensor:
        with self._ir.main_graph:
            self.inputs[key] = popxl.h2d_stream(shape, dtype, f"in_{len(self.inputs)}_{label(key)}")
        return ops.host_load(self.inputs[key])

    def store(self, key: str, t: Tensor) -> None:
        with self._ir.main_graph:
            self.outputs[key] = popxl.d2h_stream(t.shape, t.dtype, f"out_{len(self.outputs)}_{label(key)}")
        ops.host_store(self.outputs[key], t)


class MainGraph:
    """`scored` gives, for each `model/` entry, the State entry that evaluation and prediction read in its place."""

    def __init__(self, program: Program, state: State, scored: Mapping[str, str], layout: Layout) -> None:
        self.ir = ir = popxl.Ir(replication=layout.replicas)
        ir.num_host_transfers = layout.rounds
        self.streams, self._replicas = Streams(ir), Replicas(ir, layout)
        self._update, self._scored = program.update, scored
        self._branches = [Branches(ir, task, program.trainable) for task in tasks_of(program)]
        self._loaded: dict[str, Tensor] = {}
        self._sums = _running_sums(program, state)

        used = {*program.update.inputs, *dict(program.update.outputs)}
        for task in tasks_of(program):
            used.update(self._state_name(task.mode, name) for name in task.graph.inputs)
        with ir.main_graph:
            arrays = {**{name: array for name, array in state.items() if name in used}, **self._sums}
            self.variables = Variables(arrays, layout, self._replicas)

        body = ir.create_empty_graph("round")
        with body, popxl.in_sequence():
            self._round()
        with ir.main_graph, popxl.in_sequence():
            halted = ops.init((), popxl.int32, "halted", init_type="zero")
            ops.repeat(body, layout.rounds, halted, *self.variables.on_chip.values())

    def _round(self) -> None:
        halted = popxl.graph_input((), popxl.int32, "halted", by_ref=True)
        access = Access(self.variables, self._replicas)
        control = {name: self.streams.load(name, (), popxl.int32) for name in CONTROLS}
        sums = self._accumulate(access, self._run_tasks(access, control["task"]), control)
        active = control["apply"] * (filled(halted, 1) - halted)
        reports = self._run_update(access, sums, active)
        if "finite" in reports:  # no update follows one that was not finite
            ops.var_updates.copy_var_update_(halted, halted + active * (filled(halted, 1) - reports["finite"]))
        access.commit()

    def _run_tasks(self, access: Access, number: Tensor) -> dict[str, Tensor]:
        """Streams out the outputs of this replica's task, and returns what it adds to the running sums."""
        streamed: dict[str, Tensor] = {}
        parts: dict[str, Tensor] = {}
        for branches in self._branches:
            task = branches.task
            inputs = {name: self._load(name, node) for name, node in task.batch_inputs.items()}
            for name in filter(is_state, task.graph.inputs):
                inputs[name] = access.whole(self._state_name(task.mode, name))
            outputs, gradients = branches.call(ops.equal(number, filled(number, task.number)), inputs)
            # All tasks but one give zeros, so adding picks that one.
            for name, node in task.outputs.items():
                _add(streamed, stream_key(name, node), outputs[name])
                if task.mode == "train" and (name == "objective" or is_state(name)):
                    _add(parts, f"written/{name}" if is_state(name) else name, outputs[name])
            for name, gradient in gradients.items():
                _add(parts, f"grad/{name}", gradient)
        for key, t in streamed.items():
            self.streams.store(key, t)
        return parts

    def _accumulate(
        self, access: Access, parts: Mapping[str, Tensor], control: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Adds every replica's part to the running sums, and returns them as the update takes them."""
        fresh, sums = cast(control["fresh"], popxl.bool), {}
        for name in self._sums:
            variable = access.variables[name]
            averaged = name.startswith("written/") and variable.dtype == popxl.float32
            part = parts[name] if name in parts else ops.init(variable.shape, variable.dtype, init_type="zero")
            if variable.dtype != popxl.float32:  # a counter has no mean, and follows the first microbatch
                part = part * control["leader"]
            part = self._replicas.total(part, variable.sharded)
            total = ops.where(fresh, part, access.read(name) + part)
            access.write(name, total)
            sums[name] = total / cast(control["count"], popxl.float32) if averaged else total
        return sums

    def _run_update(self, access: Access, sums: Mapping[str, Tensor], active: Tensor) -> dict[str, Tensor]:
        graph, given = self._update, {**sums, "active": active}

        def source(name: str) -> Tensor:
            if name in given:
                return given[name]
            return access.read(name) if is_state(name) else self._load(name, graph.nodes[graph.inputs[name]])

        sharded = {name for name, variable in access.variables.items() if variable.sharded}
        lowering, reports = ShardedLowering(graph, source, sharded, self._replicas), {}
        # Output by output, so that a remote slot is on chip only while its parameter is being updated.
        for name, index in graph.outputs:
            value = lowering.result(index, name in sharded)
            if is_state(name):
                access.write(name, value)
            else:
                reports[name] = value
                self.streams.store(stream_key(name, graph.nodes[index]), value)
        return reports

    def _load(self, name: str, node: Node) -> Tensor:
        key = stream_key(name, node)
        if key not in self._loaded:
            self._loaded[key] = self.streams.load(key, node.shape, stored_type(node.dtype))
        return self._loaded[key]

    def _state_name(self, mode: str, name: str) -> str:
        return name if mode == "train" else self._scored.get(name, name)


def _running_sums(program: Program, state: State) -> Arrays:
    """Zeros, by the names under which the update takes them. They are variables, so that a step may span calls."""
    if not program.train:
        return {}
    written = dict.fromkeys(name for graph in program.train.values() for name, _ in graph.outputs if is_state(name))
    return {
        "objective": np.zeros((), np.float32),
        **{f"grad/{name}": np.zeros_like(state[name]) for name in program.trainable},
        **{f"written/{name}": np.zeros_like(state[name]) for name in written},
    }


def _add(totals: dict[str, Tensor], name: str, t: Tensor) -> None:
    totals[name] = totals[name] + t if name in totals else t
