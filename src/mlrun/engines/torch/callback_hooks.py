"""Calls Lightning callbacks from mlrun's driver. Their `trainer` is a real Trainer that is never run."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from mlrun.data.dataset import nest
from mlrun.data.source import Microbatch
from mlrun.engines.torch.callback_module import CallbackModule
from mlrun.engines.torch.callback_strategy import OneRank
from mlrun.engines.torch.devices import reseed, to_tensor
from mlrun.engines.torch.hooks import TorchHooks
from mlrun.engines.torch.model_state import ModelState
from mlrun.engines.torch.patching import assigned
from mlrun.engines.torch.trainer import Interrupted, lightning_for, open_trainer, with_mixin
from mlrun.graph import Arrays
from mlrun.training.engine import Outcome, Step
from mlrun.training.loop import ScoringInterrupted
from mlrun.training.step_loop import StepLoop


@contextlib.contextmanager
def calling_callbacks(model: ModelState, loop: StepLoop) -> Iterator["CallbackHooks"]:
    """Surrounds a fit with the hooks that start and end one."""
    callbacks = model.callback_state.callbacks
    pl = lightning_for(callbacks)
    arguments = {
        "strategy": with_mixin(OneRank, pl.strategies.SingleDeviceStrategy)(model.device),
        "accelerator": model.device.type,
        "callbacks": list(callbacks),
        "max_epochs": math.ceil(loop.total_steps / loop.steps_per_epoch),
        "num_sanity_val_steps": 0,
    }
    with open_trainer(pl, model.engine, **arguments) as trainer:
        module = with_mixin(CallbackModule, pl.LightningModule)(model.network.module, model.callback_state.log)
        _set_up(pl, trainer, module.to(model.device), loop.steps_per_epoch)
        hooks = CallbackHooks(model, loop, trainer)
        try:
            hooks.start_fit()
            yield hooks
            if not loop.finished:  # which callbacks hear of as they do of a signal under Lightning
                raise Interrupted
            for hook in ("on_train_end", "on_fit_end"):
                hooks.call(hook)
            hooks.call("teardown", stage=trainer.state.fn)
        except BaseException as error:
            hooks.call("on_exception", error)
            raise
        finally:
            trainer.profiler.describe()


def _set_up(pl: Any, trainer: Any, module: Any, steps_per_epoch: int) -> None:
    """Gives the Trainer what `fit` would, as far as callbacks and profilers read it."""
    trainer.state.fn, trainer.training = pl.trainer.states.TrainerFn.FITTING, True
    trainer.state.status = pl.trainer.states.TrainerStatus.RUNNING
    module.trainer = trainer
    trainer.strategy.connect(module)
    trainer.strategy.setup_environment()
    trainer.fit_loop._combined_loader = pl.utilities.CombinedLoader(range(steps_per_epoch))
    trainer.fit_loop.max_batches = steps_per_epoch
    for callback in trainer.callbacks:
        callback.log, callback.log_dict = module.log, module.log_dict
    trainer.profiler._lightning_module = module
    trainer.profiler.setup(trainer.state.fn, trainer.local_rank if trainer.world_size > 1 else None, trainer.log_dir)


class CallbackHooks(TorchHooks):
    def __init__(self, model: ModelState, loop: StepLoop, trainer: Any) -> None:
        super().__init__(model, loop)
        self._trainer, self._module = trainer, trainer.lightning_module
        self._state, self._log = model.callback_state, model.callback_state.log
        # The hooks that start a fit and an epoch run again on a resume, and then what they changed is put back.
        self._resumed = (model.loaded or model.state()) if loop.progress.step else None
        self._in_epoch, self._val_turn = False, 0
        self._batch: tuple[Any, int] = (), 0  # the `batch` and `batch_idx` of the step that is being taken
        self._profiled = contextlib.ExitStack()

    def call(self, hook: str, *arguments: Any, **options: Any) -> None:
        for callback in self._trainer.callbacks:
            with self._trainer.profiler.profile(f"[Callback]{callback.state_key}.{hook}"):
                getattr(callback, hook)(self._trainer, self._module, *arguments, **options)

    def start_fit(self) -> None:
        self._set_epoch((self._loop.progress.step - self._loop.validation_due) // self._loop.steps_per_epoch)
        self._show_progress()
        self.call("setup", stage=self._trainer.state.fn)
        self.call("on_fit_start")
        self.call("on_train_start")
        if self._epoch_ends and not self._loop.validation_due:
            self._put_back()

    def before_step(self) -> None:
        if not self._in_epoch:
            self._in_epoch = True
            self._reseed("epoch")
            self.call("on_train_epoch_start")
            self._put_back()
            self._state.attributes.accept()  # a resume runs these hooks again, so what they made need not be saved

    def before_update(self, steps: list[Step]) -> list[Step]:
        (step,) = steps
        own, index = step.microbatches[self._ranks.rank :], step.number % self._loop.steps_per_epoch
        progress = self._trainer.fit_loop.epoch_loop.batch_progress
        progress.current.ready, progress.is_last_batch = index + 1, index + 1 == self._loop.steps_per_epoch
        self._batch = self._as_pair(own[0]) if own else (), index
        self._module.rows = sum(each.real for each in step.microbatches)
        self._reseed("step")
        self.call("on_train_batch_start", *self._batch)
        for action in ("run_training_batch", "[Strategy]OneRank.training_step"):  # torch's profiler counts the latter
            self._profiled.enter_context(self._trainer.profiler.profile(action))
        return super().before_update(steps)

    def after_backward(self) -> None:
        self.call("on_after_backward")
        self.call("on_before_optimizer_step", self._model.optimizer.torch_optimizer)

    def after_update(self, outcomes: Sequence[Outcome]) -> None:
        super().after_update(outcomes)
        self._profiled.close()
        self._show_progress()
        outputs = outcomes[0].outputs
        total = sum(each["objective"] for each in outputs)
        divisor = sum(each["divisor"] for each in outputs) if "divisor" in outputs[0] else np.int8(1)
        self.call("on_train_batch_end", {"loss": torch.tensor(total / np.where(divisor > 0, divisor, 1))}, *self._batch)
        self._module.rows = None

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        should_stop = self._trainer.should_stop
        self._module.split, self._trainer.validating, self._val_turn = "val", True, 0
        try:
            with self._state.undone_if_interrupted(), self._model.undone_if_interrupted():
                self._reseed("validation")
                self.call("on_validation_start")
                self.call("on_validation_epoch_start")
                with self._scoring():
                    yield
                self._log.pool_batches(self._ranks)
                self._show_progress()
                self.call("on_validation_epoch_end")
                self.call("on_validation_end")
                self._log.end_validation()
        except ScoringInterrupted:
            self._trainer.should_stop = should_stop
            raise
        finally:
            self._module.split, self._trainer.training = "train", True

    def after_scoring(self, batches: Sequence[Microbatch], outputs: Sequence[Arrays]) -> None:
        for batch, arrays in zip(batches, outputs, strict=True):
            pair, tensors = self._as_pair(batch), self._real_rows(batch, arrays)
            count = tensors["count"].sum() if "count" in tensors else batch.real
            results = {"loss": tensors["term/loss"].sum() / count, "output": nest("prediction", tensors)}
            self._module.rows, self._module.val_index = batch.real, self._val_turn * self._ranks.size + self._ranks.rank
            with assigned(self._trainer.strategy, alone=True):
                self.call("on_validation_batch_start", pair, self._val_turn)
                self.call("on_validation_batch_end", results, pair, self._val_turn)
            self._module.rows = self._module.val_index = None
            self._val_turn += 1

    def after_step(self) -> None:
        """The checkpoint that follows holds what callbacks do at the end of an epoch."""
        loop = self._loop
        self._heed_should_stop()
        if (self._epoch_ends or loop.finished) and not (loop.validation_due or loop.failure):
            self._log.show_epoch("train")
            self._module.show(self._log.shown)
            self.call("on_train_epoch_end")
            self._in_epoch = False
            self._set_epoch(self._trainer.current_epoch + 1)
            self._heed_should_stop()
        if not loop.validation_due:
            for split, values in self._log.take(not self._in_epoch, self._epoch_ends):
                loop.log(split, values)
        super().after_step()

    def _heed_should_stop(self) -> None:
        """A callback's request on any rank stands, also in a checkpoint, until the run has completed."""
        asked = self._ranks.decide([], [self._trainer.should_stop or self._state.should_stop])[0]
        if asked and not self._loop.validation_due:
            self._loop.finish_early()
        self._trainer.should_stop, self._state.should_stop = False, asked and not self._loop.finished

    def _put_back(self) -> None:
        if self._resumed:
            self._model.load(self._resumed)
            self._model.optimizer.restore()
            self._state.restore_loaded()
            self._resumed = None
            self._show_progress()
            if self._state.should_stop and not self._loop.validation_due:
                self._loop.finish_early()

    def _reseed(self, moment: str) -> None:
        """Seeds the global generators, for callbacks that draw random numbers."""
        reseed(self._model.device, getattr(self._loop.feed.source, "seed", 0), self._loop.progress.step, moment)

    def _as_pair(self, batch: Microbatch) -> tuple[Any, Any]:
        """The microbatch as the (x, y) that a callback expects."""
        tensors = self._real_rows(batch, batch.arrays)
        return nest("x", tensors), nest("y", tensors)

    def _real_rows(self, batch: Microbatch, arrays: Arrays) -> dict[str, torch.Tensor]:
        real = {name: each[: batch.real] if each.shape[:1] == (batch.rows,) else each for name, each in arrays.items()}
        return {name: to_tensor(array, self._model.device) for name, array in real.items()}

    def _set_epoch(self, epoch: int) -> None:
        progress = self._trainer.fit_loop.epoch_progress.current
        progress.ready = progress.started = progress.processed = progress.completed = epoch

    def _show_progress(self) -> None:
        """Brings `trainer.global_step` and `trainer.callback_metrics` up to date."""
        progress = self._loop.progress
        self._trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = progress.step
        self._module.show(progress.metrics | self._log.shown)
