"""A compiled Session, spoken to in plain names and whole arrays."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
import popxl

from mlrun.engines.popxl.rounds import Layout
from mlrun.engines.popxl.worker.main_graph import MainGraph
from mlrun.graph import Arrays, Program, State


class Device:
    def __init__(self, program: Program, state: State, scored: Mapping[str, str], layout: Layout, name: str) -> None:
        main = MainGraph(program, state, scored, layout)
        self._streams, self._variables = main.streams, main.variables.by_name
        # The SDK deletes variables that no op uses, so these never go to the device.
        self._unused = {key: array for key, array in state.items() if key not in self._variables}
        self._leading = (layout.rounds, layout.replicas)
        self.session = popxl.Session(main.ir, name, weights_to_host_on_exit=False)

    def run(self, inputs: Arrays) -> Arrays:
        """Arrays are (rounds, replicas, ...) both ways. A stream that is left out gets zeros."""
        leading = tuple(size for size in self._leading if size > 1)  # popxl omits either axis where it is 1
        fed = {}
        for key, stream in self._streams.inputs.items():
            shape = (*leading, *stream.shape)
            fed[stream] = inputs[key].reshape(shape) if key in inputs else np.zeros(shape, stream.dtype.as_numpy())
        results = self.session.run(fed)
        outputs = self._streams.outputs.items()
        return {key: results[stream].reshape((*self._leading, *stream.shape)) for key, stream in outputs}

    def read(self, names: Sequence[str]) -> Arrays:
        variables = {name: self._variables[name] for name in names if name in self._variables}
        data = self.session.get_tensors_data([variable.handle for variable in variables.values()])
        found = {**self._unused, **{name: each.from_host(data[each.handle]) for name, each in variables.items()}}
        return {name: found[name] for name in names}

    def write(self, state: State) -> None:
        """Takes the whole State, since popxl uploads every variable and would roll back any that was left out."""
        self._unused = {name: state[name] for name in self._unused}
        variables = [(variable, state[name]) for name, variable in self._variables.items() if name in state]
        self.session.write_variables_data({variable.handle: variable.to_host(array) for variable, array in variables})
