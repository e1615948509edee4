"""A Program and its State, open in the worker. This side picks each program and deals microbatches out to it."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from mlrun.data.source import Microbatch
from mlrun.engines.popxl.dealing import Round, in_groups, input_streams, training_rounds
from mlrun.engines.popxl.limits import IndexCheck, narrowed
from mlrun.engines.popxl.memory import require_fit
from mlrun.engines.popxl.precision import mixed
from mlrun.engines.popxl.process import Worker
from mlrun.engines.popxl.rounds import Layout, Task, input_nodes, is_state, output_nodes
from mlrun.graph import Arrays, Node, Program, State
from mlrun.graph.wire import encode_program
from mlrun.optim.update import scored_weights
from mlrun.training.driver import drive
from mlrun.training.engine import ENGINE_STATE, Outcome, Session, Step, Stepping
from mlrun.training.loss_scale import LossScale
from mlrun.training.step_loop import StepLoop

log = logging.getLogger(__name__)

_LOSS_SCALE = f"{ENGINE_STATE}popxl/loss_scale"  # the scale, and the steps since it last changed


class PopxlSession(Session):
    def __init__(
        self,
        worker: Worker,
        program: Program,
        state: State,
        *,
        layout: Layout,
        device: str,
        half: bool,
        steps_per_call: int,
    ) -> None:
        self._worker, self._layout, self._device, self._half = worker, layout, device, half
        self.steps_per_call = steps_per_call
        self._index_checks: dict[tuple[str, int], IndexCheck] = {}
        graphs: dict[str, Any] = {}
        for mode in ("train", "eval", "predict"):
            for rows, graph in program.graphs(mode).items():
                check = self._index_checks[mode, rows] = IndexCheck(graph)
                graphs.setdefault(mode, {})[rows] = mixed(check.graph) if half else check.graph
        self._program = dataclasses.replace(program, **graphs)
        self._reports = {name: node for name, node in output_nodes(program.update).items() if not is_state(name)}
        self._dtypes = {name: array.dtype for name, array in state.items() if is_state(name)}
        self._compiled: set[Task] = set()
        self._accumulates = False
        self._keep_on_host(state)
        request = {
            "do": "open",
            "program": encode_program(self._program),
            "carried": program.carried,
            "layout": self._layout,
            "scored": scored_weights(cast(Any, {name: name for name in state})),
        }
        worker.ask("taking the program", request, self._narrowed(state))

    def fit(self, loop: Stepping) -> None:
        if isinstance(loop, StepLoop):
            # Settled for the whole run, so that a step with fewer microbatches needs no program of its own.
            trainer = loop.settings.trainer
            parts = math.ceil((trainer.batch_size or 1) / (trainer.microbatch_size or 1))
            self._accumulates = loop.feed.source.needs_state or parts > self._layout.replicas
        drive(loop, self)

    def train(self, steps: Sequence[Step]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        while len(outcomes) < len(steps):
            for outcome in self._attempt(steps[len(outcomes) :]):
                if not outcome.reports["finite"]:
                    if self._scale and self._scale.back_off():
                        break
                    return [*outcomes, outcome]
                if self._scale:
                    self._scale.succeed()
                outcomes.append(outcome)
        return outcomes

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        return next(self.forward_all([batch], mode))[1]

    def forward_all(self, batches: Iterable[Microbatch], mode: str = "eval") -> Iterator[tuple[Microbatch, Arrays]]:
        """As `forward`, with every round and replica of a host call put to use."""
        for rows, alike in itertools.groupby(batches, lambda batch: batch.rows):
            task = self._task(mode, (rows,))
            rounds = (Round(task, group) for group in in_groups(alike, self._layout.replicas))
            for each, outputs, _ in self._run("evaluating", rounds):
                yield from zip(each.batches, outputs, strict=True)

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        each = Round(Task("gradients", (batch.rows,), 1), [batch])
        _, (outputs,), streams = next(self._run("differentiating", [each]))
        nodes = input_nodes(self._program.update) | input_nodes(self._program.train[batch.rows])
        return outputs, {
            name: np.array(streams.get(f"grad/{name}", np.zeros(nodes[name].shape)), np.float32)
            for name in self._program.trainable
        }

    def state(self) -> State:
        arrays = self._worker.ask("reading weights", {"do": "read"})[1]
        scale = {_LOSS_SCALE: np.array(dataclasses.astuple(self._scale), np.float64)} if self._scale else {}
        return {name: np.asarray(array, self._dtypes[name]) for name, array in arrays.items()} | self._foreign | scale

    def load(self, state: State) -> None:
        self._worker.ask("loading weights", {"do": "write"}, self._narrowed(state))
        self._keep_on_host(state)

    def counters(self) -> dict[str, int]:
        """What the simulator has counted, with the bytes of the largest program. A real device gives nothing."""
        return self._worker.ask("counting", {"do": "count"})[0]

    def _keep_on_host(self, state: State) -> None:
        """The loss scale, and what another engine has left in a checkpoint."""
        self._foreign = {name: array for name, array in state.items() if not is_state(name) and name != _LOSS_SCALE}
        self._scale = LossScale() if self._half else None
        if self._scale and _LOSS_SCALE in state:
            self._scale = LossScale(float(state[_LOSS_SCALE][0]), int(state[_LOSS_SCALE][1]))

    def _narrowed(self, state: State) -> Arrays:
        return {name: narrowed(name, np.asarray(state[name], dtype)) for name, dtype in self._dtypes.items()}

    def _task(self, mode: str, sizes: tuple[int, ...], accumulates: bool = False) -> Task:
        """A size below the largest comes once, at the end of an epoch or a split, so its call has a single round."""
        rounds = self.steps_per_call if sizes[0] == max(self._program.graphs(mode)) else 1
        return Task(mode, sizes, rounds, accumulates)

    def _attempt(self, steps: Sequence[Step]) -> Iterator[Outcome]:
        """Each step at the loss scale that it has if none before it overflows. The device applies none after that."""
        outputs: list[Arrays] = []
        for each, results, streams in self._run("training", self._rounds(steps)):
            outputs += results
            if each.ends is not None:
                yield Outcome(outputs, _typed(streams, "report/", self._reports))
                outputs = []

    def _rounds(self, steps: Sequence[Step]) -> list[Round]:
        rounds, scale = [], self._scale and dataclasses.replace(self._scale)
        for step in steps:
            groups = training_rounds(step.microbatches, self._layout.replicas)
            sizes = tuple(sorted({batch.rows for batch in step.microbatches}, reverse=True))
            task = self._task("train", sizes, self._accumulates or len(groups) > 1)
            for number, group in enumerate(groups, 1):
                ends = step if number == len(groups) else None
                rounds.append(Round(task, group, number == 1, ends, scale.scale if scale else 1.0))
            if scale:
                scale.succeed()
        return rounds

    def _run(self, doing: str, rounds: Iterable[Round]) -> Iterator[tuple[Round, list[Arrays], Arrays]]:
        """Each round with its microbatches' outputs and the first replica's streams. A short call ends idle."""
        for task, alike in itertools.groupby(rounds, lambda each: each.task):
            graphs = task.graphs(self._program)
            checks = {
                rows: self._index_checks["train" if task.mode == "gradients" else task.mode, rows] for rows in graphs
            }
            for call in in_groups(alike, task.rounds):
                for batch in (batch for each in call for batch in each.batches):
                    checks[batch.rows].before(batch.arrays)
                inputs = input_streams(call, graphs, input_nodes(self._program.update), task.layout(self._layout))
                self._compile(task)
                streams = self._worker.ask(doing, {"do": "run", "task": task}, inputs)[1]
                for number, each in enumerate(call):
                    outputs = []
                    for replica, batch in each.placed():
                        nodes = output_nodes(graphs[batch.rows])
                        found = _typed(streams, f"{batch.rows}/out/", nodes, (number, replica))
                        outputs.append(checks[batch.rows].after(found))
                    yield each, outputs, {key: array[number, 0] for key, array in streams.items()}

    def _compile(self, task: Task) -> None:
        if task in self._compiled:
            return
        if task.accumulates and self._device != "cpu":  # the sums were not known to `check`
            require_fit(self._program, self._layout, accumulates=True)
        if self._device != "sim":
            log.info("Compiling the %s program for %s. The first time can take minutes.", task.mode, self._device)
        self._worker.ask(f"compiling the {task.mode} program", {"do": "compile", "task": task})
        self._compiled.add(task)


def _typed(streams: Arrays, prefix: str, nodes: Mapping[str, Node], place: tuple[int, ...] = ()) -> Arrays:
    return {name: np.array(streams[prefix + name][place], node.dtype) for name, node in nodes.items()}
