"""A worker's side of an assignment: builds its trials, finds which can share a stack, and trains those."""

import contextlib
import functools
import logging
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlrun.config.schema import Config
from mlrun.config.user_code import importing_from
from mlrun.experiment.continuing import checkpoint_to_resume, require_continuable
from mlrun.experiment.resume import saved_config, take_over
from mlrun.experiment.stacked import StackedTrial, StackError, side_by_side, train_together
from mlrun.experiment.start import begin_run, create_run
from mlrun.experiment.task_runner import TaskRunner
from mlrun.launchers.attempt import attempt, or_failed
from mlrun.runs import notes
from mlrun.runs.record import FINISHED
from mlrun.runs.run import Run, read_run
from mlrun.runs.signals import StopRequest
from mlrun.runs.writer import RunWriter
from mlrun.sweep.local.channel import Channel
from mlrun.sweep.local.scheduling import Assignment
from mlrun.sweep.plan import trial_name
from mlrun.sweep.trial import TrialObserver, Trials
from mlrun.sweep.unstacked import keep_reason
from mlrun.tasks.assemble import assemble
from mlrun.tasks.changes import allowed_changes
from mlrun.tasks.shared import Shared
from mlrun.training.stackable import MIN_TRIALS

log = logging.getLogger(__name__)


def run_assignment(trials: Trials, assignment: Assignment, threads: int, stop: StopRequest, driver: Channel) -> None:
    if assignment.stack or len(assignment.trials) > 1:
        _Stacker(trials, assignment, threads, stop, driver).run()
    else:
        (number,) = assignment.trials
        with driver.working_on(number):
            driver.ended(number, trials.run(number, threads, stop))


@dataclass
class _Assembled:
    runner: TaskRunner
    writer: RunWriter | None = None  # if it has begun before
    notes: Sequence[str] = ()  # given while it was assembled

    @functools.cached_property
    def stack_key(self) -> Hashable | None:
        task = self.runner.task
        key = task.stack_key() if task.engine.stack_bytes and not self._has_heavy_tracker else None
        return key and (str(task.engine), task.fingerprint, key)

    def why_alone(self, shares_data: bool) -> str:
        if not self.runner.task.engine.stack_bytes:
            return "the engine cannot stack with these settings"
        if self._has_heavy_tracker:
            return "only TensorBoard can track a stack"
        if not self.stack_key:
            return "the model is not traced, or has a custom Function, or its data has a loader or workers"
        return "the model is too large to gain from it" if shares_data else "each trial loads data of its own"

    @property
    def _has_heavy_tracker(self) -> bool:
        """Aim and W&B keep threads and processes for each open run."""
        return any(tracker.name != "tensorboard" for tracker in self.runner.config.trackers)


