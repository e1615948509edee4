"""Reaching into Lightning's loops: their counters, and the moments for which they have no hook."""

import functools
from collections.abc import Callable
from typing import Any

Stock = Callable[[], Any]


def around(owner: Any, name: str, wrapper: Callable[[Stock], Any]) -> None:
    """From now on `wrapper` is called in place of the method, and is given the call that Lightning meant to make."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(functools.partial(method, *arguments, **options)))


def after_setup(trainer: Any, wrapper: Callable[[Stock], Any]) -> None:
    """Wraps the loading of a checkpoint's weights, which follows the `setup` hooks whether there is one or not."""
    around(trainer._checkpoint_connector, "_restore_modules_and_callbacks", wrapper)


def loop_of(trainer: Any, split: str) -> Any:
    """The one that makes and holds a split's loaders."""
    return trainer.fit_loop if split == "train" else trainer.fit_loop.epoch_loop.val_loop


def makes_loaders(trainer: Any, split: str) -> bool:
    """Whether `setup_data` would now ask for them."""
    loop = loop_of(trainer, split)
    due = loop._combined_loader is None or getattr(loop, f"_should_reload_{split}_dl")
    return bool(due) and (split == "train" or trainer.enable_validation)


def set_epoch(trainer: Any, epoch: int) -> None:
    _set_count(trainer.fit_loop.epoch_progress.current, epoch)
    _set_count(trainer.fit_loop.epoch_progress.total, epoch)


def set_batch(trainer: Any, finished: int) -> None:
    _set_count(trainer.fit_loop.epoch_loop.batch_progress.current, finished)
    if finished:  # or Lightning would start its sums again, as in an epoch's first batch
        trainer._logger_connector._first_loop_iter = False


def set_totals(trainer: Any, batches: int, updates: int) -> None:
    _set_count(trainer.fit_loop.epoch_loop.batch_progress.total, batches)
    trainer.fit_loop.epoch_loop._batches_that_stepped = updates


def set_global_step(trainer: Any, step: int) -> None:
    epochs = trainer.fit_loop.epoch_loop
    epochs.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    epochs.manual_optimization.optim_step_progress.total.completed = step


def _set_count(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count
