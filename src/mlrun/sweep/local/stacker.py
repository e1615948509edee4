"""A worker's side of an order of several trials: builds them, finds which can share a stack, and trains those."""

import contextlib
import functools
import logging
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mlrun.config.schema import Config
from mlrun.config.user_code import importing_from
from mlrun.experiment.changes import Change, allowed_changes
from mlrun.experiment.resume import (
    newest_checkpoint,
    require_continuable,
    require_whole_record,
    saved_config,
    take_over,
)
from mlrun.experiment.signals import StopRequest
from mlrun.experiment.stacked import Member, StackError, train_together
from mlrun.experiment.start import begin_run, create_run
from mlrun.launchers.attempt import attempt, or_failed
from mlrun.runs import notes
from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.record import FINISHED
from mlrun.runs.run import Run, read_run
from mlrun.runs.writer import RunWriter
from mlrun.sweep.local.agenda import Order
from mlrun.sweep.plan import trial_name
from mlrun.sweep.trial import TrialObserver, Trials
from mlrun.tasks.assemble import assemble
from mlrun.tasks.shared import Shared
from mlrun.tasks.task import Task
from mlrun.training.stackable import MIN_TRIALS

log = logging.getLogger(__name__)


class Driver(Protocol):
    """What the worker tells the process that gave it the order."""

    def working_on(self, number: int, alone: bool = True) -> contextlib.AbstractContextManager[None]: ...

    def ended(self, number: int, run: Run) -> None: ...

    def hand_back(self, numbers: Sequence[int], singly: bool) -> None: ...


@dataclass
class _Entrant:
    task: Task
    writer: RunWriter | None = None  # if it has begun before
    checkpoint: Checkpoint | None = None
    changes: Sequence[Change] = ()  # made by hand in its config.yaml
    notes: Sequence[str] = ()  # given while it was assembled

    @functools.cached_property
    def kind(self) -> Hashable | None:
        engine, trackers = self.task.engine, self.task.config.trackers
        # Aim and W&B keep threads and processes for each open run.
        if not engine.stack_bytes or any(tracker.name != "tensorboard" for tracker in trackers):
            return None
        kind = self.task.stack_key()
        return kind and (str(engine), self.task.fingerprint, kind)


