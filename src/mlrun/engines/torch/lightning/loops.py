"""Reaching into Lightning's loops: their counters, and the moments for which they have no hook."""

from typing import TYPE_CHECKING, Any

from mlrun.engines.torch.trainer import mixed

if TYPE_CHECKING:
    from mlrun.engines.torch.lightning.bridge import Bridge


def set_epoch(trainer: Any, epoch: int) -> None:
    _set_count(trainer.fit_loop.epoch_progress.current, epoch)
    _set_count(trainer.fit_loop.epoch_progress.total, epoch)


def set_totals(trainer: Any, batches: int, updates: int, global_step: int) -> None:
    epochs = trainer.fit_loop.epoch_loop
    _set_count(epochs.batch_progress.total, batches)
    epochs._batches_that_stepped = updates
    epochs.automatic_optimization.optim_progress.optimizer.step.total.completed = global_step
    epochs.manual_optimization.optim_step_progress.total.completed = global_step


def _set_count(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count


def attach(bridge: "Bridge", trainer: Any) -> None:
    stock = trainer.fit_loop.epoch_loop
    trainer.fit_loop.epoch_loop = mixed(_EpochLoop, type(stock))(trainer, stock.min_steps, stock.max_steps)
    trainer.fit_loop.epoch_loop.bridge = bridge


class _EpochLoop:
    """Lightning's own, which also calls the Bridge before a loader starts, and around each batch."""

    bridge: "Bridge"
    trainer: Any
    batch_progress: Any

    def on_run_start(self, fetcher: Any) -> None:
        self.bridge.before_batches(self.trainer)
        super().on_run_start(fetcher)  # type: ignore[misc]
        done = self.bridge.position.batch
        for index in range(done):  # the only way to advance any loader, and its workers' generators with it
            self.bridge.reseed("batch", index)
            next(fetcher, None)
        _set_count(self.batch_progress.current, done)

    def advance(self, fetcher: Any) -> None:
        self.bridge.between_steps(self.trainer)
        self.bridge.reseed("batch", self.bridge.position.batch)
        super().advance(fetcher)  # type: ignore[misc]
        self.bridge.after_batch(self.trainer)
