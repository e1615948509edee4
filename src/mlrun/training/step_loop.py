"""The Loop of a task that mlrun steps itself: it hands out the Feed's steps, and logs their outcomes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mlrun.data.source import Microbatch
from mlrun.graph import Arrays, State
from mlrun.runs.checkpoint import Checkpoint
from mlrun.training.engine import Outcome, Step
from mlrun.training.feed import Feed
from mlrun.training.loop import Logger, Loop, LoopSettings, ScoringInterrupted
from mlrun.training.scores import Means


class StepLoop(Loop):
    def __init__(
        self, settings: LoopSettings, feed: Feed, logger: Logger, checkpoint: Checkpoint | None = None
    ) -> None:
        super().__init__(settings, logger, checkpoint)
        self.feed = feed
        self._log_every = settings.trainer.log_every_steps or min(50, self.steps_per_epoch)
        self._window = Means(checkpoint.record["window"] if checkpoint else ())  # since the last training record
        self._epoch = feed.accumulator()
        if checkpoint:
            arrays = {name.removeprefix("loop/"): array for name, array in checkpoint.arrays.items()}
            self._epoch.restore(checkpoint.record["epoch"], arrays)
            feed.resume_at(checkpoint.record, arrays)

    @property
    def hyperparameter_key(self) -> Hashable:
        """Equal for Loops whose hyperparameters are, until the next validation."""
        feed, trainer = self.feed, self.settings.trainer
        extras = trainer.clip_norm, trainer.clip_value, trainer.ema_decay
        return feed.update.rule, feed.run_schedule, extras, self.progress.plateau["reductions"]

    def next_event(self, step: int) -> int:
        """The first step after this one at which there is something to log, validate or save."""
        periods = (self._period, self._save_every, self._log_every, self.steps_per_epoch)
        branch = self.settings.branch_step or 0
        last = min(branch, self.total_steps) if step < branch else self.total_steps
        return min(last, *(step + period - step % period for period in periods))

    def next_steps(self, limit: int, state: Callable[[], State]) -> list[Step]:
        first = self.progress.step
        if self.feed.source.needs_state:
            return [self.step_after(first, state())]
        periods = (self._period, self._save_every)
        count = min(limit, self.total_steps - first, *(period - first % period for period in periods))
        if first < (branch := self.settings.branch_step or 0):
            count = min(count, branch - first)
        return [self.step_after(step) for step in range(first, first + count)]

    def step_after(self, step: int, state: State | None = None) -> Step:
        """The update that follows `step` finished ones. It holds until the next validation."""
        draw = self.feed.draw(step, state)
        return Step(draw.microbatches, self.hyperparameters(step), draw.metrics, step, self.feed.rule_scalars)

    def hyperparameters(self, step: int) -> dict[str, float]:
        return self.feed.hyperparameters(step, self.progress.plateau["reductions"])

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
            self._epoch = self.feed.accumulator()

    def scoring(self, split: str) -> Iterator[Microbatch]:
        """Raises ScoringInterrupted between two microbatches, once `interrupt` has been called."""
        limit, step = self.settings.trainer.max_val_batches, self.progress.step
        if split != "val":  # which the best checkpoint scores
            limit, step = None, self.progress.best["step"] if self.progress.best else step
        for batch in self.feed.scoring(split, limit, step):
            if self.scoring_must_stop():
                self.interrupt()
                raise ScoringInterrupted
            yield batch

    def after_validation(self, scored: Iterable[tuple[Microbatch, Arrays]]) -> None:
        self.validated(self.feed.score(scored))

    def _unlogged(self) -> tuple[dict[str, Any], Arrays]:
        epoch, arrays = self._epoch.saved()
        position, its_arrays = self.feed.position()
        return {"window": self._window.saved(), "epoch": epoch, **position}, arrays | its_arrays
