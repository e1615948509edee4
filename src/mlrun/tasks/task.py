"""The base of every Task, and of those whose steps mlrun takes itself."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from mlrun.config.interpolation import refers_to
from mlrun.config.schema import Config, Target
from mlrun.data.loader_splits import LoaderDataset
from mlrun.data.source import Batches, DataSource, Microbatch, describe_epochs
from mlrun.errors import InputError
from mlrun.graph import Arrays, Program, State
from mlrun.nn.metrics import Metric
from mlrun.optim.run_schedule import RunSchedule
from mlrun.optim.schedules import Mode, Plateau
from mlrun.optim.update import Update
from mlrun.runs.checkpoint import Checkpoint
from mlrun.tasks.kinds import Kind
from mlrun.tasks.metrics import describe_f1
from mlrun.training.engine import Engine, Session, TaskSession
from mlrun.training.feed import Feed
from mlrun.training.loop import Logger, Loop, LoopSettings
from mlrun.training.step_loop import StepLoop
from mlrun.training.updating import describe_rules
from mlrun.wording import plural

if TYPE_CHECKING:
    from mlrun.checks.diagnosis import ModelSubject
    from mlrun.checks.report import Report

Scored = Iterable[tuple[Microbatch, Arrays]]  # each microbatch with the model's outputs for it
Examine = Callable[["ModelSubject"], "Report"]
CANNOT_CHECK = "The gradient check could not run"
BATCH_STATISTICS = "The model has batch statistics, or other buffers, which follow each microbatch."


class Unsupported(InputError):
    """This task cannot do what was asked of it. The message says why."""


class Optimization(NamedTuple):
    update: Update
    schedule: RunSchedule


class Data(Protocol):
    """What a run records of its data."""

    def fingerprint(self) -> str: ...

    def document(self) -> dict[str, Any]: ...


@dataclass(frozen=True, kw_only=True)
class Task:
    kind: ClassVar[Kind]
    # False where the model makes layers only as it trains, so that a checkpoint holds more than `state`.
    state_is_complete: ClassVar[bool] = True
    # Whether `open` and `Session.load` take lazy arrays, and so need room for only one tensor of a checkpoint.
    reads_lazily: ClassVar[bool] = False

    config: Config  # with all that followed from the data or the machine filled in
    engine: Engine
    data: Data
    loop_settings: LoopSettings
    state: State  # before the first step

    def describe(self) -> dict[str, str]:
        """What is printed at launch."""
        raise NotImplementedError

    def open(self, state: State) -> AbstractContextManager[TaskSession]:
        raise NotImplementedError

    def start_loop(self, logger: Logger, checkpoint: Checkpoint | None = None) -> Loop:
        return Loop(self.loop_settings, logger, checkpoint)

    def evaluate(
        self, session: Any, split: str, loop: Loop | None = None, watch: Callable[[Scored], Scored] = iter
    ) -> dict[str, float]:
        """The loss and metrics over `val` or `test`. It raises ScoringInterrupted once `loop` is interrupted.

        `session` is from `open`. Where mlrun computes them from the model's outputs, those pass through `watch`.
        """
        raise Unsupported(f"A run of the {self.tier} tier cannot be scored.")

    def check_gradients(self, examine: Examine) -> "Report":
        """Sets the model up on its first batch, and gives its loss to `examine`, which takes finite differences."""
        raise Unsupported(f"mlrun does not see the gradients of the {self.tier} tier.")

    def portable_sample(self) -> tuple[Program, Microbatch]:
        """Its Program and first microbatch. Raises Unsupported unless every engine can run those."""
        raise Unsupported(f"Only {self.engine.name} runs a model of the {self.tier} tier.")

    def comparing_microbatches(self) -> AbstractContextManager[Any]:
        """Surrounds float64 runs that cut their batches differently. Raises Unsupported if those need not agree."""
        raise Unsupported(f"A model of the {self.tier} tier makes its own batches.")

    @property
    def tier(self) -> str:
        return self.kind.tier

    @property
    def metrics(self) -> Sequence[Metric] | None:
        """Those that mlrun computes, beside the config's loss. None if the model scores itself."""
        return None

    @property
    def optimization(self) -> Optimization | None:
        """None if the model optimizes itself."""
        return None

    @property
    def was_told_length(self) -> bool:
        """Whether objects of the user's own, which a resume cannot change, were built for `${run:total_steps}`."""
        return False

    @property
    def microbatch_size(self) -> int:
        return self.config.trainer.microbatch_size or 1

    def scored_rows(self, split: str) -> np.ndarray | None:
        """The rows that `evaluate` takes, if it is known to take only some."""

    def stack_key(self) -> Hashable | None:
        """Equal for tasks that, on the same data, can train as one stack. None for one that can be in no stack."""

    def stack_program(self) -> Program:
        """Of a task that has a `stack_key`."""
        raise NotImplementedError

    def stack_limit(self) -> int:
        """How many such tasks one stack should hold."""
        return 1

    def for_dry_run(self) -> "Task":
        """With as brief a validation as it can have."""
        settings = self.loop_settings
        brief = dataclasses.replace(settings, trainer=dataclasses.replace(settings.trainer, max_val_batches=1))
        return dataclasses.replace(self, loop_settings=brief)

    def at_step(self, step: int) -> "Task":
        """For scoring, without a Loop, weights that have had so many updates."""
        return self

    def reading(self, loop: Loop) -> AbstractContextManager[None]:
        """Surrounds training on rank 0: takes a loader to where the Loop's checkpoint left it, unless that is done."""
        return contextlib.nullcontext()

    def serving(self, rank: int = 0, ranks: int = 1) -> AbstractContextManager[None]:
        """Surrounds training: starts any loader workers, and reads only what this rank needs."""
        return contextlib.nullcontext()

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.data.fingerprint()

    @functools.cached_property
    def tree(self) -> dict[str, Any]:
        return self.config.tree()

    def settings(self) -> dict[str, Any]:
        """The config as the run records it: what took effect, and no name."""
        return self.tree | {"run_id": None}


