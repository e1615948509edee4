"""A portable model that is not traced, open on NumPy. Any step may leave some of its parameters unused."""

from typing import Any

import numpy as np

from mlrun.data.source import Microbatch
from mlrun.engines.numpy.session import NumpySession
from mlrun.graph import Arrays, State, UpdateProgram
from mlrun.optim.update import scored_weights
from mlrun.tasks.portable.forward import Forward
from mlrun.training.engine import Step
from mlrun.training.unused import MissedUpdates, without_missed


class EagerSession(NumpySession):
    """The model gets copies of the State, since plain Python may keep any array that it sees."""

    def __init__(self, program: UpdateProgram, forward: Forward, state: State) -> None:
        super().__init__(program, without_missed(state))
        self._forward, self._missed = forward, MissedUpdates(program.trainable, state)

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        outputs, grads = self._gradients(batch, {})
        return outputs, {name: np.zeros_like(self._update.state[name]) for name in self._program.trainable} | grads

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        return self._forward.run(mode, scored_weights(self.state()), batch)[0]

    def state(self) -> State:
        return super().state() | self._missed.state()

    def live_state(self) -> State:
        return super().live_state() | self._missed.state()

    def load(self, state: State) -> None:
        super().load(without_missed(state))
        self._missed = MissedUpdates(self._program.trainable, state)

    def _gradients(self, batch: Microbatch, given: Arrays) -> tuple[Arrays, Arrays]:
        return self._forward.run("train", self.state() | given, batch, self._program.trainable)

    def _apply(self, step: Step, inputs: dict[str, Any]) -> Arrays:
        trainable, state = self._program.trainable, self._update.state
        used = [f"grad/{name}" in inputs for name in trainable]
        zeros = {f"grad/{name}": np.zeros_like(state[name]) for name in trainable if f"grad/{name}" not in inputs}
        inputs = inputs | zeros | self._missed.inputs(step, used, self._program.dtype)
        self._missed.record(used)
        return super()._apply(step, inputs)
