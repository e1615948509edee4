"""Every training decision: what to feed, and when to log, validate, save and stop. Engines call it; it calls none."""

import dataclasses
import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mlrun.data.source import Draw, Microbatch, Source
from mlrun.errors import RunError
from mlrun.graph import Arrays, Program, State
from mlrun.nn.metrics import Metric
from mlrun.optim.schedules import Mode, Plateau, PlateauRecord
from mlrun.optim.timetable import Timetable
from mlrun.optim.update import Update
from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.metric_log import Record
from mlrun.training.engine import Outcome, Step
from mlrun.training.noise import with_noise
from mlrun.training.settings import TrainerSettings
from mlrun.training.tally import Decode, Means, Scores, Tally

# However seldom validation comes, a kill loses no more work than this. Saving changes no number.
SAVE_EVERY_SECONDS = 300


class Divergence(RunError):
    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class ScoringInterrupted(Exception):
    """A signal came while a split was being scored. The resumed run scores it from its start."""


class Journal(Protocol):
    """Where the Loop's results go."""

    def log(self, record: Record) -> None: ...

    def save(self, checkpoint: Checkpoint) -> None: ...


class NoJournal:
    """For a Loop whose results go nowhere: a rehearsal's, or that of a rank other than 0."""

    def log(self, record: Record) -> None:
        pass

    def save(self, checkpoint: Checkpoint) -> None:
        pass


@dataclass(frozen=True)
class Recipe:
    """What stays fixed while a Loop runs."""

    trainer: TrainerSettings
    program: Program
    source: Source
    update: Update
    timetable: Timetable
    metrics: Sequence[Metric]
    monitor: str | None  # without one, the newest validation counts as the best
    mode: Mode
    decode: Decode | None = None
    ignore_index: int | None = None

    def tally(self) -> Tally:
        return Tally(self.metrics, self.decode, self.ignore_index)

    def scoring(self, split: str, max_batches: int | None = None) -> Iterator[Microbatch]:
        batches = self.source.scoring(split, max_batches) if split in self.source.scored_splits else ()
        return (with_noise(batch, self.program.eval) for batch in batches)

    def score(self, scored: Iterable[tuple[Microbatch, Arrays]]) -> dict[str, float]:
        """The loss terms and metrics over all of a split's microbatches."""
        scores = Scores(self.tally())
        for batch, outputs in scored:
            scores.add(batch, outputs)
        return scores.values()


@dataclass
class Progress:
    """All that cannot be computed from the step. It holds no time, so equal runs save equal bytes."""

    step: int = 0
    records: int = 0  # lines in the metric log
    metrics: dict[str, float] = field(default_factory=dict)  # the last value of each
    best: dict[str, Any] | None = None  # step and metrics
    since_best: int = 0  # validations
    plateau: dict[str, Any] = field(default_factory=lambda: dataclasses.asdict(PlateauRecord()))


