"""What the torch engine does between the driver's steps: it keeps the ranks in step, and steps a torch scheduler."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from mlrun.data.source import Microbatch
from mlrun.engines.torch.model_state import ModelState
from mlrun.engines.torch.patching import assigned
from mlrun.engines.torch.ranks import RANKS
from mlrun.graph import Arrays, State
from mlrun.training.driver import Hooks
from mlrun.training.engine import Outcome, Step
from mlrun.training.step_loop import StepLoop


class TorchHooks(Hooks):
    def __init__(self, model: ModelState, loop: StepLoop) -> None:
        self._model, self._loop, self._ranks = model, loop, RANKS.get()

    def agreed(self, decision: bool) -> bool:
        """Signals and clocks differ between ranks, so rank 0 decides for all."""
        return self._ranks.decide([decision])[0]

    def before_update(self, steps: list[Step]) -> list[Step]:
        return [self._model.optimizer.scheduled(step) for step in steps]

    def after_backward(self) -> None:
        """Called by the Session once the whole batch's gradients are in `.grad`."""

    def after_update(self, outcomes: Sequence[Outcome]) -> None:
        if outcomes[-1].reports["finite"]:
            self._model.optimizer.step_scheduler("step")
            if self._epoch_ends:
                self._model.optimizer.step_scheduler("epoch")

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        with self._model.undone_if_interrupted(), self._scoring():
            yield

    def after_scoring(self, batches: Sequence[Microbatch], outputs: Sequence[Arrays]) -> None:
        """Called by the Session with the validation microbatches that this rank has just scored."""

    def after_step(self) -> None:
        if self._ranks.decide([], [self._loop.stop_requested])[0]:
            self._loop.request_stop()

    def checkpoint(self, state: Callable[[], State]) -> State:
        return self._model.checkpoint()

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[None]:
        """Meanwhile a signal to any rank ends the validation on all, at the same microbatch."""
        loop, alone = self._loop, self._loop.scoring_must_stop
        with assigned(loop, scoring_must_stop=lambda: self._ranks.decide([], [alone()])[0]):
            yield
        if monitor := loop.settings.monitor:
            self._model.optimizer.step_scheduler("validation", loop.progress.metrics.get(monitor, math.nan))

    @property
    def _epoch_ends(self) -> bool:
        return self._loop.progress.step % self._loop.steps_per_epoch == 0
