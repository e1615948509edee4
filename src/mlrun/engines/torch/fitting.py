"""One `Trainer.fit` over the shared Loop. The Trainer runs epochs and callbacks; the Loop makes every decision."""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mlrun.data.dataset import nest
from mlrun.data.source import Microbatch
from mlrun.engines.torch.callback_log import Entry, Logged, reduced
from mlrun.engines.torch.devices import reseed, to_tensor
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.strategy import OneRank, reduction_named
from mlrun.engines.torch.trainer import Interrupted, lightning_for, mixed, running
from mlrun.graph import Arrays
from mlrun.training.engine import Step, Stepping
from mlrun.training.loop import ScoringInterrupted
from mlrun.training.step_loop import StepLoop

if TYPE_CHECKING:
    from mlrun.engines.torch.session import TorchSession


def fit_under_trainer(session: "TorchSession", loop: Stepping) -> None:
    pl = lightning_for(session.callbacks)
    module = mixed(Driver, pl.LightningModule)(session, loop)
    if not module.goes_on():
        return
    arguments = {
        "strategy": mixed(OneRank, pl.strategies.SingleDeviceStrategy)(session.device),
        "accelerator": session.device.type,
        "callbacks": list(session.callbacks),
        "max_epochs": math.ceil(loop.total_steps / loop.steps_per_epoch) if isinstance(loop, StepLoop) else -1,
        "num_sanity_val_steps": 0,
    }
    with running(pl, session.engine, **arguments) as trainer, _stopping_together(module.loop):
        trainer.fit(module, _Epoch(module))


@contextlib.contextmanager
def _stopping_together(loop: StepLoop | None) -> Iterator[None]:
    """Meanwhile a signal to any rank ends a validation on all, at the same microbatch."""
    if loop is None:
        yield
        return
    alone, ranks = loop.scoring_must_stop, RANKS.get()
    loop.scoring_must_stop = lambda: ranks.decide([], [alone()])[0]
    try:
        yield
    finally:
        loop.scoring_must_stop = alone


class _Epoch:
    """Sized, because Lightning prefetches from a loader that is not, and a step is valid only once it is due."""

    def __init__(self, driver: "Driver") -> None:
        self._driver = driver

    def __len__(self) -> int:
        return self._driver.loop.steps_per_epoch if self._driver.loop else sys.maxsize

    def __iter__(self) -> Iterator[Any]:
        return self._driver.batches()


