"""One `Trainer.fit` over the shared Loop. The Trainer runs epochs and callbacks; the Loop makes every decision."""

import contextlib
import logging
import math
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mlrun.data.dataset import nest
from mlrun.data.source import Microbatch
from mlrun.engines.torch.callback_log import CallbackLog, Logged
from mlrun.engines.torch.devices import to_tensor
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.strategy import OneRank, reduction_named
from mlrun.engines.torch.trainer import Interrupted, lightning_for, mixed, running
from mlrun.graph import Arrays
from mlrun.training.engine import Course, Step
from mlrun.training.loop import Loop, ScoringInterrupted

if TYPE_CHECKING:
    from mlrun.engines.torch.handle import TorchHandle

log = logging.getLogger(__name__)


def fit_under_trainer(handle: "TorchHandle", loop: Course) -> None:
    pl = lightning_for(handle.callbacks)
    module = mixed(Driver, pl.LightningModule)(handle, loop)
    if not module.goes_on():
        return
    arguments = {
        "strategy": mixed(OneRank, pl.strategies.SingleDeviceStrategy)(handle.device),
        "accelerator": handle.device.type,
        "callbacks": list(handle.callbacks),
        "max_epochs": math.ceil(loop.total_steps / loop.steps_per_epoch) if isinstance(loop, Loop) else -1,
        "num_sanity_val_steps": 0,
    }
    with running(pl, handle.engine, **arguments) as trainer, _stopping_together(module.loop):
        trainer.fit(module, _Epoch(module))


