"""The training program. In a round, each replica's gradients join the sums over all replicas, and the update runs."""

from __future__ import annotations

import functools
from typing import Mapping

import numpy as np
import popxl
import popxl.ops as ops

from mlrun.engines.popxl.rounds import Layout, Task, input_nodes, is_state, output_nodes
from mlrun.engines.popxl.worker.backward import Differentiated
from mlrun.engines.popxl.worker.main_graph import MainGraph
from mlrun.engines.popxl.worker.selections import masked
from mlrun.engines.popxl.worker.tensors import Tensor, cast, filled, stored_type
from mlrun.engines.popxl.worker.update import UpdateLowering
from mlrun.engines.popxl.worker.variables import Access
from mlrun.graph import Program, State

_SUMMED = ("objective", "divisor")


class TrainingGraph(MainGraph):
    """A step's sums go by the names under which the update takes them: `grad/...`, `written/...` and `objective`."""

    def __init__(self, task: Task, layout: Layout, program: Program, state: State) -> None:
        self._graphs, self._update = task.graphs(program), program.update
        # Only one replica can carry a buffer from microbatch to microbatch, and the host refuses more.
        self._carried = program.carried
        self._sums = {f"grad/{name}": state[name] for name in program.trainable}
        used = {*program.update.inputs, *output_nodes(program.update)}
        for graph in self._graphs.values():
            used.update(graph.inputs)
            for name in output_nodes(graph):
                if is_state(name) or name in _SUMMED:
                    self._sums[_sum_name(name)] = state.get(name, np.zeros((), np.float32))
        arrays = {name: array for name, array in state.items() if name in used}
        if task.accumulates:  # as variables, so that a step may span host calls
            arrays.update((name, np.zeros_like(like)) for name, like in self._sums.items())
        super().__init__(task, layout, arrays)
        self._passes = {
            rows: Differentiated(self.ir, graph, program.trainable, f"train_{rows}")
            for rows, graph in self._graphs.items()
        }
        self._repeat(self._round)

    def _round(self, access: Access, halted: Tensor) -> Tensor:
        scale = self.streams.load("scale", "float32")
        fresh = self._flag("fresh") if self.task.accumulates else None
        carried = {name: access.read(name) for name in self._carried}
        if fresh is not None:
            carried = {name: ops.where(fresh, t, access.read(_sum_name(name))) for name, t in carried.items()}
        parts = self._run_graphs(access, scale, carried)
        totals = {name: self._total(name, parts) for name in self._sums}
        if fresh is not None:
            for name, total in totals.items():
                replaces = name in map(_sum_name, carried)
                access.write(name, total if replaces else ops.where(fresh, total, access.read(name) + total))
        active = self.streams.load("apply") * (filled(halted, 1) - halted)
        reports = self._run_update(access, totals, scale, active)
        self.streams.store("report/", reports)
        # No update follows one that was not finite.
        return halted + active * (filled(halted, 1) - reports["finite"])

    def _flag(self, key: str) -> Tensor:
        return cast(self.streams.load(key), popxl.bool)

    def _run_graphs(self, access: Access, scale: Tensor, carried: dict[str, Tensor]) -> dict[str, Tensor]:
        """Streams out each Graph's outputs, and returns what this replica adds to the sums."""
        whole = functools.lru_cache(None)(access.whole)
        parts: dict[str, Tensor] = {}
        for rows, graph in self._graphs.items():
            source = self._source(rows, graph, lambda name: carried[name] if name in carried else whole(name))
            outputs, gradients = self._passes[rows].call(source, scale)
            self.streams.store(f"{rows}/out/", outputs)
            real, first = self._flag(f"{rows}/real"), self._flag(f"{rows}/first")
            found = {f"grad/{name}": t for name, t in gradients.items()}
            for name, t in outputs.items():
                if name in carried:
                    carried[name] = ops.where(real, t, carried[name])
                elif _sum_name(name) in self._sums:
                    found[_sum_name(name)] = t
            for name, t in found.items():
                # Selected, since a run on zeros may give NaN. A counter has no mean, and follows the first microbatch.
                part = masked(t, real if t.dtype.is_floating_point else first)
                parts[name] = parts[name] + part if name in parts else part
        return {**parts, **{_sum_name(name): t for name, t in carried.items()}}

    def _total(self, name: str, parts: Mapping[str, Tensor]) -> Tensor:
        like = self._sums[name]
        part = parts[name] if name in parts else ops.init(like.shape, stored_type(like.dtype.name), init_type="zero")
        return self._replicas.total(part, self.layout.shards(like.shape, like.dtype.name))

    def _run_update(
        self, access: Access, totals: Mapping[str, Tensor], scale: Tensor, active: Tensor
    ) -> dict[str, Tensor]:
        total = access.read if self.task.accumulates else totals.__getitem__
        nodes, count = input_nodes(self._update), cast(self.streams.load("count"), popxl.float32)
        if "divisor" in totals:
            divisor = total("divisor")
            scale = scale * ops.where(ops.equal(divisor, filled(divisor, 0)), filled(divisor, 1), divisor)

        def source(name: str) -> Tensor:
            if name not in totals:
                node = nodes[name]
                if name == "active":
                    return active
                return access.read(name) if is_state(name) else self.streams.load(name, node.dtype, node.shape)
            t = total(name)
            if name.startswith("grad/"):
                return t / scale
            averaged = name.startswith("written/") and name not in map(_sum_name, self._carried)
            return t / count if averaged and t.dtype.is_floating_point else t

        return UpdateLowering(self._update, source, self.layout, self._replicas).run(access)


def _sum_name(output: str) -> str:
    return f"written/{output}" if is_state(output) else output
