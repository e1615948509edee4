"""Running one trial from the sweep's folder alone, as a local worker and a Slurm job both do."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from mlrun.experiment.config.files import to_yaml
from mlrun.experiment.config.interpolation import escape
from mlrun.experiment.execute import Listener
from mlrun.experiment.own_code import roots_on_resume
from mlrun.experiment.resume import resume_run
from mlrun.experiment.signals import StopRequest
from mlrun.experiment.start import start_run
from mlrun.files import write_atomically
from mlrun.runs.marks import mark
from mlrun.runs.metric_log import Record
from mlrun.runs.run import Run
from mlrun.settings import SettingError
from mlrun.sweep.attempt import Attendant, attempt
from mlrun.sweep.configs import trial_config
from mlrun.sweep.ledger import FINISHED, Ledger
from mlrun.sweep.plan import Point
from mlrun.training.loop import Loop

if TYPE_CHECKING:
    from mlrun.sweep.search import Pruner, Sampler


class Trials:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self._plan = ledger, ledger.plan

    def point(self, number: int) -> Point:
        """The trial's point. A search that has not reached it chooses it now, from what the ledger holds."""
        index = number // self._plan.repeats
        point = self.ledger.point(index)
        return self._sampler.propose(index) if point is None else point

    def run(self, number: int, threads: int, stop: StopRequest) -> Run:
        folder, plan = self.ledger.trial_folder(number), self._plan

        def train() -> Run:
            if (run := self.ledger.run(number)).status in FINISHED:
                return run
            if self._follows_pruned(number):
                return mark(folder, "pruned")
            watcher = _Judge(self, number, stop)
            if (folder / "run.json").exists():  # under its own config, which keeps the thread count that it had
                run = resume_run(folder, [], watcher)
            else:
                config = trial_config(plan, self.point(number), number, self.ledger.folder, threads)
                run = start_run(config, self._roots(), watcher)
            return mark(folder, "pruned") if watcher.pruned and run.status == "interrupted" else run

        return attempt(folder, train, stop)

    def should_prune(self, number: int) -> bool:
        return self._follows_pruned(number) if number % self._plan.repeats else self._pruner.should_prune(number)

    def _follows_pruned(self, number: int) -> bool:
        first = number - number % self._plan.repeats
        return first != number and self.ledger.run(first).status == "pruned"

    def _roots(self) -> list[Path]:
        copy = self.ledger.folder / "code"
        if self._plan.on_slurm and copy.is_dir():
            return [copy]
        return roots_on_resume(self.ledger.folder, self._plan.code, current=False)

    @functools.cached_property
    def _sampler(self) -> "Sampler":
        from mlrun.sweep.search import Sampler

        return Sampler(self.ledger)

    @functools.cached_property
    def _pruner(self) -> "Pruner":
        from mlrun.sweep.search import Pruner

        return Pruner(self.ledger)


class _Judge(Attendant):
    def __init__(self, trials: Trials, number: int, stop: StopRequest) -> None:
        plan = trials.ledger.plan
        super().__init__(stop, aloud=plan.on_slurm)
        self._trials, self._number = trials, number
        self._prunes = bool(plan.search["pruner"])
        self.pruned = False

    @contextlib.contextmanager
    def watching(self, loop: Loop) -> Iterator[Listener]:
        if self._prunes and not (loop.recipe.monitor or "").startswith("val/"):
            raise SettingError("sweep.pruner", "needs a validation split. Set data.val_fraction, or drop the pruner.")
        _repeat_outside(self._trials.ledger.trial_folder(self._number))
        with super().watching(loop) as listener:
            yield listener

    def hear(self, loop: Loop, record: Record) -> None:
        super().hear(loop, record)
        judged = self._prunes and record["split"] == "val" and record["step"] < loop.total_steps
        if judged and self._trials.should_prune(self._number):
            self.pruned = True
            loop.request_stop()


def _repeat_outside(trial: Path) -> None:
    """Training from a trial's config.yaml makes a run beside the sweep, where `ls` finds it, and not within it."""
    inside, beside = (to_yaml({"runs_dir": escape(str(folder))}).encode() for folder in trial.parents[:2])
    saved = (trial / "config.yaml").read_bytes()
    if inside in saved:  # by its line, since parsing the file would be a third of a small trial's work
        write_atomically(trial / "config.yaml", saved.replace(inside, beside, 1))
