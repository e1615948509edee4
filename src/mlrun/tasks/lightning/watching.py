"""Which of a Lightning project's objects have their plain attributes saved."""

from typing import Any

import torch

from mlrun.engines.torch.attributes import Attributes
from mlrun.engines.torch.callback_state import is_trainers, users_callbacks
from mlrun.engines.torch.trainer import package_of
from mlrun.tasks.lightning.loops import loop_of

# What the Trainer keeps on modules, DataModules and callbacks.
_LIGHTNINGS = {
    *("_current_fx_name", "_metric_attributes", "_param_requires_grad_state", "_device", "_dtype", "_hparams_initial"),
    *("_trainer", "trainer", "log", "log_dict", "forward", "_last_time_checked"),
}


def watch_objects(trainer: Any) -> Attributes:
    """The module, the DataModule and the callbacks."""
    return Attributes(_objects(trainer), lambda *attribute: _is_managed(trainer, *attribute))


def watch_loaders(trainer: Any, split: str) -> Attributes:
    """With their samplers, generators and data sets."""
    elsewhere = {id(each) for each in _objects(trainer).values()}
    loaders = loop_of(trainer, split)._combined_loader.flattened

    def skip(owner: Any, name: str, value: Any) -> bool:
        return id(value) in elsewhere or _is_managed(trainer, owner, name, value)

    return Attributes({f"{split} loader {index}": loader for index, loader in enumerate(loaders)}, skip)


def _objects(trainer: Any) -> dict[str, Any]:
    data = {} if trainer.datamodule is None or is_trainers(trainer.datamodule) else {"data": trainer.datamodule}
    return {"model": trainer.lightning_module, **data, **users_callbacks(trainer.callbacks)}


def _is_managed(trainer: Any, owner: Any, name: str, value: Any) -> bool:
    """Whether the Trainer makes or saves this attribute itself."""
    if isinstance(owner, torch.utils.data.DataLoader) and name in ("_iterator", "worker_init_fn", "persistent_workers"):
        return True
    if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return value in (*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs))
    return (name in _LIGHTNINGS and package_of(owner) is not None) or is_trainers(value)
