"""A Program and its State, open in the worker. This side deals microbatches out to rounds and replicas."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from mlrun.data.source import Microbatch
from mlrun.engines.popxl.limits import IndexCheck, narrowed
from mlrun.engines.popxl.process import Worker
from mlrun.engines.popxl.rounds import CONTROLS, Layout, carrier, is_state, stream_key, tasks_of
from mlrun.graph import Arrays, Node, Program, State
from mlrun.graph.wire import encode_program
from mlrun.optim.update import scored_weights
from mlrun.training.driver import drive
from mlrun.training.engine import Course, Outcome, Step


@dataclasses.dataclass(frozen=True)
class Round:
    mode: str
    batches: Sequence[Microbatch]  # at most one for each replica
    fresh: bool = True
    ends: Step | None = None  # the step whose update follows


class PopxlHandle:
    def __init__(self, worker: Worker, program: Program, state: State, layout: Layout) -> None:
        self.worker, self._program, self._layout = worker, program, layout
        self.steps_per_call = layout.rounds
        self._index_checks = {(task.mode, task.rows): IndexCheck(task.graph) for task in tasks_of(program)}
        graphs: dict[str, Any] = {}
        for (mode, rows), check in self._index_checks.items():
            graphs.setdefault(mode, {})[rows] = check.graph
        program = dataclasses.replace(program, **graphs)
        self._tasks = {(task.mode, task.rows): task for task in tasks_of(program)}
        update = program.update
        self._hyper = {name: update.nodes[index] for name, index in update.inputs.items() if name.startswith("hyper/")}
        self._reports = {name: update.nodes[index] for name, index in update.outputs if not is_state(name)}
        self._dtypes = {name: array.dtype for name, array in state.items() if is_state(name)}
        self._foreign = _foreign(state)
        request = {
            "do": "compile",
            "program": encode_program(program),
            "layout": layout,
            "scored": scored_weights(cast(Any, {name: name for name in state})),
        }
        worker.ask("compiling the program and attaching to the device", request, self._narrowed(state))

    def fit(self, loop: Course) -> None:
        drive(loop, self)

    def train(self, steps: Sequence[Step]) -> list[Outcome]:
        outcomes, outputs = [], []
        rounds = (each for step in steps for each in self._rounds_of(step))
        for each, results, reports in self._run("training", rounds):
            outputs += results
            if each.ends is not None:
                outcomes.append(Outcome(outputs, reports))
                outputs = []
                if not reports["finite"]:
                    break
        return outcomes

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        return next(self.forward_all([batch], mode))[1]

    def forward_all(self, batches: Iterable[Microbatch], mode: str = "eval") -> Iterator[tuple[Microbatch, Arrays]]:
        """As `forward`, with every round and replica of a host call put to use."""
        rounds = (Round(mode, group) for group in _in_groups(batches, self._layout.replicas))
        for each, results, _ in self._run("evaluating", rounds):
            yield from zip(each.batches, results, strict=True)

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        _, (outputs,), _ = next(self._run("differentiating", [Round("train", [batch])]))
        sums = self._read([f"grad/{name}" for name in self._program.trainable])
        return outputs, {name.removeprefix("grad/"): array for name, array in sums.items()}

    def state(self) -> State:
        arrays = self._read(list(self._dtypes))
        return {name: np.asarray(array, self._dtypes[name]) for name, array in arrays.items()} | self._foreign

    def load(self, state: State) -> None:
        self.worker.ask("loading weights", {"do": "write"}, self._narrowed(state))
        self._foreign = _foreign(state)

    def counters(self) -> dict[str, int]:
        """What the simulator has counted. A real device gives nothing."""
        return self.worker.ask("counting", {"do": "count"})[0]

    def _read(self, names: Sequence[str]) -> Arrays:
        return self.worker.ask("reading weights", {"do": "read", "names": names})[1]

    def _narrowed(self, state: State) -> Arrays:
        return {name: narrowed(name, np.asarray(state[name], dtype)) for name, dtype in self._dtypes.items()}

    def _rounds_of(self, step: Step) -> Iterator[Round]:
        groups = list(_in_groups(step.microbatches, self._layout.replicas))
        for number, group in enumerate(groups):
            yield Round("train", group, number == 0, step if number == len(groups) - 1 else None)

    def _run(self, doing: str, rounds: Iterable[Round]) -> Iterator[tuple[Round, list[Arrays], Arrays]]:
        """Each round with its microbatches' outputs and the update's reports. A short call ends in idle rounds."""
        for call in _in_groups(rounds, self._layout.rounds):
            streams = self.worker.ask(doing, {"do": "run"}, self._inputs(call))[1]
            for number, each in enumerate(call):
                outputs = []
                for replica, batch in enumerate(each.batches):
                    found = _unpacked(streams, self._tasks[each.mode, batch.rows].outputs, number, replica)
                    outputs.append(self._index_checks[each.mode, batch.rows].after(found))
                yield each, outputs, _unpacked(streams, self._reports, number, 0)

    def _inputs(self, call: Sequence[Round]) -> Arrays:
        leading = (self._layout.rounds, self._layout.replicas)
        streams = {name: np.zeros(leading, np.int32) for name in CONTROLS}

        def stream(name: str, node: Node) -> np.ndarray:
            key = stream_key(name, node)
            if key not in streams:
                streams[key] = np.zeros((*leading, *node.shape), carrier(node.dtype))
            return streams[key]

        streams["count"][...] = 1
        for number, each in enumerate(call):
            streams["fresh"][number] = streams["leader"][number, 0] = each.fresh
            for replica, batch in enumerate(each.batches):
                task = self._tasks[each.mode, batch.rows]
                self._index_checks[each.mode, batch.rows].before(batch.arrays)
                streams["task"][number, replica] = task.number
                for name, node in task.batch_inputs.items():
                    if batch.arrays[name].shape != node.shape:
                        raise ValueError(f"{name} has shape {batch.arrays[name].shape}, not the traced {node.shape}")
                    stream(name, node)[number, replica] = narrowed(name, batch.arrays[name])
            if each.ends is not None:
                streams["apply"][number], streams["count"][number] = 1, len(each.ends.microbatches)
                for name, node in self._hyper.items():
                    stream(name, node)[number] = each.ends.hyper[name]
        return streams


def _foreign(state: State) -> State:
    """What another engine has left in a checkpoint. It stays on the host."""
    return {name: array for name, array in state.items() if not is_state(name)}


def _in_groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group


def _unpacked(streams: Arrays, nodes: Mapping[str, Node], number: int, replica: int) -> Arrays:
    return {
        name: np.array(streams[stream_key(name, node)][number, replica], node.dtype) for name, node in nodes.items()
    }
