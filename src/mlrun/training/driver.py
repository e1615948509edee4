"""The training loop, for every engine that does not bring a loop of its own."""

from collections.abc import Sequence
from typing import Protocol

from mlrun.training.engine import Course, Handle, Outcome, Step


class Stepper(Handle, Protocol):
    steps_per_call: int

    def train(self, steps: Sequence[Step]) -> list[Outcome]: ...


def drive(loop: Course, device: Stepper) -> None:
    while not loop.done:
        steps = loop.next_steps(device.steps_per_call, device.state)
        loop.after_steps(steps, device.train(steps))
        if loop.validation_due:
            loop.after_validation(device.forward_all(loop.scoring("val")))
        if loop.save_due:
            loop.save(device.state())