class Driver:
    """The LightningModule that callbacks see, with the user's as `model`."""

    trainer: Any

    def __init__(self, session: "TorchSession", course: Stepping) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = session.network.module
        self._session, self._course, self._ranks = session, course, RANKS.get()
        # A Stepping may front several Loops, and then has no single step count or metrics to show.
        self.loop = course if isinstance(course, StepLoop) else None
        self._step: Step | None = None
        self._going, self._split = True, "train"
        self._kept, self._logged = session.callback_state, session.callback_state.log
        # The hooks that start a fit and an epoch run again on a resume, and then what they changed is put back.
        resumes = session.callbacks and self.loop and self.loop.progress.step
        self._resumed = session.state_with([session.attributes()]) if resumes else None
        # Which batch's hooks are running: a training step's, or a validation batch's, by its index and rows.
        self._in_step = False
        self._val_batch: tuple[int, int] | None = None

    def configure_optimizers(self) -> None:
        """The Session applies the update."""

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *,
        sync_dist: bool = False,
        batch_size: int | None = None,
        rank_zero_only: bool = False,
        **options: Any,
    ) -> None:
        """A callback's value joins the metric log after the step, or after the epoch that it is reduced over."""
        per_batch = self._in_step or self._val_batch is not None
        on_step, on_epoch = (
            self._in_step if on_step is None else on_step,
            not self._in_step if on_epoch is None else on_epoch,
        )
        if not (on_step or on_epoch) or (on_step and not per_batch):
            raise ValueError(f"self.log({name!r}) needs on_epoch=True, or on_step=True in a batch's hook")
        entry, reduction = Entry(name, on_step, on_epoch, logger is not False, per_batch), reduction_named(reduce_fx)
        if self._val_batch:
            index, rows = self._val_batch
            self._logged.add_batch(index, entry, Logged(float(value), batch_size or rows, reduction))
            return
        rows = sum(each.real for each in self._step.microbatches) if self._step and per_batch else 1
        logged = Logged(float(value), batch_size or rows, reduction)
        if sync_dist and not rank_zero_only:
            logged = reduced(self._ranks.gather(logged))
        self._logged.add(self._split, entry, logged)
        self._show(self._logged.shown)

    def log_dict(self, dictionary: Mapping[str, Any], *arguments: Any, **options: Any) -> None:
        for name, value in dictionary.items():
            self.log(name, value, *arguments, **options)

    def on_fit_start(self) -> None:
        if self.loop:
            progress = self.trainer.fit_loop.epoch_progress.current
            epoch = (self.loop.progress.step - self.loop.validation_due) // self.loop.steps_per_epoch
            progress.ready = progress.started = progress.processed = progress.completed = epoch
            self._show_progress()

    def on_train_start(self) -> None:
        if self._epoch_ends() and not self._course.validation_due:
            self._put_back()
        self._reseed("epoch")

    def batches(self) -> Iterator[Any]:
        self._put_back()
        self._kept.accept()
        if self._course.validation_due:  # a signal has cut it short
            self.trainer.should_stop, self._kept.should_stop = self._kept.should_stop, False
            self._end_step()
            if self._last_of_epoch():
                return
        while self._going:
            (self._step,) = self._course.next_steps(1, self._session.state)
            self._in_step = True
            self._reseed("step")
            yield self._shown(self._step.microbatches[self._ranks.rank :])
            if self._last_of_epoch():
                return

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, torch.Tensor]:
        step, own = self._step, self._session.own
        assert step is not None
        if own:
            step = step._replace(hyper={**step.hyper, "hyper/lr": own.rate(step.hyper["hyper/lr"])})
        (outcome,) = self._session.train([step], self._before_update if self._session.callbacks else None)
        self._course.after_steps([step], [outcome])
        if own and outcome.reports["finite"].any():
            own.tick("step")
            if self._epoch_ends():
                own.tick("epoch")
        self._show_progress()
        total = sum(each["objective"] for each in outcome.outputs)
        divisor = sum(each["divisor"] for each in outcome.outputs) if "divisor" in outcome.outputs[0] else np.int8(1)
        return {"loss": torch.tensor(total / np.where(divisor > 0, divisor, 1))}

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._in_step = False
        self._end_step()

    def _end_step(self) -> None:
        if self._course.validation_due:
            with contextlib.suppress(ScoringInterrupted), self._undone_if_interrupted():
                self._validate()
        if self._last_of_epoch() and not self._course.validation_due:
            self._logged.show_epoch("train")
            self._show(self._logged.shown)
        # At an epoch's end the checkpoint waits for what callbacks do then.
        if not self._last_of_epoch() or self._course.validation_due or (self.loop and self.loop.failure):
            self._settle()
        if not self._going and self.loop and not self.loop.finished:
            raise Interrupted

    def on_train_epoch_end(self) -> None:
        if self._going:
            self._settle()
        self.trainer.should_stop = not self._going
        self._reseed("epoch")

    def goes_on(self) -> bool:
        """Signals and clocks differ between ranks, so rank 0 decides for all."""
        return self._ranks.decide([not self._course.done])[0]

    def _settle(self) -> None:
        course, loop = self._course, self.loop
        if loop:
            stop, finish = self._ranks.decide([], [loop.stop_requested, self.trainer.should_stop])
            self.trainer.should_stop = False
            if stop:
                loop.request_stop()
            self._kept.should_stop = finish and loop.validation_due
            if not loop.validation_due:
                if finish:
                    loop.finish_early()
                for split, values in self._logged.take(self._last_of_epoch(), self._epoch_ends()):
                    loop.log(split, values)
        if self._ranks.decide([course.save_due])[0]:
            parts = self._ranks.gather((self._session.attributes(), self._kept.changes()))
            if self._ranks.rank == 0:
                self._kept.say_unsaved()
                course.save(self._session.state_with(*zip(*parts, strict=True)))
        self._going = self.goes_on()

    def _put_back(self) -> None:
        if self._resumed:
            self._session.load(self._resumed)
            self._kept.restore_loaded()
            self._resumed = None
            self._show_progress()

    @contextlib.contextmanager
    def _undone_if_interrupted(self) -> Iterator[None]:
        should_stop = self.trainer.should_stop
        try:
            with self._kept.undone_if_interrupted(), self._session.undone_if_interrupted():
                yield
        except ScoringInterrupted:
            self.trainer.should_stop = should_stop
            raise

    def _reseed(self, moment: str) -> None:
        """For callbacks that draw random numbers."""
        if self.loop and self._session.callbacks:
            reseed(self._session.device, getattr(self.loop.feed.source, "seed", 0), self.loop.progress.step, moment)

    def _validate(self) -> None:
        self._split = "val"
        self._reseed("validation")
        self._call("on_validation_start")
        self._call("on_validation_epoch_start")
        self._course.after_validation(self._scored())
        if self._session.callbacks:
            self._logged.pool_batches(self._ranks)
        loop = self.loop
        if self._session.own and loop and loop.settings.monitor:
            self._session.own.tick("validation", loop.progress.metrics.get(loop.settings.monitor, math.nan))
        self._show_progress()
        self._call("on_validation_epoch_end")
        self._call("on_validation_end")
        self._logged.end_validation()
        self._split = "train"

    def _scored(self) -> Iterator[tuple[Microbatch, Arrays]]:
        for index, (batch, outputs) in enumerate(self._session.scored(self._course.scoring("val"))):
            if self._session.callbacks and self._ranks.owns(index):
                shown, place = self._shown([batch]), index // self._ranks.size
                tensors = self._without_filler(batch, outputs)
                count = tensors["count"].sum() if "count" in tensors else batch.real
                loss = tensors["term/loss"].sum() / count
                results = {"loss": loss, "output": nest("prediction", tensors)}
                self._val_batch = index, batch.real
                with self.trainer.strategy.alone():
                    self._call("on_validation_batch_start", shown, place)
                    self._call("on_validation_batch_end", results, shown, place)
                self._val_batch = None
            yield batch, outputs

    def _before_update(self) -> None:
        own = self._session.own
        self._call("on_after_backward")
        self._call("on_before_optimizer_step", own.optimizer if own and own.descends else None)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self._session.callbacks:
            getattr(callback, hook)(self.trainer, self, *arguments)

    def _shown(self, batches: list[Microbatch]) -> tuple[Any, ...]:
        """The first microbatch, as the (x, y) that a callback expects."""
        if not self._session.callbacks or not batches:
            return ()
        tensors = self._without_filler(batches[0], batches[0].arrays)
        return nest("x", tensors), nest("y", tensors)

    def _without_filler(self, batch: Microbatch, arrays: Arrays) -> dict[str, torch.Tensor]:
        real = {name: each[: batch.real] if each.shape[:1] == (batch.rows,) else each for name, each in arrays.items()}
        return {name: to_tensor(array, self._session.device) for name, array in real.items()}

    def _show_progress(self) -> None:
        if self.loop and self._session.callbacks:
            progress = self.loop.progress
            self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = progress.step
            self._show(progress.metrics | self._logged.shown)

    def _show(self, metrics: Mapping[str, float]) -> None:
        self.trainer.callback_metrics.update({name: torch.tensor(each) for name, each in metrics.items()})

    def _last_of_epoch(self) -> bool:
        """A run's end is its last epoch's too, as callbacks see it."""
        return self._epoch_ends() or bool(self.loop and self.loop.finished)

    def _epoch_ends(self) -> bool:
        return self.loop is not None and self.loop.progress.step % self.loop.steps_per_epoch == 0
