"""A run's compiled programs, spoken to in plain names and whole arrays."""

from __future__ import annotations

import contextlib
from typing import Mapping

import numpy as np
import popxl

from mlrun.engines.popxl.rounds import Layout, Task
from mlrun.engines.popxl.worker import cache
from mlrun.engines.popxl.worker.main_graph import MainGraph, ScoringGraph
from mlrun.engines.popxl.worker.training import TrainingGraph
from mlrun.graph import Arrays, Program, State


class Device:
    """One Session is attached at a time, so a run holds no more IPUs than it has replicas.

    State passes from one to the next through the host.
    """

    def __init__(self, name: str, layout: Layout, program: Program, state: State, scored: Mapping[str, str]) -> None:
        self._name, self._layout, self._program, self._state, self._scored = name, layout, program, state, scored
        self._compiled: dict[Task, tuple[MainGraph, popxl.Session]] = {}
        self._attachment = contextlib.ExitStack()
        self._attached: Task | None = None
        self._host_is_stale = self._device_is_stale = False

    def compile(self, task: Task) -> None:
        program, layout = self._program, task.layout(self._layout)
        graphs, scored = list(task.graphs(program).values()), {} if task.mode == "gradients" else self._scored
        settings = self._name, task, layout, program.trainable
        main: MainGraph
        if task.mode == "train":
            cache.use_folder_for([*graphs, program.update], *settings, program.carried)
            main = TrainingGraph(task, layout, program, self._state)
        else:
            cache.use_folder_for(graphs, *settings, sorted(scored.items()))
            main = ScoringGraph(task, layout, program, self._state, scored)
        self._compiled[task] = main, popxl.Session(main.ir, self._name, weights_to_host_on_exit=False)

    def run(self, task: Task, inputs: Arrays) -> Arrays:
        """Arrays are (rounds, replicas, ...) both ways. A stream that is left out gets zeros."""
        main, session = self._compiled[task]
        self._attach(task)
        leading = (task.rounds, main.layout.replicas)
        kept = tuple(size for size in leading if size > 1)  # popxl omits either axis where it is 1
        fed = {}
        for key, stream in main.streams.inputs.items():
            shape = (*kept, *stream.shape)
            fed[stream] = inputs[key].reshape(shape) if key in inputs else np.zeros(shape, stream.dtype.as_numpy())
        self._host_is_stale = task.mode == "train"
        results = session.run(fed)
        return {key: results[stream].reshape((*leading, *stream.shape)) for key, stream in main.streams.outputs.items()}

    def read(self) -> State:
        if self._attached and self._host_is_stale:
            main, session = self._compiled[self._attached]
            variables = {name: each for name, each in main.variables.items() if name in self._state}
            data = session.get_tensors_data([each.handle for each in variables.values()])
            # Copies, since popxl gives views of its own buffers.
            self._state.update((name, np.array(each.from_host(data[each.handle]))) for name, each in variables.items())
            self._host_is_stale = False
        return self._state

    def write(self, state: State) -> None:
        self._state, self._host_is_stale, self._device_is_stale = state, False, True

    def detach(self) -> None:
        self._attached = None
        self._attachment.close()

    def _attach(self, task: Task) -> None:
        if task == self._attached and not self._device_is_stale:
            return
        if task != self._attached:
            self.read()
            self.detach()
        main, session = self._compiled[task]
        # All at once, since popxl uploads every variable and would roll back any that was left out.
        variables = {name: each for name, each in main.variables.items() if name in self._state}
        session.write_variables_data({each.handle: each.to_host(self._state[name]) for name, each in variables.items()})
        if not self._attached:
            self._attachment.enter_context(session)
        self._attached, self._device_is_stale = task, False