class Stacker:
    def __init__(self, trials: Trials, order: Order, threads: int, stop: StopRequest, driver: Driver) -> None:
        self._trials, self._order, self._threads, self._stop, self._driver = trials, order, threads, stop, driver
        self._state, self._shared, self._exits = trials.state, Shared(), contextlib.ExitStack()
        self._roots: Sequence[Path] = ()
        self._ended: set[int] = set()

    def run(self) -> None:
        with self._exits:
            kinds: dict[Hashable, dict[int, _Entrant]] = {}
            for number, entrant in self._entrants().items():
                kinds.setdefault(entrant.kind or number, {})[number] = entrant
            for position, group in enumerate(kinds.values()):
                seats = self._order.stack if position == 0 and self._order.stack else list(group)
                if len(seats) >= MIN_TRIALS and not self._stop.number:
                    self._train_stack(group, seats)
                    continue
                for number, entrant in group.items():
                    if not self._stop.number:
                        self._train_alone(number, entrant)

    def _entrants(self) -> dict[int, _Entrant]:
        """As many as one stack should hold. The rest go back at once, for other workers."""
        entrants: dict[int, _Entrant] = {}
        # Those that have begun go first, since the others need their thread count.
        waiting = sorted(self._order.trials, key=lambda number: not self._has_begun(number))
        while waiting and not self._stop.number:
            number = waiting.pop(0)
            with self._driver.working_on(number), notes.collecting() as given:
                entrant = attempt(self._state.trial_folder(number), functools.partial(self._enter, number), self._stop)
            if isinstance(entrant, Run):
                self._end(number, entrant)
                continue
            entrant.notes = given
            entrants[number], task = entrant, entrant.task
            # Trials that each load data of their own must not all hold it at once.
            stacks = task.data is next(iter(entrants.values())).task.data and entrant.kind
            limit = task.stack_limit() if stacks else 1
            if len(entrants) >= limit and not self._order.stack:
                self._driver.hand_back(waiting, singly=limit == 1)
                break
        return entrants

    def _enter(self, number: int) -> _Entrant | Run:
        folder = self._state.trial_folder(number)
        if settled := self._trials.settled(number):
            return settled
        if not self._has_begun(number):
            config = self._trials.config(number, self._threads)
            self._import_for(config)
            return _Entrant(self._trials.assemble(number, config, self._shared))
        writer = RunWriter.reopen(folder)
        with contextlib.ExitStack() as undo:
            undo.callback(writer.close)
            require_whole_record(writer)
            saved, checkpoint = saved_config(folder), newest_checkpoint(folder)
            self._import_for(saved)
            task = assemble(self._trials.moved_config(number) or saved, folder, checkpoint is None, self._shared)
            changes = allowed_changes(saved, task.config, folder)
            require_continuable(task, writer, checkpoint, changes)
            self._exits.push(undo.pop_all())
        self._threads = task.engine.threads or self._threads
        return _Entrant(task, writer, checkpoint, changes)

    def _import_for(self, config: Config) -> None:
        if config.uses_own_code and not self._roots:
            self._roots = self._trials.roots
            self._exits.enter_context(importing_from(self._roots))

    def _train_alone(self, number: int, entrant: _Entrant) -> None:
        if entrant.writer:
            entrant.writer.close()
            self._driver.hand_back([number], singly=True)
            return
        folder, judge = self._state.trial_folder(number), TrialObserver(self._trials, number, self._stop)
        with self._driver.working_on(number), notes.collecting(entrant.notes):
            begin = functools.partial(begin_run, entrant.task, folder, self._trials.roots, judge)
            self._end(number, attempt(folder, lambda: judge.verdict(begin()), self._stop))

    def _train_stack(self, group: dict[int, _Entrant], seats: Sequence[int]) -> None:
        with self._driver.working_on(min(group), alone=False):
            try:
                seated = [self._seat(n, group[n], seats) if n in group else self._last_step(n) for n in seats]
                train_together(seated, self._stop)
            except StackError as error:
                log.warning("Its stack failed (%s), so those trials go on one at a time.", error)
                self._driver.hand_back([number for number in group if number not in self._ended], singly=True)

    def _seat(self, number: int, entrant: _Entrant, seats: Sequence[int]) -> Member | float:
        folder, judge = self._state.trial_folder(number), TrialObserver(self._trials, number, self._stop)

        def on_end(run: Run) -> Run:
            run = or_failed(folder, lambda: judge.verdict(run))
            self._end(number, run)
            return run

        def begin() -> Member:
            task, writer, checkpoint = entrant.task, entrant.writer, entrant.checkpoint
            facts = {"stack": list(map(trial_name, seats)), "git": self._git}
            with contextlib.ExitStack() as undo, notes.collecting(entrant.notes):
                if writer:
                    undo.callback(writer.close)
                    writer.record = writer.record.updated(stack=facts["stack"])
                    checkpoint = take_over(task, writer, checkpoint, entrant.changes, [])
                else:
                    writer = undo.enter_context(contextlib.closing(create_run(task, folder, self._roots, facts)))
                    writer.claim()
                with notes.keeping(writer):
                    member = Member(task, writer, checkpoint, judge, on_end)
                undo.pop_all()
            return member

        member = or_failed(folder, begin)
        if isinstance(member, Member):
            return member
        self._end(number, member)
        return math.inf

    def _end(self, number: int, run: Run) -> None:
        self._ended.add(number)
        self._driver.ended(number, run)

    def _last_step(self, number: int) -> float:
        run = self._state.run(number)
        return run.step if run.status in FINISHED else math.inf

    def _has_begun(self, number: int) -> bool:
        return (self._state.trial_folder(number) / "run.json").exists()

    @functools.cached_property
    def _git(self) -> object:
        return read_run(self._state.folder).record.git
