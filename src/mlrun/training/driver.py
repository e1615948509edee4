"""The training loop of every task whose steps mlrun takes itself, on any engine and any number of ranks."""

import contextlib
from collections.abc import Callable, Sequence

from mlrun.graph import State
from mlrun.training.engine import Outcome, Session, Step, Stepping
from mlrun.training.loop import ScoringInterrupted


class Hooks:
    """Where an engine adds ranks, schedulers and callbacks to the loop. These add nothing."""

    def agreed(self, decision: bool) -> bool:
        """The decision that all ranks follow, given this one's."""
        return decision

    def before_step(self) -> None:
        pass

    def before_update(self, steps: list[Step]) -> list[Step]:
        return steps

    def after_update(self, outcomes: Sequence[Outcome]) -> None:
        pass

    def validating(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a validation, and sees the ScoringInterrupted that a signal raises in it."""
        return contextlib.nullcontext()

    def after_step(self) -> None:
        """Called after a step's update and validation, and before its checkpoint."""

    def checkpoint(self, state: Callable[[], State]) -> State:
        return state()


def drive(loop: Stepping, session: Session, hooks: Hooks | None = None) -> None:
    hooks = hooks or Hooks()
    while not hooks.agreed(loop.done):
        advance(loop, session, hooks)


def advance(loop: Stepping, session: Session, hooks: Hooks) -> None:
    """Takes one call's steps, and then any validation and save that are due."""
    hooks.before_step()
    if not loop.validation_due:  # which it is at once, where a signal cut a validation short
        steps = hooks.before_update(loop.next_steps(session.steps_per_call, session.state))
        outcomes = session.train(steps)
        loop.after_steps(steps, outcomes)
        hooks.after_update(outcomes)
    if loop.validation_due:
        with contextlib.suppress(ScoringInterrupted), hooks.validating():
            loop.after_validation(session.forward_all(loop.scoring("val")))
    hooks.after_step()
    if hooks.agreed(loop.save_due):
        loop.save(hooks.checkpoint(session.live_state))
