"""A Program and its State, open on NumPy. State arrays are replaced, never written to, so handing them out is safe."""

from collections.abc import Sequence

import numpy as np

from mlrun.data.source import Microbatch
from mlrun.engines.numpy.plan import Plan
from mlrun.graph import Arrays, Program, State
from mlrun.optim.update import scored_weights
from mlrun.training.driver import drive
from mlrun.training.engine import Course, Handle, Outcome, Step


class NumpyHandle(Handle):
    steps_per_call = 1

    def __init__(self, program: Program, state: State) -> None:
        self._program, self._state = program, dict(state)
        self._float = np.dtype(program.dtype).type
        self._update = Plan(program.update)
        self._plans = {
            (mode, rows): Plan(graph, program.trainable if mode == "train" else ())
            for mode in ("train", "eval", "predict")
            for rows, graph in getattr(program, mode).items()
        }

    def fit(self, loop: Course) -> None:
        drive(loop, self)

    def train(self, steps: Sequence[Step]) -> list[Outcome]:
        (step,) = steps
        outputs, grads = [], dict[str, np.ndarray]()
        for batch in step.microbatches:
            output, each = self.gradients(batch)
            outputs.append(output)
            grads = {name: grads[name] + grad for name, grad in each.items()} if grads else each
        inputs = {
            **self._state,
            **{f"grad/{name}": grad for name, grad in grads.items()},
            **{f"written/{name}": _mean(outputs, name) for name in outputs[0] if name.startswith("model/")},
            **{name: self._float(value) for name, value in step.hyper.items()},
            "objective": sum(output["objective"] for output in outputs),
            "active": np.True_,
        }
        reports: Arrays = {}
        for name, value in self._update.run(inputs)[0].items():
            # In the order that a checkpoint restores, since the order of a sum follows memory.
            (self._state if name in self._state else reports)[name] = np.asarray(value, order="C")
        return [Outcome(outputs, reports)]

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        if self._program.opaque:
            return self._program.opaque.run("train", self._state, batch, self._program.trainable)
        return self._plans["train", batch.rows].run(self._state | batch.arrays)

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        weights = scored_weights(self._state)
        if self._program.opaque:
            return self._program.opaque.run(mode, weights, batch)[0]
        return self._plans[mode, batch.rows].run(weights | batch.arrays)[0]

    def state(self) -> State:
        return dict(self._state)

    def load(self, state: State) -> None:
        self._state = dict(state)


def _mean(outputs: Sequence[Arrays], name: str) -> np.ndarray:
    first = outputs[0][name]
    if len(outputs) == 1 or first.dtype.kind != "f":  # a counter has no mean
        return first
    return sum((output[name] for output in outputs[1:]), first) / len(outputs)
