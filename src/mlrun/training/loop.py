"""The decisions that every kind of task shares: when to validate, save and stop, and which step is best."""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mlrun.errors import RunError
from mlrun.graph import Arrays, State
from mlrun.optim.schedules import Mode, Plateau, PlateauRecord
from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.lazy import Shard
from mlrun.runs.metric_log import Record
from mlrun.training.settings import TrainerSettings

# However seldom validation comes, a kill loses no more work than this. Saving changes no number.
SAVE_EVERY_SECONDS = 300


class Divergence(RunError):
    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class ScoringInterrupted(Exception):
    """A signal came while a split was being scored. The resumed run scores it from its start."""


class Logger(Protocol):
    """Where the Loop's results go."""

    def log(self, record: Record) -> None: ...

    def save(self, checkpoint: Checkpoint) -> None: ...


class NullLogger:
    """For a Loop whose results go nowhere: a rehearsal's, or that of a rank other than 0."""

    def log(self, record: Record) -> None:
        pass

    def save(self, checkpoint: Checkpoint) -> None:
        pass


@dataclass(frozen=True)
class LoopSettings:
    trainer: TrainerSettings
    steps_per_epoch: int
    total_steps: int
    scored_splits: tuple[str, ...]  # which of val and test there are
    monitor: str | None  # without one, the newest validation counts as the best
    mode: Mode
    trainable: tuple[str, ...]  # State names of the parameters, which must be finite to be saved
    plateau: Plateau | None = None  # a schedule that follows the monitored value
    branch_step: int | None = None  # up to which every longer run is the same, so that its checkpoint is kept

    def untrained(self, state: Iterable[str]) -> tuple[str, ...]:
        """The names of the buffers and frozen parameters."""
        trainable = set(self.trainable)
        return tuple(name for name in state if name.startswith("model/") and name not in trainable)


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
    def __init__(self, settings: LoopSettings, logger: Logger, checkpoint: Checkpoint | None = None) -> None:
        self.settings, self._logger = settings, logger
        self.total_steps, self.steps_per_epoch = settings.total_steps, settings.steps_per_epoch
        self.progress = Progress()
        self.stop_requested = self.interrupted = False
        # Ranks replace it, since they must all stop at the same microbatch.
        self.scoring_must_stop: Callable[[], bool] = lambda: self.interrupted
        # Ranks that shard the State replace it with a ShardWriter.
        self.write_shards: Callable[[dict[str, Any], int, Collection[str]], dict[str, Any]] = lambda state, *_: state
        self.failure: BaseException | None = None
        self.validation_due = False
        self._period = settings.trainer.validation_period(self.steps_per_epoch)
        if checkpoint:
            self.progress = Progress(**{name: checkpoint.record[name] for name in vars(self.progress)})
            self.validation_due = checkpoint.record.get("validation_due", False)
        self._mark_saved()

    @property
    def epoch(self) -> int:
        """The epoch of the last finished step, counting from 1."""
        return math.ceil(self.progress.step / self.steps_per_epoch)

    @property
    def stopped_early(self) -> bool:
        return self.progress.since_best >= (self.settings.trainer.early_stop_patience or math.inf)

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
        counted = step % self._period == 0 or step % self._save_every == 0 or step == self.settings.branch_step
        overdue = time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS
        # The weights just before a divergence are finite but past saving, so the checkpoint before them stays.
        return not self._is_saved and self.failure is None and (counted or overdue or self.stop_requested or self.done)

    def request_stop(self) -> None:
        """Safe to call from a signal handler."""
        self.stop_requested = True

    def interrupt(self) -> None:
        """As `request_stop`, but does not wait for the end of a validation or of the test split."""
        self.stop_requested = self.interrupted = True

    def resize(self, steps_per_epoch: int, total_steps: int) -> None:
        """For loaders of the user's own, whose length is certain only once they run."""
        self.steps_per_epoch, self.total_steps = steps_per_epoch, total_steps
        self._period = self.settings.trainer.validation_period(steps_per_epoch)

    def finish_early(self) -> None:
        """Completes the run at this step if it has been validated, and else at the next, which will be."""
        step = self.progress.step
        self.total_steps = min(self.total_steps, step + bool(step % self._period))

    def validated(self, scores: Mapping[str, float]) -> None:
        self.validation_due = False
        if scores:
            self.log("val", scores)
        self.judge()

    def judge(self) -> None:
        """Counts one validation, by the monitored value as it was last logged."""
        settings, progress = self.settings, self.progress
        if settings.monitor is None or self._is_best(settings.monitor):
            progress.best, progress.since_best = {"step": progress.step, "metrics": dict(progress.metrics)}, 0
        else:
            progress.since_best += 1
        if settings.plateau and settings.monitor:
            value = progress.metrics.get(settings.monitor, math.nan)
            observed = settings.plateau.observe(PlateauRecord(**progress.plateau), value, settings.mode)
            progress.plateau = dataclasses.asdict(observed)

    def save(self, state: Mapping[str, Any]) -> None:
        """The State may hold views of live tensors, and whatever runs/lazy.py has."""
        step = self.progress.step
        for name in self.settings.trainable:
            if name in state and not _is_finite(state[name]):
                raise self._diverged(f"{name.removeprefix('model/')} is not finite after step {step}", step)
        untrained = self.settings.untrained(state)
        state = self.write_shards(dict(state), step, untrained)
        unlogged, arrays = self._unlogged()
        progress = vars(self.progress) | {"metrics": dict(self.progress.metrics)}  # the one part that changes in place
        record = progress | unlogged
        if self.validation_due:
            record["validation_due"] = True
        arrays = state | {f"loop/{name}": array for name, array in arrays.items()}
        self._logger.save(Checkpoint(arrays, record, untrained))
        self._mark_saved()

    def log(self, split: str, values: Mapping[str, float]) -> None:
        self._logger.log({"step": self.progress.step, "epoch": self.epoch, "split": split, **values})
        self.progress.records += 1
        self.progress.metrics |= {f"{split}/{name}": value for name, value in values.items() if "/" not in name}

    def _unlogged(self) -> tuple[dict[str, Any], Arrays]:
        """What has been measured for records that are still to come, as JSON and as arrays."""
        return {}, {}

    def _mark_saved(self) -> None:
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        self._saved_unvalidated = self.validation_due

    @property
    def _is_saved(self) -> bool:
        return self.progress.step == self._saved_step and self.validation_due == self._saved_unvalidated

    @property
    def _save_every(self) -> int:
        return self.settings.trainer.checkpoint_every_steps or self._period

    def _is_best(self, monitor: str) -> bool:
        value, best = self.progress.metrics.get(monitor, math.nan), self.progress.best
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        return value < best["metrics"][monitor] if self.settings.mode == "min" else value > best["metrics"][monitor]

    def _diverged(self, cause: str, step: int) -> Divergence:
        return Divergence(
            f"Training diverged: {cause}. The checkpoint of step {self._saved_step} has finite weights. Resume from "
            "it, or start again, with a lower optimizer.lr, trainer.clip_norm or scaled inputs.",
            step,
        )


def _is_finite(array: Any) -> bool:
    return bool(np.isfinite(np.asarray(array.local if isinstance(array, Shard) else array)).all())


def state_of(checkpoint: Checkpoint) -> State:
    return {name: array for name, array in checkpoint.arrays.items() if not name.startswith("loop/")}
