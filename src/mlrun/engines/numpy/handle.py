"""A Program and its State, open on NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrun.data.source import Microbatch
from mlrun.engines.numpy.in_place import InPlaceUpdate
from mlrun.engines.numpy.plan import Plan
from mlrun.graph import Arrays, Program, State
from mlrun.optim.update import scored_weights
from mlrun.training.driver import drive
from mlrun.training.engine import Course, Handle, Outcome, Step
from mlrun.training.unused import MissedUpdates, without_missed


class NumpyHandle(Handle):
    steps_per_call = 1

    def __init__(self, program: Program, state: State) -> None:
        self._program, self._update = program, InPlaceUpdate(program, without_missed(state))
        self._missed = MissedUpdates(program.trainable, state)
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
        outputs, grads, carried = list[Arrays](), dict[str, np.ndarray](), dict[str, np.ndarray]()
        for batch in step.microbatches:
            output, each = self._gradients(batch, carried if outputs else self._update.gradients)
            outputs.append(output)
            grads = (
                grads | {name: grads[name] + grad if name in grads else grad for name, grad in each.items()}
                if grads
                else each
            )
            carried = {name: output[name] for name in self._program.carried}
        if "divisor" in outputs[0]:
            grads = _divided(grads, _total(outputs, "divisor"))
        inputs: dict[str, Any] = {
            **{f"grad/{name}": grad for name, grad in grads.items()},
            **{f"written/{name}": carried[name] if name in carried else _mean(outputs, name) for name in self._written},
            **{name: self._float(value) for name, value in step.hyper.items()},
            "objective": _total(outputs, "objective"),
            "active": step.hyper.get("active", np.True_),
        }
        if self._program.opaque:
            used = [name in grads for name in self._program.trainable]
            inputs |= {f"grad/{name}": zeros for name, zeros in self._zeros_besides(grads).items()}
            inputs |= self._missed.inputs(step, used, self._program.dtype)
            self._missed.record(used)
        return [Outcome(outputs, self._update.apply(inputs, step.number))]

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        outputs, grads = self._gradients(batch, {})
        return outputs, grads | self._zeros_besides(grads)

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        if self._program.opaque:
            return self._program.opaque.run(mode, scored_weights(self.state()), batch)[0]
        return self._plans[mode, batch.rows].run(scored_weights(self._update.state) | batch.arrays)[0]

    def state(self) -> State:
        return self._update.snapshot() | self._missed.state()

    def load(self, state: State) -> None:
        self._update.load(without_missed(state))
        self._missed = MissedUpdates(self._program.trainable, state)

    def _gradients(self, batch: Microbatch, given: Arrays) -> tuple[Arrays, Arrays]:
        """`given` holds buffers as the microbatch before left them, or room for the gradients."""
        if self._program.opaque:  # gets a copy, since plain Python may keep any array that it sees
            return self._program.opaque.run("train", self.state() | given, batch, self._program.trainable)
        return self._plans["train", batch.rows].run({**self._update.state, **batch.arrays, **given})

    def _zeros_besides(self, grads: Arrays) -> Arrays:
        return {name: np.zeros_like(self._update.state[name]) for name in self._program.trainable if name not in grads}


def _total(outputs: Sequence[Arrays], name: str) -> np.ndarray:
    return sum((output[name] for output in outputs[1:]), outputs[0][name])


def _divided(grads: Arrays, divisor: np.ndarray) -> Arrays:
    """A stack has a divisor for each trial."""
    divisor = np.where(divisor > 0, divisor, 1)
    return {
        name: grad / divisor.reshape(divisor.shape + (1,) * (grad.ndim - divisor.ndim)) for name, grad in grads.items()
    }


def _mean(outputs: Sequence[Arrays], name: str) -> np.ndarray:
    first = outputs[0][name]
    if len(outputs) == 1 or first.dtype.kind != "f":  # a counter has no mean
        return first
    return _total(outputs, name) / len(outputs)
