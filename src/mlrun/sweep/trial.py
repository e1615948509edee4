"""Running one trial from the sweep's folder alone, as a local worker and a job both do."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mlrun.config.schema import Config
from mlrun.config.user_code import roots_on_resume
from mlrun.errors import InputError, RunError
from mlrun.experiment.ranks import on_every_rank
from mlrun.experiment.resume import continue_run
from mlrun.experiment.start import begin
from mlrun.launchers.attempt import JobObserver, attempt
from mlrun.runs.metric_log import Record, read_records
from mlrun.runs.record import FINISHED
from mlrun.runs.run import Run, set_status
from mlrun.runs.signals import StopRequest
from mlrun.runs.writer import is_vacant
from mlrun.settings import SettingError
from mlrun.sweep.configs import trial_config
from mlrun.sweep.plan import Point
from mlrun.sweep.ranking import no_validation
from mlrun.sweep.relocation import config_on_resume
from mlrun.sweep.same_data import SameData
from mlrun.sweep.state import SweepState
from mlrun.tasks.runner import Listener
from mlrun.tasks.shared import Shared
from mlrun.tasks.task import Task
from mlrun.training.loop import Loop
from mlrun.training.stackable import may_shape_the_model

if TYPE_CHECKING:
    from mlrun.sweep.search import Pruner, Sampler


class Trials:
    def __init__(self, state: SweepState) -> None:
        self.state, self._plan = state, state.plan
        self._last_checked: tuple[int, int] | None = None  # the last trial, and its step
        self._pruned: set[int] = set()  # pruned here, though their records may not say so yet

    def point(self, number: int) -> Point:
        """The trial's point. A search that has not reached it chooses it now, from what the state holds."""
        index = self._plan.point_of(number)
        point = self.state.point(index)
        return self._sampler.propose(index) if point is None else point

    def config(self, number: int, threads: int) -> Config:
        return trial_config(self._plan, self.point(number), number, self.state.folder, threads)

    def settled(self, number: int) -> Run | None:
        """The trial's run, if there is nothing left to train."""
        if (run := self.state.run(number)).status in FINISHED:
            return run
        if self.state.halted:
            return set_status(run.dir, "failed", "It was not run, since the trials before it could not be ranked.")
        return set_status(run.dir, "pruned") if self._follows_pruned(number) else None

    def run(self, number: int, threads: int, stop: StopRequest) -> Run:
        folder = self.state.trial_folder(number)

        def train() -> Run:
            if run := self.settled(number):
                return run
            observer = TrialObserver(self, number, stop)
            if (folder / "run.json").exists():  # under its own config, which keeps the thread count that it had
                return observer.finish(continue_run(folder, self.moved_config(number), observer))
            config = self.config(number, threads)
            return observer.finish(on_every_rank(lambda: config, lambda: begin_trial(config, observer)))

        def begin_trial(config: Config, observer: TrialObserver) -> Run:
            if not is_vacant(folder):
                raise InputError(f"{folder} has lost its run.json. Restore it, or remove the folder to train it again.")
            return begin(config, folder, self.roots, observer, lambda: self.assemble(number, config))

        return attempt(folder, train, stop)

    def assemble(self, number: int, config: Config, shared: Shared | None = None) -> Task:
        """A trial that has not begun, unless it could not be ranked with the others."""
        task = SameData(self.state).assemble(number, config, shared or Shared(self.alike))
        if self._plan.needs_validation and not task.loop_settings.monitor:
            raise no_validation()
        return task

    def moved_config(self, number: int) -> Config | None:
        """The config of a trial that has begun, if its data has moved since."""
        if not self._plan.moved:
            return None
        return config_on_resume(self.state.trial_folder(number), self.config(number, 1))

    def should_prune(self, number: int, step: int) -> bool:
        if number != self._plan.first_repeat(number):
            return self._follows_pruned(number)
        # A stack's trials are checked one after another at one step, and one look at the other workers serves all.
        follows = self._last_checked is not None and self._last_checked[0] < number and self._last_checked[1] == step
        in_stack = follows and number in self.state.trials[number].stack
        self._last_checked = number, step
        if prune := self._pruner.should_prune(number, refresh=not in_stack):
            self._pruned.add(number)
        return prune

    @functools.cached_property
    def alike(self) -> int:
        """How many trials are sure to have one model, and so to share the time that compiling it takes."""
        plan = self._plan
        settings = plan.settings(plan.first_point).items()
        return plan.repeats if any(may_shape_the_model(*each) for each in settings) else plan.trials

    @property
    def roots(self) -> list[Path]:
        copy = self.state.folder / "code"
        if (self._plan.has_queue or not self._plan.layout.in_process) and copy.is_dir():
            return [copy]
        return roots_on_resume(self.state.folder, self._plan.code, current=False)

    def _follows_pruned(self, number: int) -> bool:
        first = self._plan.first_repeat(number)
        if first == number or not self._plan.search["pruner"]:
            return False
        return first in self._pruned or self.state.run(first).status == "pruned"

    @functools.cached_property
    def _sampler(self) -> "Sampler":
        from mlrun.sweep.search import Sampler

        return Sampler(self.state)

    @functools.cached_property
    def _pruner(self) -> "Pruner":
        from mlrun.sweep.search import Pruner

        return Pruner(self.state)


