"""Trains several assembled experiments as one stacked model. Each keeps its own Loop and run folder."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from mlrun.errors import RunError, explain
from mlrun.experiment.execute import Observer, Recorder, conclude, finishing, listeners, starting_state
from mlrun.experiment.signals import StopRequest
from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.run import Run
from mlrun.runs.writer import RunWriter
from mlrun.tasks.portable.task import PortableTask
from mlrun.tasks.task import Task
from mlrun.training.loop import Divergence
from mlrun.training.stack import Stack, seat_of, stack_states
from mlrun.training.stackable import stack_programs

# A small trial's epoch takes less time than writing its checkpoint. Saving changes no number.
WRITE_EVERY_SECONDS = 5


class StackError(RunError):
    """The engine failed, and it cannot be told which trial is the cause."""


class _PatientRecorder(Recorder):
    """Holds checkpoints in memory, and writes those that the folder would by then have kept."""

    def __init__(self, writer: RunWriter, keep: int, checkpoint: Checkpoint | None, patience: float) -> None:
        super().__init__(writer, keep, checkpoint)
        self._patience, self._written_at = patience, time.monotonic() if checkpoint else -math.inf
        self._waiting: list[Checkpoint] = []

    def save(self, checkpoint: Checkpoint) -> None:
        kept = [*self._waiting, checkpoint][-1 - self.keep :]
        steps = {step for each in kept for step in (each.step, each.best_step)}
        self._waiting = [each for each in (*self._waiting, checkpoint) if each.step in steps]
        if time.monotonic() - self._written_at >= self._patience:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            self.write(waiting)
        self._written_at = time.monotonic()


class Member:
    """A trial in a stack. `ended` is given its run, and gives that back with any verdict of the sweep's."""

    def __init__(
        self,
        task: Task,
        writer: RunWriter,
        checkpoint: Checkpoint | None,
        observer: Observer,
        ended: Callable[[Run], Run],
    ) -> None:
        assert isinstance(task, PortableTask) and task.program
        self.program = task.program
        self.task, self._writer, self._ended = task, writer, ended
        self.state, trainer = starting_state(task, checkpoint), task.config.trainer
        patience = 0 if trainer.checkpoint_every_steps else WRITE_EVERY_SECONDS
        with contextlib.ExitStack() as exits:
            self._recorder = _PatientRecorder(writer, trainer.keep_checkpoints, checkpoint, patience)
            exits.callback(self._recorder.close)
            self.loop = task.start_loop(self._recorder, checkpoint)
            writer.on_stop = self.loop.request_stop
            if checkpoint is None:
                self.loop.save(self.state)
            self._recorder.listeners += exits.enter_context(listeners(task, writer, self.loop, observer))
            self._exits = exits.pop_all()

    def end(self, stop: StopRequest) -> float:
        """Closes the run. Returns the step after which its seat is not needed, if a repeat would end there too."""
        with contextlib.closing(self._writer):
            run = finishing(self._writer, stop, lambda: self._conclude(stop))
        failure, status = self.loop.failure, self._ended(run).status
        if isinstance(failure, Divergence):
            return failure.step
        return self.loop.progress.step if self.loop.finished or status == "pruned" else math.inf

    def abandon(self, stop: StopRequest) -> None:
        """Closes the run at its last checkpoint, when its Loop may be anywhere in a step."""

        def save() -> dict[str, Any]:
            with self._exits:
                self._recorder.flush()
            return {"status": "interrupted", "signal": stop.number}

        with contextlib.closing(self._writer):
            finishing(self._writer, stop, save)

    def _conclude(self, stop: StopRequest) -> dict[str, Any]:
        task = self.task
        with self._exits:
            self._recorder.flush()
            alone = task.open(self.state)
            return conclude(task, self.loop, self._recorder, stop, alone)


def train_together(seats: Sequence[Member | float], stop: StopRequest) -> None:
    """Closes every Member, however it goes. A seat without one holds what `Member.end` gave for it."""
    members = {seat: each for seat, each in enumerate(seats) if isinstance(each, Member)}
    ends = [math.inf if isinstance(each, Member) else each for each in seats]

    def interrupt() -> None:
        for member in list(members.values()):
            member.loop.interrupt()

    stop.on_signal = interrupt
    try:
        if stop.number:
            interrupt()
        while _end_those_done(members, ends, stop):
            _train_seated(members, ends, stop)
    except Exception as error:
        raise StackError(explain(error)) from error
    finally:
        stop.on_signal = None
        for member in members.values():
            member.abandon(stop)


def seats_at(step: int, ends: Sequence[float]) -> list[int]:
    """The seats that are computed from `step` on. Those of ended trials are given up whenever they are half of all.

    Rounding may depend on the size of a stack, so this follows from nothing but the steps at which trials ended.
    """
    seated = list(range(len(ends)))
    for moment in sorted({end for end in ends if end <= step}):
        going = [seat for seat in seated if ends[seat] > moment]
        seated = going if 2 * len(going) <= len(seated) else seated
    return seated


def _train_seated(members: dict[int, Member], ends: list[float], stop: StopRequest) -> None:
    """Until all have ended, or fewer seats will do."""
    seated, filler = seats_at(_step(members), ends), next(iter(members.values()))
    sitting = [members.get(seat, filler) for seat in seated]
    program = stack_programs([member.program for member in sitting])
    with filler.task.engine.open(program, stack_states([member.state for member in sitting])) as session:
        while members and seats_at(step := _step(members), ends) == seated:
            loops = [members[seat].loop if seat in members else None for seat in seated]
            session.fit(Stack(loops, until=min((end for end in ends if end > step), default=math.inf)))
            _end_those_done(members, ends, stop)
        state = session.state() if members else {}
    for seat, member in members.items():
        member.state = seat_of(state, seated.index(seat))


def _end_those_done(members: dict[int, Member], ends: list[float], stop: StopRequest) -> bool:
    """Whether any are left."""
    for seat in [seat for seat, member in members.items() if member.loop.done]:
        ends[seat] = members.pop(seat).end(stop)
    return bool(members)


def _step(members: dict[int, Member]) -> int:
    return min(member.loop.progress.step for member in members.values())