class Loop:
    def __init__(self, recipe: Recipe, journal: Journal, checkpoint: Checkpoint | None = None) -> None:
        self.recipe, self._journal = recipe, journal
        self.total_steps, self.steps_per_epoch = recipe.timetable.total_steps, recipe.source.steps_per_epoch
        self.progress = Progress()
        self.stop_requested = self.interrupted = False
        # Ranks replace it, since they must all stop at the same microbatch.
        self.scoring_must_stop: Callable[[], bool] = lambda: self.interrupted
        self.failure: BaseException | None = None
        self.validation_due = False
        self._period = recipe.trainer.validation_period(self.steps_per_epoch)
        self._log_every = recipe.trainer.log_every_steps or min(50, self.steps_per_epoch)
        self._window = Means()  # since the last training record
        self._epoch = recipe.tally()
        if checkpoint:
            self._restore(checkpoint)
        self._mark_saved()

    @property
    def epoch(self) -> int:
        """The epoch of the last finished step, counting from 1."""
        return math.ceil(self.progress.step / self.steps_per_epoch)

    @property
    def stopped_early(self) -> bool:
        return self.progress.since_best >= (self.recipe.trainer.early_stop_patience or math.inf)

    @property
    def finished(self) -> bool:
        return (self.progress.step >= self.total_steps or self.stopped_early) and not self.validation_due

    @property
    def done(self) -> bool:
        # A request to stop may come at any instant, and takes effect only once the step is saved.
        return self.finished or self.failure is not None or (self.stop_requested and self._is_saved)

    @property
    def save_due(self) -> bool:
        step = self.progress.step
        counted = step % self._period == 0 or step % self._save_every == 0
        overdue = time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS
        # The weights just before a divergence are finite but past saving, so the checkpoint before them stays.
        return not self._is_saved and self.failure is None and (counted or overdue or self.stop_requested or self.done)

    @property
    def pace(self) -> Hashable:
        """Equal for Loops whose hyperparameters are, until the next validation."""
        recipe, trainer = self.recipe, self.recipe.trainer
        extras = trainer.clip_norm, trainer.clip_value, trainer.ema_decay
        return recipe.update.rule, recipe.timetable, extras, self.progress.plateau["reductions"]

    def next_event(self, step: int) -> int:
        """The first step after this one at which there is something to log, validate or save."""
        periods = (self._period, self._save_every, self._log_every, self.steps_per_epoch)
        return min(self.total_steps, *(step + period - step % period for period in periods))

    def request_stop(self) -> None:
        """Safe to call from a signal handler."""
        self.stop_requested = True

    def interrupt(self) -> None:
        """As `request_stop`, but does not wait for the end of a validation or of the test split."""
        self.stop_requested = self.interrupted = True

    def resize(self, steps_per_epoch: int, total_steps: int) -> None:
        """For loaders of the user's own, whose length is certain only once they run."""
        self.steps_per_epoch, self.total_steps = steps_per_epoch, total_steps
        self._period = self.recipe.trainer.validation_period(steps_per_epoch)

    def finish_early(self) -> None:
        """Completes the run at this step if it has been validated, and else at the next, which will be."""
        step = self.progress.step
        self.total_steps = min(self.total_steps, step + bool(step % self._period))

    def next_steps(self, limit: int, state: Callable[[], State]) -> list[Step]:
        first = self.progress.step
        if self.recipe.source.needs_state:
            return [self.step_after(first, state())]
        periods = (self._period, self._save_every)
        count = min(limit, self.total_steps - first, *(period - first % period for period in periods))
        return [self.step_after(step) for step in range(first, first + count)]

    def step_after(self, step: int, state: State | None = None) -> Step:
        """The update that follows `step` finished ones. It holds until the next validation."""
        draw = self.draw(step, state)
        return Step(draw.microbatches, self.hyperparameters(step), draw.metrics, step, self.rule_scalars)

    def draw(self, step: int, state: State | None = None) -> Draw:
        draw = self.recipe.source.draw(step, state)
        return Draw([with_noise(batch, self.recipe.program.train) for batch in draw.microbatches], draw.metrics)

    def hyperparameters(self, step: int) -> dict[str, float]:
        lr, momentum = self.recipe.timetable.at(step, self.progress.plateau["reductions"])
        return self.recipe.update.hyperparameters(step, lr, momentum)

    def rule_scalars(self, step: int, missed: int) -> dict[str, float]:
        return self.recipe.update.rule_scalars(step - missed, self.recipe.timetable.at(step, 0)[1])

    def after_steps(self, steps: Sequence[Step], outcomes: Sequence[Outcome]) -> None:
        for step, outcome in zip(steps, outcomes, strict=False):
            if not outcome.reports["finite"]:
                self.diverge(self.progress.step + 1)
                return
            scored = zip(step.microbatches, outcome.outputs, strict=True)
            self.count(1, scored, step.hyper["hyper/lr"], outcome.reports, step.metrics)

    def diverge(self, step: int) -> None:
        self.failure = self._diverged(f"the loss or its gradient is not finite at step {step}", step)

    def count(
        self,
        steps: int,
        scored: Iterable[tuple[Microbatch, Arrays]],
        lr: float,
        reports: Arrays,
        measured: Mapping[str, float] | None = None,
    ) -> None:
        """Takes in finished steps, up to the next event at most. `lr` and `reports` are those of the last."""
        self.progress.step += steps
        for batch, outputs in scored:
            self._window.add_terms(batch, outputs)
            self._epoch.add(batch, outputs)
        for name, value in (measured or {}).items():
            self._window.add(name, value)
        number = self.progress.step
        epoch_ends = number % self.steps_per_epoch == 0
        self.validation_due = number % self._period == 0 or number == self.total_steps
        if epoch_ends or self.validation_due or number % self._log_every == 0:
            scores = self._epoch.values() if epoch_ends or number == self.total_steps else {}
            norms = {name: float(value) for name, value in reports.items() if name.startswith("grad_norm")}
            self.log("train", {**self._window.values(), **scores, "lr": lr, **norms})
            self._window = Means()
        if epoch_ends:
            self._epoch = self.recipe.tally()

    def scoring(self, split: str) -> Iterator[Microbatch]:
        """Raises ScoringInterrupted between two microbatches, once `interrupt` has been called."""
        for batch in self.recipe.scoring(split, self.recipe.trainer.max_val_batches if split == "val" else None):
            if self.scoring_must_stop():
                self.interrupt()
                raise ScoringInterrupted
            yield batch

    def after_validation(self, scored: Iterable[tuple[Microbatch, Arrays]]) -> None:
        self.validated(self.recipe.score(scored))

    def validated(self, scores: Mapping[str, float]) -> None:
        self.validation_due = False
        if scores:
            self.log("val", scores)
        self.judge()

    def judge(self) -> None:
        """Counts one validation, by the monitored value as it was last logged."""
        recipe, progress = self.recipe, self.progress
        if recipe.monitor is None or self._is_best(recipe.monitor):
            progress.best, progress.since_best = {"step": progress.step, "metrics": dict(progress.metrics)}, 0
        else:
            progress.since_best += 1
        schedule = recipe.timetable.schedule
        if isinstance(schedule, Plateau) and recipe.monitor:
            value = progress.metrics.get(recipe.monitor, math.nan)
            progress.plateau = dataclasses.asdict(
                schedule.observe(PlateauRecord(**progress.plateau), value, recipe.mode)
            )

    def save(self, state: State) -> None:
        step = self.progress.step
        for name, array in state.items():
            if name in self.recipe.program.trainable and not np.isfinite(array).all():
                raise self._diverged(f"{name.removeprefix('model/')} is not finite after step {step}", step)
        epoch, arrays = self._epoch.saved()
        progress = vars(self.progress) | {"metrics": dict(self.progress.metrics)}  # the one part that changes in place
        record = {**progress, "window": self._window.saved(), "epoch": epoch}
        if self.validation_due:
            record["validation_due"] = True
        self._journal.save(Checkpoint(state | {f"loop/{name}": array for name, array in arrays.items()}, record))
        self._mark_saved()

    def log(self, split: str, values: Mapping[str, float]) -> None:
        self._journal.log({"step": self.progress.step, "epoch": self.epoch, "split": split, **values})
        self.progress.records += 1
        self.progress.metrics |= {f"{split}/{name}": value for name, value in values.items() if "/" not in name}

    def _mark_saved(self) -> None:
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        self._saved_unvalidated = self.validation_due

    @property
    def _is_saved(self) -> bool:
        return self.progress.step == self._saved_step and self.validation_due == self._saved_unvalidated

    @property
    def _save_every(self) -> int:
        return self.recipe.trainer.checkpoint_every_steps or self._period

    def _is_best(self, monitor: str) -> bool:
        value, best = self.progress.metrics.get(monitor, math.nan), self.progress.best
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        return value < best["metrics"][monitor] if self.recipe.mode == "min" else value > best["metrics"][monitor]

    def _diverged(self, cause: str, step: int) -> Divergence:
        return Divergence(
            f"Training diverged: {cause}. The checkpoint of step {self._saved_step} has finite weights. Resume from "
            "it, or start again, with a lower optimizer.lr, trainer.clip_norm or scaled inputs.",
            step,
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        record = checkpoint.record
        self.progress = Progress(**{each.name: record[each.name] for each in dataclasses.fields(Progress)})
        self._window, self.validation_due = Means(record["window"]), record.get("validation_due", False)
        self._epoch.restore(record["epoch"], {name.removeprefix("loop/"): a for name, a in checkpoint.arrays.items()})


def state_of(checkpoint: Checkpoint) -> State:
    return {name: array for name, array in checkpoint.arrays.items() if not name.startswith("loop/")}
