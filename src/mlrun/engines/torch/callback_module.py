"""The `pl_module` that the callbacks of a portable or torch model are handed."""

from collections.abc import Mapping
from typing import Any

import torch

from mlrun.engines.torch.callback_log import CallbackLog, Entry, Logged, reduced
from mlrun.engines.torch.callback_strategy import reduction_named
from mlrun.engines.torch.ranks import RANKS


class CallbackModule:
    """It is mixed with a LightningModule, holds the user's model as `model`, and takes `self.log` calls."""

    trainer: Any

    def __init__(self, model: torch.nn.Module, log: CallbackLog) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self._log = model, log
        # Whose hooks are running: the split, and in a batch's hooks its rows and, for a validation batch, its index.
        self.split = "train"
        self.rows: int | None = None
        self.val_index: int | None = None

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
        per_batch = self.rows is not None
        in_step = per_batch and self.split == "train"
        on_step = in_step if on_step is None else on_step
        on_epoch = not in_step if on_epoch is None else on_epoch
        if not (on_step or on_epoch) or (on_step and not per_batch):
            raise ValueError(f"self.log({name!r}) needs on_epoch=True, or on_step=True in a batch's hook")
        entry = Entry(name, on_step, on_epoch, logger is not False, per_batch)
        logged = Logged(float(value), batch_size or self.rows or 1, reduction_named(reduce_fx))
        if self.val_index is not None:
            self._log.add_batch(self.val_index, entry, logged)
            return
        if sync_dist and not rank_zero_only:
            logged = reduced(RANKS.get().gather(logged))
        self._log.add(self.split, entry, logged)
        self.show(self._log.shown)

    def log_dict(self, dictionary: Mapping[str, Any], *arguments: Any, **options: Any) -> None:
        for name, value in dictionary.items():
            self.log(name, value, *arguments, **options)

    def show(self, metrics: Mapping[str, float]) -> None:
        self.trainer.callback_metrics.update({name: torch.tensor(each) for name, each in metrics.items()})
