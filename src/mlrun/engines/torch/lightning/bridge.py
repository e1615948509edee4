"""Keeps mlrun's Loop in step with Lightning's loops.

Lightning saves from inside its hooks, when its counters are half advanced, and restores neither its loader nor any
generator. So the Bridge saves between steps, keeps the position itself, and seeds each step from that position.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from mlrun.engines.torch.devices import reseed
from mlrun.engines.torch.lightning.loops import set_epoch, set_totals
from mlrun.engines.torch.lightning.probe import ends_epoch, ends_update, first_rate, stop_with_validation
from mlrun.engines.torch.lightning.project import Project
from mlrun.engines.torch.lightning.records import Records
from mlrun.engines.torch.lightning.totals import add_logged_sums, logged_sums, metric_states, restore_metrics
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.trainer import Interrupted
from mlrun.errors import RunError
from mlrun.training.loop import Loop
from mlrun.training.tally import Means


@dataclass
class Position:
    epoch: int = 0  # finished ones
    batch: int = 0  # finished ones, in this epoch
    batches: int = 0  # in all epochs
    global_step: int = 0
    steps_per_epoch: int | None = None
    window: list[Any] = field(default_factory=list)  # the losses since the last training record
    metrics: dict[str, float] = field(default_factory=dict)  # which schedulers and callbacks may read
    torchmetrics: dict[str, Any] = field(default_factory=dict)
    sums: dict[str, Any] = field(default_factory=dict)  # of what this epoch has logged


class Bridge:
    """The first of the Trainer's callbacks."""

    def __init__(
        self,
        project: Project,
        loop: Loop,
        records: Records,
        device: torch.device,
        position: Position,
        save: Callable[[Any, dict[str, Any]], None],
    ) -> None:
        self._project, self._loop, self._records, self._device, self._save = project, loop, records, device, save
        self.position, self._ranks, self._settings = position, RANKS.get(), loop.recipe.trainer
        shortened = loop.total_steps != loop.recipe.timetable.total_steps  # as for a dry run
        self._max_steps = loop.total_steps if shortened else self._settings.max_steps
        self._window, self._step_values = Means(position.window), dict[str, float]()
        self._unsettled = self._validated = self._diverged = False
        # Each rank adds up its own share, and only one saves.
        self._keeps_totals = self._ranks.size == 1
        self._earlier_metrics, self._earlier_sums = (
            (position.torchmetrics, position.sums) if self._keeps_totals else ({}, {})
        )
        self._measure(1)
        self.going = self._ranks.decide([not loop.done])[0]

    def reseed(self, *names: int | str) -> None:
        reseed(self._device, self._project.seed, self._ranks.rank, self.position.epoch, *names)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        position = self.position
        # The loaders are made next, and must be those of the epoch in which an unbroken run last made them.
        period = trainer.reload_dataloaders_every_n_epochs
        made_in = position.epoch - position.epoch % period if period else 0
        set_epoch(trainer, made_in)
        reseed(self._device, self._project.seed, self._ranks.rank, made_in, "order")
        set_totals(trainer, position.batches, self._loop.progress.step, position.global_step)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        set_epoch(trainer, self.position.epoch)
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in self.position.metrics.items()})

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self.position.epoch != trainer.current_epoch:  # the module cut the last epoch short
            self.position.epoch, self.position.batch = trainer.current_epoch, 0
        if self.position.batch == 0:
            self._earlier_sums = {}
            self._restore_metrics(module)
        self._measure_epoch(trainer)
        self.between_steps(trainer)

    def before_batches(self, trainer: Any) -> None:
        """After every other `on_train_epoch_start`, which may reset metrics or change the accumulation."""
        self._restore_metrics(trainer.lightning_module)
        self._measure_epoch(trainer)
        self.reseed("order")

    def after_batch(self, trainer: Any) -> None:
        if self._earlier_sums:
            add_logged_sums(trainer, self._earlier_sums)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._step_values = {"lr": first_rate(trainer)}

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if order := self._settings.track_grad_norm:
            grads = {path: each.grad for path, each in module.named_parameters() if each.grad is not None}
            norms = torch.stack([torch.linalg.vector_norm(grad, float(order)) for grad in grads.values()])
            self._step_values["grad_norm"] = float(torch.linalg.vector_norm(norms, float(order)))
            self._step_values |= {f"grad_norm/{path}": norm for path, norm in zip(grads, norms.tolist(), strict=True)}

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        position, loop = self.position, self._loop
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            value = float(loss.detach()) * trainer.accumulate_grad_batches  # which Lightning has divided it by
            self._window.add("loss", value)
            # The float16 scaler skips such a step and goes on.
            self._diverged |= not math.isfinite(value) and trainer.precision != "16-mixed"
        position.batches += 1
        position.epoch, position.batch = (
            (position.epoch + 1, 0) if ends_epoch(trainer, batch_idx) else (position.epoch, batch_idx + 1)
        )
        if ends_update(trainer, batch_idx):
            loop.progress.step += 1
            self._unsettled = True
            if loop.progress.step >= loop.total_steps:
                stop_with_validation(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._validated |= not trainer.sanity_checking

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self.going:  # Lightning has ended the run: by its length, or for a callback
            self._loop.total_steps, self._unsettled = self._loop.progress.step, True
            self._settle(trainer)

    def between_steps(self, trainer: Any) -> None:
        if self._unsettled:
            self._settle(trainer)
        if not self.going and not self._ranks.decide([self._loop.finished])[0]:
            raise Interrupted
        if not self.going:
            trainer.should_stop = True
            raise StopIteration  # how Lightning's loops are left

    def _settle(self, trainer: Any) -> None:
        loop, step = self._loop, self._loop.progress.step
        stop, diverged = self._ranks.decide([], [loop.stop_requested, self._diverged])
        if diverged:
            self.going = False
            loop.failure = RunError(
                f"Training diverged: the loss is not finite at step {step}. The last checkpoint has finite weights. "
                "Lower the module's learning rate, or set trainer.clip_norm."
            )
            return
        period = self._settings.validation_period(loop.steps_per_epoch)
        unvalidated = "val" not in loop.recipe.source.scored_splits and step % period == 0
        judged = self._validated or unvalidated or step >= loop.total_steps
        self._log(trainer, judged)
        if judged:
            loop.judge()
        if stop:
            loop.request_stop()
        self._unsettled = self._validated = False
        if self._ranks.decide([judged or loop.save_due])[0]:
            self.position.global_step, self.position.window = trainer.global_step, self._window.saved()
            self.position.metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
            if self._keeps_totals:
                self.position.torchmetrics = metric_states(trainer.lightning_module)
                self.position.sums = logged_sums(trainer) | self._earlier_sums if self.position.batch else {}
            self._save(trainer, asdict(self.position))
        self.going = self._ranks.decide([not loop.done])[0]

    def _log(self, trainer: Any, judged: bool) -> None:
        loop, pending = self._loop, self._records.pending
        monitor, source = loop.recipe.monitor, self._project.monitored
        if judged and monitor and source in trainer.callback_metrics:
            split, _, name = monitor.partition("/")
            pending.setdefault(split, {}).setdefault(name, float(trainer.callback_metrics[source]))
        if judged or self.position.batch == 0 or loop.progress.step % trainer.log_every_n_steps == 0:
            pending["train"] = self._window.values() | self._step_values | pending.get("train", {})
            self._window = Means()
        for split in sorted(pending):
            values = pending.pop(split)
            loop.log(split, values)
            if monitor and monitor.removeprefix(f"{split}/") in values:  # the Loop passes over names with a slash
                loop.progress.metrics[monitor] = values[monitor.removeprefix(f"{split}/")]

    def _restore_metrics(self, module: Any) -> None:
        if self._earlier_metrics:
            restore_metrics(module, self._earlier_metrics)
            self._earlier_metrics = {}

    def _measure_epoch(self, trainer: Any) -> None:
        if not math.isinf(trainer.num_training_batches):
            self.position.steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        self._measure(trainer.accumulate_grad_batches)

    def _measure(self, window: int) -> None:
        """The run's length follows the loader that Lightning really has, which may be split or reloaded."""
        loop, position, epochs = self._loop, self.position, self._settings.epochs
        limits = [self._max_steps] if self._max_steps else []
        if position.steps_per_epoch and epochs:
            left = (epochs - position.epoch) * position.steps_per_epoch - position.batch // window
            limits.append(loop.progress.step + max(left, position.epoch < epochs))
        loop.resize(position.steps_per_epoch or loop.steps_per_epoch, min(limits, default=loop.total_steps))