@contextlib.contextmanager
def _stopping_together(loop: Loop | None) -> Iterator[None]:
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

    def __init__(self, handle: "TorchHandle", course: Course) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model = handle.network.module
        self._handle, self._course, self._ranks = handle, course, RANKS.get()
        # A Course may front several Loops, and then has no single step count or metrics to show.
        self.loop = course if isinstance(course, Loop) else None
        self._step: Step | None = None
        self._going, self._split = True, "train"
        self._logged, self._warned = CallbackLog(self._ranks), set[str]()
        # Which batch's hooks are running: a training step's, or a validation batch's, by its index and rows.
        self._in_step = False
        self._val_batch: tuple[int, int] | None = None

    def configure_optimizers(self) -> None:
        """The Handle applies the update."""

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
        """A callback's value joins the metric log after the step."""
        if self._val_batch:
            index, rows = self._val_batch
            self._logged.add_batch(index, name, Logged(float(value), batch_size or rows, reduction_named(reduce_fx)))
            return
        if on_epoch and self._in_step and name not in self._warned and self._ranks.rank == 0:
            self._warned.add(name)
            log.warning(
                "A callback logs %r with on_epoch=True, but it is written at each step. "
                "For an epoch's figure, log it in on_train_epoch_end.",
                name,
            )
        logged = Logged(float(value), batch_size or 1, reduction_named(reduce_fx))
        self._show(self._logged.add(self._split, name, logged, every_rank=sync_dist and not rank_zero_only))

    def log_dict(self, dictionary: Mapping[str, Any], *arguments: Any, **options: Any) -> None:
        for name, value in dictionary.items():
            self.log(name, value, *arguments, **options)

    def on_fit_start(self) -> None:
        if self.loop:
            progress = self.trainer.fit_loop.epoch_progress.current
            epoch = (self.loop.progress.step - self.loop.validation_due) // self.loop.steps_per_epoch
            progress.ready = progress.started = progress.processed = progress.completed = epoch
            self._show_progress()

    def batches(self) -> Iterator[Any]:
        if self._course.validation_due:  # a signal has cut it short
            self._end_step()
            if self._epoch_ends():
                return
        while self._going:
            (self._step,) = self._course.next_steps(1, self._handle.state)
            self._in_step = True
            yield self._shown(self._step.microbatches[self._ranks.rank :])
            if self._epoch_ends():
                return

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, torch.Tensor]:
        step, own = self._step, self._handle.own
        assert step is not None
        if own:
            step = step._replace(hyper={**step.hyper, "hyper/lr": own.rate(step.hyper["hyper/lr"])})
        (outcome,) = self._handle.train([step], self._before_update if self._handle.callbacks else None)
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
            with contextlib.suppress(ScoringInterrupted), self._handle.undone_if_interrupted():
                self._validate()
        # At an epoch's end the checkpoint waits for what callbacks do then.
        if not self._epoch_ends() or self._course.validation_due or (self.loop and self.loop.failure):
            self._settle()
        if not self._going and self.loop and not self.loop.finished:
            raise Interrupted

    def on_train_epoch_end(self) -> None:
        if self._going:
            self._settle()
        self.trainer.should_stop = not self._going

    def goes_on(self) -> bool:
        """Signals and clocks differ between ranks, so rank 0 decides for all."""
        return self._ranks.decide([not self._course.done])[0]

    def _settle(self) -> None:
        course, loop = self._course, self.loop
        if loop:
            if not loop.validation_due:
                for split, values in self._logged.take().items():
                    loop.log(split, values)
            stop, finish = self._ranks.decide([], [loop.stop_requested, self.trainer.should_stop])
            self.trainer.should_stop = False
            if stop:
                loop.request_stop()
            if finish:
                loop.finish_early()
        if self._ranks.decide([course.save_due])[0]:
            attributes = self._ranks.gather(self._handle.attributes())
            if self._ranks.rank == 0:
                course.save(self._handle.state_with(attributes))
        self._going = self.goes_on()

    def _validate(self) -> None:
        self._split = "val"
        self._call("on_validation_start")
        self._call("on_validation_epoch_start")
        self._course.after_validation(self._scored())
        if self._handle.callbacks:
            self._logged.pool_batches()
        loop = self.loop
        if self._handle.own and loop and loop.recipe.monitor:
            self._handle.own.tick("validation", loop.progress.metrics.get(loop.recipe.monitor, math.nan))
        self._show_progress()
        self._call("on_validation_epoch_end")
        self._call("on_validation_end")
        self._split = "train"

    def _scored(self) -> Iterator[tuple[Microbatch, Arrays]]:
        for index, (batch, outputs) in enumerate(self._handle.scored(self._course.scoring("val"))):
            if self._handle.callbacks and self._ranks.owns(index):
                shown, place = self._shown([batch]), index // self._ranks.size
                tensors = {name: to_tensor(array, self._handle.device) for name, array in outputs.items()}
                count = tensors["count"][: batch.real].sum() if "count" in tensors else batch.real
                loss = tensors["term/loss"][: batch.real].sum() / count
                results = {"loss": loss, "output": nest("prediction", tensors)}
                self._val_batch = index, batch.real
                with self.trainer.strategy.alone():
                    self._call("on_validation_batch_start", shown, place)
                    self._call("on_validation_batch_end", results, shown, place)
                self._val_batch = None
            yield batch, outputs

    def _before_update(self) -> None:
        own = self._handle.own
        self._call("on_after_backward")
        self._call("on_before_optimizer_step", own.optimizer if own and own.descends else None)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self._handle.callbacks:
            getattr(callback, hook)(self.trainer, self, *arguments)

    def _shown(self, batches: list[Microbatch]) -> tuple[Any, ...]:
        """The first microbatch, as the (x, y) that a callback expects."""
        if not self._handle.callbacks or not batches:
            return ()
        tensors = {name: to_tensor(array, self._handle.device) for name, array in batches[0].arrays.items()}
        return nest("x", tensors), nest("y", tensors)

    def _show_progress(self) -> None:
        if self.loop and self._handle.callbacks:
            progress = self.loop.progress
            self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = progress.step
            self._show(progress.metrics | self._logged.shown())

    def _show(self, metrics: Mapping[str, float]) -> None:
        self.trainer.callback_metrics.update({name: torch.tensor(each) for name, each in metrics.items()})

    def _epoch_ends(self) -> bool:
        return self.loop is not None and self.loop.progress.step % self.loop.steps_per_epoch == 0