@dataclass(frozen=True, kw_only=True)
class SteppedTask(Task):
    """mlrun's driver trains it, with the batches and hyperparameters of its Feed."""

    feed: Feed
    scored_step: int = 0

    def describe(self) -> dict[str, str]:
        config, settings = self.config, self.loop_settings
        size = sum(self.state[name].size for name in settings.trainable)
        rate = getattr(config.scheduler, "max_lr", None) or self.feed.run_schedule.lr
        best = f"{settings.mode} {settings.monitor}"
        if patience := config.trainer.early_stop_patience:
            best += f"; stops after {plural(patience, 'validation')} without a new one"
        averaged = f", weights averaged at {config.trainer.ema_decay:.4g}" if config.trainer.ema_decay else ""
        optimizer = f"{section_name(config.optimizer)} at {rate:g}"
        return {
            "engine": f"{self.engine}, {config.dtype}",
            "model": f"{section_name(config.model)} ({self.tier} tier), {size:,} trained values",
            "data": f"{section_name(config.data)}: {self.data}",
            "training": f"{self._loss_name()}, {optimizer}, {self._schedule_name()}{averaged}",
            **describe_rules(self.feed.update),
            "length": self._length(),
            "best": best if settings.monitor else "the last, since there is no validation split",
            **describe_f1(self.feed.metrics, self.data),
        }

    def start_loop(self, logger: Logger, checkpoint: Checkpoint | None = None) -> StepLoop:
        return StepLoop(self.loop_settings, self.feed, logger, checkpoint)

    def evaluate(
        self, session: Session, split: str, loop: Loop | None = None, watch: Callable[[Scored], Scored] = iter
    ) -> dict[str, float]:
        batches = loop.scoring(split) if isinstance(loop, StepLoop) else self.scoring(split)
        return self.feed.score(watch(session.forward_all(batches)))

    @property
    def metrics(self) -> Sequence[Metric]:
        return self.feed.metrics

    @property
    def optimization(self) -> Optimization:
        return Optimization(self.feed.update, self.feed.run_schedule)

    @property
    def was_told_length(self) -> bool:
        sections = (self.config.loss, self.config.optimizer, self.config.scheduler)
        return any(isinstance(each, Target) and refers_to(each.keys, "run:total_steps") for each in sections)

    @property
    def microbatch_size(self) -> int:
        source = self.feed.source
        if not isinstance(source, DataSource):
            return super().microbatch_size
        if not source.can_cut:
            raise Unsupported("The loader's batches cannot be cut, since their arrays differ in their rows.")
        return source.microbatch_size

    def scored_rows(self, split: str) -> np.ndarray | None:
        source, limit = self.feed.source, self.config.trainer.max_val_batches
        if split != "val" or not limit or not isinstance(source, Batches):
            return None
        return np.concatenate([pick.rows[: pick.real] for pick in source.scoring_picks(split, limit)])

    def scoring(self, split: str) -> Iterator[Microbatch]:
        limit = self.config.trainer.max_val_batches if split == "val" else None
        return self.feed.scoring(split, limit, self.scored_step)

    def at_step(self, step: int) -> Task:
        return dataclasses.replace(self, scored_step=step)

    def reading(self, loop: Loop) -> AbstractContextManager[None]:
        source = self.feed.source
        return source.reading(lambda: loop.done) if isinstance(source, DataSource) else contextlib.nullcontext()

    def for_dry_run(self) -> Task:
        # One batch may be of a size that the real run does not meet, and so has no Graph.
        trainer, sizes = self.config.trainer, self.feed.program.graphs("eval")
        has_one_size = len(sizes) < 2 and trainer.microbatch_size == trainer.batch_size
        return super().for_dry_run() if has_one_size or isinstance(self.data, LoaderDataset) else self

    def serving(self, rank: int = 0, ranks: int = 1) -> AbstractContextManager[None]:
        source = self.feed.source
        return source.serving(rank, ranks) if isinstance(source, DataSource) else contextlib.nullcontext()

    def _length(self) -> str:
        source, steps, trainer = self.feed.source, self.loop_settings.total_steps, self.config.trainer
        if isinstance(source, DataSource):
            return source.describe_length(steps)
        parts = "" if trainer.microbatch_size == trainer.batch_size else f" in parts of {trainer.microbatch_size}"
        return f"{describe_epochs(steps, source.steps_per_epoch)} of batch {trainer.batch_size}{parts}"

    def _loss_name(self) -> str:
        return f"{section_name(self.config.loss)} loss"

    def _schedule_name(self) -> str:
        return str(self.feed.run_schedule)


def loop_settings_for(config: Config, feed: Feed, monitor: str | None, mode: Mode) -> LoopSettings:
    source, run_schedule = feed.source, feed.run_schedule
    plateau = run_schedule.schedule if isinstance(run_schedule.schedule, Plateau) else None
    length, trainable = (source.steps_per_epoch, run_schedule.total_steps), feed.program.trainable
    return LoopSettings(
        config.trainer, *length, source.scored_splits, monitor, mode, trainable, plateau, run_schedule.branch_step
    )


def section_name(section: Any) -> str:
    return str(section) if isinstance(section, Target) else section.name
