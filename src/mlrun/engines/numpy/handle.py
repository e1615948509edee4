"""A Program and its State, open on NumPy."""

from collections.abc import Sequence

import numpy as np

from mlrun.data.source import Microbatch
from mlrun.engines.numpy.in_place import InPlaceUpdate
from mlrun.engines.numpy.plan import Plan
from mlrun.graph import Arrays, Program, State
from mlrun.optim.update import scored_weights
from mlrun.training.driver import drive
from mlrun.training.engine import Course, Handle, Outcome, Step


class NumpyHandle(Handle):
    steps_per_call = 1

    def __init__(self, program: Program, state: State) -> None:
        self._program, self._update = program, InPlaceUpdate(program, state)
        self._float = np.dtype(program.dtype).type
        self._written = [name.removeprefix("written/") for name in program.update.inputs if name.startswith("written/")]
        self._plans = {
            (mode, rows): Plan(graph, program.trainable if mode == "train" else ())
            for mode in ("train", "eval", "predict")
            for rows, graph in getattr(program, mode).items()
        }

    def fit(self, loop: Course) -> None:
        drive(loop, self)

    def train(self, steps: Sequence[Step]) -> list[Outcome]:
        (step,) = steps
        outputs, grads = list[Arrays](), dict[str, np.ndarray]()
        for batch in step.microbatches:
            output, each = self._gradients(batch, {} if outputs else self._update.gradients)
            outputs.append(output)
            grads = {name: grads[name] + grad for name, grad in each.items()} if grads else each
        inputs = {
            **{f"grad/{name}": grad for name, grad in grads.items()},
            **{f"written/{name}": _mean(outputs, name) for name in self._written},
            **{name: self._float(value) for name, value in step.hyper.items()},
            "objective": sum((output["objective"] for output in outputs[1:]), outputs[0]["objective"]),
            "active": step.hyper.get("active", np.True_),
        }
        return [Outcome(outputs, self._update.apply(inputs, step.number))]

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        return self._gradients(batch, {})

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        if self._program.opaque:
            return self._program.opaque.run(mode, scored_weights(self.state()), batch)[0]
        return self._plans[mode, batch.rows].run(scored_weights(self._update.state) | batch.arrays)[0]

    def state(self) -> State:
        return self._update.snapshot()

    def load(self, state: State) -> None:
        self._update.load(state)

    def _gradients(self, batch: Microbatch, room: Arrays) -> tuple[Arrays, Arrays]:
        if self._program.opaque:  # gets a copy, since plain Python may keep any array that it sees
            return self._program.opaque.run("train", self.state(), batch, self._program.trainable)
        return self._plans["train", batch.rows].run({**self._update.state, **batch.arrays, **room})


def _mean(outputs: Sequence[Arrays], name: str) -> np.ndarray:
    first = outputs[0][name]
    if len(outputs) == 1 or first.dtype.kind != "f":  # a counter has no mean
        return first
    return sum((output[name] for output in outputs[1:]), first) / len(outputs)
