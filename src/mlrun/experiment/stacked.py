"""Trains several assembled experiments as one stacked model. Each keeps its own Loop and run folder."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from mlrun.errors import RunError, explain
from mlrun.experiment.execute import Observer, ending_of, listeners
from mlrun.experiment.recorder import Recorder
from mlrun.experiment.task_runner import TaskRunner, conclude, starting_state
from mlrun.runs.lazy import in_memory
from mlrun.runs.run import Run
from mlrun.runs.signals import StopRequest
from mlrun.runs.writer import RunWriter
from mlrun.training.driver import Hooks, advance
from mlrun.training.loop import Divergence
from mlrun.training.stack import Stack, isolating, slot_of, stack_states
from mlrun.training.stackable import stack_programs
from mlrun.training.step_loop import StepLoop

# Longer than for a run alone, since every trial of the stack has its checkpoints to write.
WRITE_EVERY_SECONDS = 5
_WRITERS = 16  # threads

Item = TypeVar("Item")
Result = TypeVar("Result")


class StackError(RunError):
    """The engine failed, and it cannot be told which trial is the cause."""


class StackedTrial:
    """A trial in a stack. `ended` is given its run, and returns it with the status that the sweep gives it."""

    def __init__(self, runner: TaskRunner, writer: RunWriter, observer: Observer, ended: Callable[[Run], Run]) -> None:
        task, checkpoint = runner.task, runner.checkpoint
        self.program = task.stack_program()
        self.task, self._writer, self._ended = task, writer, ended
        self.state, self._is_new = in_memory(starting_state(task, checkpoint)), checkpoint is None
        with contextlib.ExitStack() as exits:
            self._recorder = Recorder(writer, task.loop_settings, checkpoint, WRITE_EVERY_SECONDS)
            exits.callback(self._recorder.close)
            self.loop = cast(StepLoop, task.start_loop(self._recorder, checkpoint))
            writer.on_stop = self.loop.request_stop
            self._recorder.listeners += exits.enter_context(listeners(runner, writer, observer, self.loop))
            self._exits = exits.pop_all()

    def save_start(self) -> None:
        """Any thread may call this, `flush` and `close`."""
        if self._is_new:
            with isolating(self.loop):
                self.loop.save(self.state)

    def flush(self) -> None:
        with isolating(self.loop):
            self._recorder.flush()

    def ending(self, stop: StopRequest) -> dict[str, Any]:
        """Tests and calibrates a trial that is done, and gives what `close` is to record."""
        return ending_of(self._writer, stop, lambda: self._conclude(stop))

    def close(self, ending: dict[str, Any]) -> Run:
        with contextlib.closing(self._writer):
            return self._writer.finish(**ending)

    def report(self, run: Run) -> float:
        """Returns the step after which its slot is not needed, if a repeat would end there too."""
        failure, status = self.loop.failure, self._ended(run).status
        if isinstance(failure, Divergence):
            return failure.step
        return self.loop.progress.step if self.loop.finished or status == "pruned" else math.inf

    def abandon(self, stop: StopRequest) -> None:
        """Closes the run at its last checkpoint, when its Loop may be anywhere in a step."""

        def save() -> dict[str, Any]:
            self._exits.close()  # which writes what the Recorder holds
            return {"status": "interrupted", "signal": stop.number}

        self.close(ending_of(self._writer, stop, save))

    def _conclude(self, stop: StopRequest) -> dict[str, Any]:
        with self._exits:
            return conclude(self.task, self.loop, self._recorder, stop, self.task.open(self.state))


def train_together(slots: Sequence[StackedTrial | float], stop: StopRequest) -> None:
    """Closes every StackedTrial, however it goes. A slot without one holds what `StackedTrial.report` gave for it."""
    members = {slot: each for slot, each in enumerate(slots) if isinstance(each, StackedTrial)}
    ends = [math.inf if isinstance(each, StackedTrial) else each for each in slots]

    def interrupt() -> None:
        for member in list(members.values()):
            member.loop.interrupt()

    try:
        side_by_side(StackedTrial.save_start, list(members.values()))
        stop.calls(interrupt)
        while _end_those_done(members, ends, stop):
            is_compiled = next(iter(members.values())).task.engine.compiled
            (_take_turns if is_compiled else _train_slots)(members, ends, stop)
    except Exception as error:
        raise StackError(explain(error)) from error
    finally:
        stop.on_signal = None
        for member in members.values():
            member.abandon(stop)


def side_by_side(write: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """A small trial waits longer for the disk than it trains, and a disk takes several syncs as fast as one."""
    first = list(map(write, items[:1]))  # alone, since it may import
    if len(items) < 2:
        return first
    with ThreadPoolExecutor(_WRITERS, "mlrun-trials") as writers:
        return [*first, *writers.map(write, items[1:])]


def slots_at(step: int, ends: Sequence[float]) -> list[int]:
    """The slots that are computed from `step` on. Those of ended trials are given up whenever they are half of all.

    Rounding may depend on the size of a stack, so this follows from nothing but the steps at which trials ended.
    """
    active = list(range(len(ends)))
    for moment in sorted({end for end in ends if end <= step}):
        going = [slot for slot in active if ends[slot] > moment]
        active = going if 2 * len(going) <= len(active) else active
    return active


def _train_slots(members: dict[int, StackedTrial], ends: list[float], stop: StopRequest) -> None:
    """Until all have ended, or fewer slots will do."""
    active, filler = slots_at(_step(members), ends), next(iter(members.values()))
    occupants = [members.get(slot, filler) for slot in active]
    program = stack_programs([member.program for member in occupants])
    with filler.task.engine.open(program, stack_states([member.state for member in occupants])) as session:
        while members and slots_at(step := _step(members), ends) == active:
            loops = [members[slot].loop if slot in members else None for slot in active]
            session.fit(Stack(loops, until=min((end for end in ends if end > step), default=math.inf)))
            _end_those_done(members, ends, stop)
        state = session.state() if members else {}
    for slot, member in members.items():
        member.state = slot_of(state, active.index(slot))


def _take_turns(members: dict[int, StackedTrial], ends: list[float], stop: StopRequest) -> None:
    """Compiled trials need no trial axis to be fast. In lock-step, each runs the very code that it would run alone."""
    from mlrun.compiler.routine import Workspace
    from mlrun.engines.numpy.compiled import CompiledSession

    with contextlib.ExitStack() as exits:
        turns, workspace, drawn = {}, functools.cache(Workspace), dict[Hashable, Any]()
        for slot, member in members.items():
            session = cast(CompiledSession, exits.enter_context(member.task.open(member.state)))
            session.workspace = workspace
            turns[slot] = functools.partial(advance, session.stepping(member.loop, drawn), session, Hooks())
        while _end_those_done(members, ends, stop):
            step = _step(members)
            drawn.clear()
            for slot, member in members.items():
                if member.loop.progress.step == step and not member.loop.done:
                    with isolating(member.loop):
                        turns[slot]()


def _end_those_done(members: dict[int, StackedTrial], ends: list[float], stop: StopRequest) -> bool:
    """Whether any are left."""
    done = {slot: member for slot, member in members.items() if member.loop.done}
    side_by_side(StackedTrial.flush, list(done.values()))
    endings = {slot: member.ending(stop) for slot, member in done.items()}
    for slot in done:
        del members[slot]
    runs = side_by_side(lambda slot: done[slot].close(endings[slot]), list(done))
    for slot, run in zip(done, runs, strict=True):
        ends[slot] = done[slot].report(run)
    return bool(members)


def _step(members: dict[int, StackedTrial]) -> int:
    return min(member.loop.progress.step for member in members.values())