class TrialObserver(JobObserver):
    """Stops a trial that the pruner rejects."""

    def __init__(self, trials: Trials, number: int, stop: StopRequest, stacked: bool = False) -> None:
        plan = trials.state.plan
        super().__init__(trials.state.trial_folder(number), stop, verbose=plan.has_queue and not stacked)
        self._trials, self._number = trials, number
        self._prunes = bool(plan.search["pruner"])
        self._pruned = False
        # A resume may repeat validations. The pruner's decisions stand, whatever other trials have done since.
        earlier = read_records(self._folder) if self._prunes else ()
        self._checked_until = max((record["step"] for record in earlier if record["split"] == "val"), default=0)

    def finish(self, run: Run) -> Run:
        """Records the run as pruned, if that is why it stopped."""
        if not self._pruned:
            return run
        if run.status == "interrupted":
            run = set_status(run.dir, "pruned")
        if run.status in FINISHED:
            for marker in self._folder.glob(".pruned-at-*"):
                marker.unlink(missing_ok=True)
        return run

    @contextlib.contextmanager
    def watching(self, loop: Loop) -> Iterator[Listener]:
        if self._prunes and loop.total_steps and not (loop.settings.monitor or "").startswith("val/"):
            raise SettingError("sweep.pruner", "needs a validation split. Set data.val_fraction, or drop the pruner.")
        if self._prunes and self._prune_marker(loop.progress.step).exists():
            self._prune(loop)
        with super().watching(loop) as listener:
            yield listener
        if loop.finished:
            self._require_score(loop)

    def on_record(self, loop: Loop, record: Record) -> None:
        super().on_record(loop, record)
        step, (split, _, name) = record["step"], (loop.settings.monitor or "").partition("/")
        if not self._prunes or record["split"] != split or name not in record or 0 < loop.total_steps <= step:
            return
        if self._prune_marker(step).exists() or (
            step > self._checked_until and self._trials.should_prune(self._number, step)
        ):
            self._prune(loop)

    def _require_score(self, loop: Loop) -> None:
        """Fails a trial that never reported the monitored value. If no other has either, the sweep stops."""
        state, found = self._trials.state, loop.progress.metrics
        monitor, learns = loop.settings.monitor or "val/loss", self._prunes or state.plan.sampler == "tpe"
        is_needed = loop.settings.monitor or learns or (found and state.plan.needs_validation)
        if monitor in found or not is_needed:
            return
        problem = f"It never reported {monitor}, by which the trials are ranked. "
        problem += f"It reported {', '.join(found)}." if found else "No metric was found in its output."
        if any(monitor in state.run(number).metrics for number in range(state.plan.trials)):
            raise RunError(problem)
        state.set_halted(True)
        fix = "command.patterns, or print lines such as val_loss=0.41"
        if found:
            likeliest = min(found, key=lambda name: ("val", "test", "train").index(name.partition("/")[0]))
            fix = f"one of those, as in trainer.monitor={likeliest}"
        raise RunError(f"{problem} The sweep stops here. Start it again with {fix}.")

    def _prune(self, loop: Loop) -> None:
        with contextlib.suppress(OSError):  # the save that follows meets the same trouble, and reports it
            self._prune_marker(loop.progress.step).touch()
        self._pruned = True
        loop.request_stop()

    def _prune_marker(self, step: int) -> Path:
        """Exists until the record says pruned, so that a kill just after the save does not undo the pruning."""
        return self._folder / f".pruned-at-{step}"