class _Stacker:
    def __init__(
        self, trials: Trials, assignment: Assignment, threads: int, stop: StopRequest, driver: Channel
    ) -> None:
        self._trials, self._assignment, self._threads = trials, assignment, threads
        self._stop, self._driver = stop, driver
        self._state, self._shared, self._exits = trials.state, Shared(trials.alike), contextlib.ExitStack()
        self._roots: Sequence[Path] = ()
        self._git = read_run(trials.state.folder).record.git
        self._ended: set[int] = set()

    def run(self) -> None:
        with self._exits:
            groups: dict[Hashable, dict[int, _Assembled]] = {}
            for number, trial in self._assemble_all().items():
                groups.setdefault(trial.stack_key or number, {})[number] = trial
            for position, group in enumerate(groups.values()):
                slots = self._assignment.stack if position == 0 and self._assignment.stack else list(group)
                if len(slots) >= MIN_TRIALS and not self._stop.number:
                    self._train_stack(group, slots)
                    continue
                for number, trial in group.items():
                    if trial.stack_key and trial.runner.task.stack_limit() > 1:
                        keep_reason(self._state.folder, f"a stack takes at least {MIN_TRIALS} trials of one shape")
                    if not self._stop.number:
                        self._train_alone(number, trial)

    def _assemble_all(self) -> dict[int, _Assembled]:
        """As many as one stack should hold. The rest go back at once, for other workers."""
        assembled: dict[int, _Assembled] = {}
        # Those that have begun go first, since the others need their thread count.
        waiting = sorted(self._assignment.trials, key=lambda number: not self._has_begun(number))
        while waiting and not self._stop.number:
            number = waiting.pop(0)
            with self._driver.working_on(number), notes.collecting() as given:
                trial = attempt(self._state.trial_folder(number), functools.partial(self._assemble, number), self._stop)
            if isinstance(trial, Run):
                self._end(number, trial)
                continue
            trial.notes = given
            assembled[number], task = trial, trial.runner.task
            # Trials that each load data of their own must not all hold it at once.
            shares_data = task.data is next(iter(assembled.values())).runner.task.data
            limit = task.stack_limit() if shares_data and trial.stack_key else 1
            if limit == 1:
                keep_reason(self._state.folder, trial.why_alone(shares_data))
            if len(assembled) >= limit and not self._assignment.stack:
                self._driver.hand_back(waiting, singly=limit == 1)
                break
        return assembled

    def _assemble(self, number: int) -> _Assembled | Run:
        folder = self._state.trial_folder(number)
        if settled := self._trials.settled(number):
            return settled
        if not self._has_begun(number):
            config = self._trials.config(number, self._threads)
            self._import_for(config)
            return _Assembled(TaskRunner(self._trials.assemble(number, config, self._shared)))
        writer = RunWriter.reopen(folder)
        with contextlib.ExitStack() as undo:
            undo.callback(writer.close)
            saved = saved_config(folder)
            checkpoint = checkpoint_to_resume(writer, saved)
            self._import_for(saved)
            task = assemble(self._trials.moved_config(number) or saved, folder, checkpoint is None, self._shared)
            changes = allowed_changes(saved, task.config, folder)
            require_continuable(task, writer, checkpoint, changes)
            self._exits.push(undo.pop_all())
        self._threads = task.engine.threads or self._threads
        return _Assembled(TaskRunner(task, checkpoint, changes), writer)

    def _import_for(self, config: Config) -> None:
        if config.uses_user_code and not self._roots:
            self._roots = self._trials.roots
            self._exits.enter_context(importing_from(self._roots))

    def _train_alone(self, number: int, trial: _Assembled) -> None:
        if trial.writer:
            trial.writer.close()
            self._driver.hand_back([number], singly=True)
            return
        folder, observer = self._state.trial_folder(number), TrialObserver(self._trials, number, self._stop)
        with self._driver.working_on(number), notes.collecting(trial.notes):
            begin = functools.partial(begin_run, trial.runner, folder, self._trials.roots, observer)
            self._end(number, attempt(folder, lambda: observer.finish(begin()), self._stop))

    def _train_stack(self, group: dict[int, _Assembled], slots: Sequence[int]) -> None:
        with self._driver.working_on(min(group), alone=False):
            try:
                created = self._create_runs({n: group[n] for n in slots if n in group and not group[n].writer}, slots)
                members = [
                    self._join(n, group[n], slots, created.get(n)) if n in group else self._last_step(n) for n in slots
                ]
                train_together(members, self._stop)
            except StackError as error:
                log.warning("Its stack failed (%s), so those trials go on one at a time.", error)
                self._driver.hand_back([number for number in group if number not in self._ended], singly=True)

    def _create_runs(self, new: dict[int, _Assembled], slots: Sequence[int]) -> dict[int, RunWriter | Run]:
        """Each begins with the notes that all have, and gets the rest as it joins."""
        facts = {"stack": list(map(trial_name, slots)), "git": self._git}

        def create(number: int) -> RunWriter | Run:
            folder = self._state.trial_folder(number)
            return or_failed(folder, lambda: create_run(new[number].runner, folder, self._roots, **facts))

        given = [trial.notes for trial in new.values()]
        with notes.collecting(note for each in given[:1] for note in each if all(note in other for other in given)):
            return dict(zip(new, side_by_side(create, list(new)), strict=True))

    def _join(
        self, number: int, trial: _Assembled, slots: Sequence[int], created: RunWriter | Run | None
    ) -> StackedTrial | float:
        folder = self._state.trial_folder(number)
        observer = TrialObserver(self._trials, number, self._stop, stacked=True)

        def on_end(run: Run) -> Run:
            run = or_failed(folder, lambda: observer.finish(run))
            self._end(number, run)
            return run

        def begin() -> StackedTrial:
            runner, writer = trial.runner, trial.writer
            with contextlib.ExitStack() as undo, notes.collecting(trial.notes):
                if writer:
                    undo.callback(writer.close)
                    writer.record = writer.record.updated(stack=list(map(trial_name, slots)))
                    take_over(runner, writer)
                else:
                    assert isinstance(created, RunWriter)
                    writer = undo.enter_context(contextlib.closing(created))
                    writer.claim()
                with notes.keeping(writer):
                    member = StackedTrial(runner, writer, observer, on_end)
                undo.pop_all()
            return member

        member = created if isinstance(created, Run) else or_failed(folder, begin)
        if isinstance(member, StackedTrial):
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
