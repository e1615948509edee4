"""Keeps mlrun's Loop in step with Lightning's loops.

Lightning saves from inside its hooks, when its counters are half advanced, and restores neither its loader nor any
generator. So the Bridge saves between steps, keeps the position itself, and seeds each step from that position.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from mlrun.engines.torch.callback_state import defines_hook, users_callbacks
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.trainer import Interrupted
from mlrun.errors import RunError
from mlrun.graph import State
from mlrun.tasks.lightning import loops
from mlrun.tasks.lightning.checkpoints import Store
from mlrun.tasks.lightning.logged_sums import add_logged_sums
from mlrun.tasks.lightning.logger import RunLogger
from mlrun.tasks.lightning.loops import Stock
from mlrun.tasks.lightning.parameters import train_pretrained_parts
from mlrun.tasks.lightning.probe import ends_epoch, ends_update, first_rate, stop_with_validation
from mlrun.tasks.lightning.project import Project
from mlrun.tasks.lightning.replay import Replay
from mlrun.tasks.lightning.watching import watch_objects
from mlrun.training.loop import Loop
from mlrun.training.scores import Means


class Bridge:
    """The first of the Trainer's callbacks."""

    def __init__(self, project: Project, loop: Loop, logger: RunLogger, store: Store) -> None:
        self._project, self._loop, self._logger, self._store = project, loop, logger, store
        self.position, self._ranks, self._settings = store.position(), RANKS.get(), loop.settings.trainer
        shortened = loop.total_steps != loop.settings.total_steps  # as for a dry run
        self._max_steps = loop.total_steps if shortened else self._settings.max_steps
        self._window, self._step_values = Means(self.position.window), dict[str, float]()
        self._unsettled = self._validated = self._diverged = False
        self._earlier_sums, self.position.sums = self.position.sums if self.position.batch else {}, {}
        self._before_validation: State | None = None
        self._final: State | None = None  # waits for the user's `on_train_end`
        self._measure(1)
        self.going = self._ranks.decide([not loop.done])[0]

    def attach(self, trainer: Any, device: torch.device) -> None:
        self._trainer, self.replay = trainer, Replay(self._project, self._store, trainer, device)
        epochs = trainer.fit_loop.epoch_loop
        loops.around(trainer.fit_loop, "on_advance_start", self._starting_epoch)
        loops.around(trainer.fit_loop, "on_run_end", self._ending)
        loops.around(epochs, "on_run_start", self._starting_batches)
        loops.around(epochs, "advance", self._advancing)
        loops.around(epochs.val_loop, "run", self._validating)
        loops.around(epochs.val_loop, "_store_dataloader_outputs", self._ending_loader)

    def save_final(self) -> None:
        if self._final:
            self._save(self._final)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        train_pretrained_parts(trainer)
        self.replay.on_fit_start()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        position = self.position
        self.replay.on_train_start(position)
        # Lightning counts an update after its validation, and starts no epoch once it has counted the last.
        behind = bool(position.owed and position.owed["unsettled"])
        loops.set_totals(trainer, position.batches, self._loop.progress.step - behind)
        loops.set_global_step(trainer, position.global_step - behind)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self.replay.reseed_alike(trainer.current_epoch, "epoch")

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

    def on_validation_batch_end(self, trainer: Any, module: Any, *batch: Any, **options: Any) -> None:
        if not loops.loop_of(trainer, "val").batch_progress.is_last_batch:
            self._poll()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._validated |= not trainer.sanity_checking

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self.going:  # Lightning has ended the run: by its length, or for a callback
            self._loop.total_steps, self._unsettled = self._loop.progress.step, True
            self._settle(trainer)
        if self._user_acts_at_end():
            self._before_end = watch_objects(trainer)

    def _starting_epoch(self, hooks: Stock) -> None:
        trainer, position = self._trainer, self.position
        if position.place[0] != trainer.current_epoch:  # the module cut the last epoch short
            position.epoch, position.batch = trainer.current_epoch, 0
        if position.batch == 0:
            self._earlier_sums = {}
        self._between_steps()
        self.replay.starting_epoch(position, hooks)

    def _starting_batches(self, start: Stock) -> None:
        """After every `on_train_epoch_start`, which may change the accumulation."""
        trainer, position = self._trainer, self.position
        fetcher = trainer.fit_loop._data_fetcher
        self.replay.starting_batches(position, fetcher, start, self._poll)
        if not math.isinf(trainer.num_training_batches):
            position.steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        self._measure(trainer.accumulate_grad_batches)
        if owed := position.owed:
            loops.set_global_step(trainer, position.global_step)
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = owed["last"]
            trainer.should_stop, self._unsettled = owed["should_stop"], owed["unsettled"]
            self._step_values, self._logger.pending = owed["step_values"], owed["records"]
            self._validated = owed["validated"]
            if self._loop.progress.step >= self._loop.total_steps:
                stop_with_validation(trainer)
            trainer.fit_loop.epoch_loop.on_advance_end(fetcher)
            position.owed, self._loop.validation_due = None, False

    def _advancing(self, advance: Stock) -> None:
        self._between_steps()
        self.replay.reseed("batch", self.position.batch)
        advance()
        if self._earlier_sums:
            add_logged_sums(self._trainer, self._earlier_sums)

    def _validating(self, validate: Stock) -> Any:
        """Validation may change attributes and even weights, so what a signal would save is taken before it."""
        trainer, loop = self._trainer, self._loop
        if trainer.sanity_checking:
            return validate()
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if not self.position.owed:
            owed = {"epoch": trainer.current_epoch, "batch": progress.current.ready, "last": progress.is_last_batch}
            owed |= {"should_stop": trainer.should_stop and loop.progress.step < loop.total_steps}
            owed |= {"unsettled": self._unsettled, "validated": self._validated}
            self._before_validation = self._snapshot(
                owed | {"step_values": self._step_values, "records": self._logger.pending}
            )
        self.replay.reseed("validation", progress.current.ready)
        results = validate()
        self._before_validation = None
        return results

    def _ending_loader(self, pool: Stock) -> None:
        """A loader that shares out its own rows may give another rank more batches, and that rank still polls."""
        while self._poll(reading=False):
            pass
        pool()

    def _poll(self, reading: bool = True) -> bool:
        """Stops all ranks if one has had a signal. Returns whether any is still reading."""
        interrupted, diverged, reading = self._ranks.decide([], [self._loop.interrupted, self._diverged, reading])
        if interrupted and reading and not diverged:
            self._loop.request_stop()
            if self._before_validation:
                self._loop.validation_due = True
                self._save(self._before_validation)
            raise Interrupted
        return reading

    def _ending(self, hooks: Stock) -> None:
        hooks()
        if self._user_acts_at_end() and self._ranks.decide([self._final is not None])[0]:
            self._final = self._store.after_end(self._trainer, self._final, self._before_end.changes())

    def _user_acts_at_end(self) -> bool:
        hooked = [self._project.module, *users_callbacks(self._trainer.callbacks).values()]
        return any(defines_hook(each, "on_train_end") for each in hooked)

    def _between_steps(self) -> None:
        if self._unsettled:
            self._settle(self._trainer)
        if not self.going and not self._ranks.decide([self._loop.finished])[0]:
            raise Interrupted
        if not self.going:
            self._trainer.should_stop = True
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
        unvalidated = "val" not in loop.settings.scored_splits and step % period == 0
        judged = self._validated or unvalidated or step >= loop.total_steps
        self._log(trainer, judged)
        if judged:
            loop.judge()
        if stop:
            loop.request_stop()
        self._unsettled = self._validated = False
        if self._ranks.decide([judged or loop.save_due])[0] and (state := self._snapshot()):
            if loop.finished and self._user_acts_at_end():
                self._final = state
            else:
                self._save(state)
        self.going = self._ranks.decide([not loop.done])[0]

    def _snapshot(self, owed: dict[str, Any] | None = None) -> State | None:
        """Every rank takes part, and rank 0 gets it."""
        trainer, window = self._trainer, self._window.saved()
        position = dataclasses.replace(self.position, global_step=trainer.global_step, window=window, owed=owed)
        return self._store.snapshot(trainer, position, lambda: self.replay.saved(position.place[1] > 0))

    def _save(self, state: State) -> None:
        self._store.state, self._final = state, None
        self._loop.save(state)

    def _log(self, trainer: Any, judged: bool) -> None:
        loop, pending = self._loop, self._logger.pending
        monitor, source = loop.settings.monitor, self._project.monitored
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

    def _measure(self, window: int) -> None:
        """The run's length follows the loader that Lightning really has, which may be split or reloaded."""
        loop, position, epochs = self._loop, self.position, self._settings.epochs
        limits = [self._max_steps] if self._max_steps else []
        if position.steps_per_epoch and epochs:
            left = (epochs - position.epoch) * position.steps_per_epoch - position.batch // window
            limits.append(loop.progress.step + max(left, position.epoch < epochs))
        loop.resize(position.steps_per_epoch or loop.steps_per_epoch, min(limits, default=loop.total_steps))
