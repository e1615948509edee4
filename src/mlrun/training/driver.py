"""The training loop, for every engine that does not bring a loop of its own."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol

from mlrun.training.engine import Outcome, Session, Step, Stepping
from mlrun.training.loop import ScoringInterrupted

Surroundings = Callable[[], contextlib.AbstractContextManager[None]]


class Stepper(Session, Protocol):
    steps_per_call: int

    def train(self, steps: Sequence[Step]) -> list[Outcome]: ...


def drive(loop: Stepping, device: Stepper, validating: Surroundings = contextlib.nullcontext) -> None:
    """`validating` surrounds each validation, and sees a ScoringInterrupted pass."""
    while not loop.done:
        if not loop.validation_due:  # which it is at once, where a signal cut a validation short
            steps = loop.next_steps(device.steps_per_call, device.state)
            loop.after_steps(steps, device.train(steps))
        if loop.validation_due:
            with contextlib.suppress(ScoringInterrupted), validating():
                loop.after_validation(device.forward_all(loop.scoring("val")))
        if loop.save_due:
            loop.save(device.state())
