"""A Program and its State, open on NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrun.data.source import Microbatch
from mlrun.engines.numpy.in_place import InPlaceUpdate
from mlrun.engines.numpy.plan import Plan
from mlrun.graph import Arrays, State, UpdateProgram
from mlrun.optim.update import scored_weights
from mlrun.training.driver import drive
from mlrun.training.engine import Outcome, Session, Step, Stepping


class NumpySession(Session):
    def __init__(self, program: UpdateProgram, state: State) -> None:
        self._program, self._update = program, InPlaceUpdate(program, state)
        self._float = np.dtype(program.dtype).type
        self._written = [name.removeprefix("written/") for name in program.update.inputs if name.startswith("written/")]
        self._plans = {
            (mode, rows): Plan(graph, program.trainable if mode == "train" else ())
            for mode in ("train", "eval", "predict")
            for rows, graph in program.graphs(mode).items()
        }

    def fit(self, loop: Stepping) -> None:
        drive(loop, self)

    def train(self, steps: Sequence[Step]) -> list[Outcome]:
        (step,) = steps
        outputs, grads, carried = list[Arrays](), dict[str, np.ndarray](), dict[str, np.ndarray]()
        for batch in step.microbatches:
            output, each = self._gradients(batch, carried if outputs else self._update.gradients)
            outputs.append(output)
            for name, grad in each.items():
                grads[name] = grads[name] + grad if name in grads else grad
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
        return [Outcome(outputs, self._apply(step, inputs))]

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        return self._gradients(batch, {})

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        return self._plans[mode, batch.rows].run(scored_weights(self._update.state) | batch.arrays)[0]

    def state(self) -> State:
        return self._update.snapshot()

    def live_state(self) -> State:
        return self._update.state

    def load(self, state: State) -> None:
        self._update.load(state)

    def _gradients(self, batch: Microbatch, given: Arrays) -> tuple[Arrays, Arrays]:
        """`given` holds buffers as the microbatch before left them, or room for the gradients."""
        return self._plans["train", batch.rows].run({**self._update.state, **batch.arrays, **given})

    def _apply(self, step: Step, inputs: dict[str, Any]) -> Arrays:
        return self._update.apply(inputs, step.number)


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
