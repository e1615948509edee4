"""From a checked config to its Task. Whatever can be refused is refused here, before any folder exists."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlrun.config.schema import Config, Target
from mlrun.config.user_code import locate
from mlrun.data.dataset import Dataset
from mlrun.models.builtin import CNN, MLP, ResNet
from mlrun.settings import SettingError
from mlrun.tasks.batched import with_batches
from mlrun.tasks.building import build_model
from mlrun.tasks.kinds import LIGHTNING, PORTABLE, TORCH, is_datamodule, kind_of_class, trains_on_rollouts
from mlrun.tasks.loading import DataLoading, waits_for
from mlrun.tasks.portable.task import portable_task
from mlrun.tasks.shared import Shared
from mlrun.tasks.task import Task
from mlrun.tasks.user_data import UserData


def assemble(config: Config, folder: Path, fresh: bool = True, shared: Shared | None = None) -> Task:
    """`folder` is where the run will be. A run that is not `fresh` has a checkpoint, so it needs no `init_from`."""
    for tracker in config.trackers:
        tracker.check()
    known: dict[str, Any] = {"run:dir": str(folder)}
    if trains_on_rollouts(config):
        from mlrun.tasks.rollouts import rollout_task

        return rollout_task(config, known, fresh)
    loading = DataLoading(config, folder, fresh, shared or Shared(), known)
    if _is_lightning(config, loading.own, known):
        return _lightning_task(config, known, fresh, loading.own)
    data, own = loading.dataset()
    resolved = _with_loss_for(config, data)
    known["data:input_shape"] = data.input_shape
    known["data:num_outputs"] = (
        data.num_outputs if isinstance(resolved.loss, Target) else resolved.loss.num_outputs(data)
    )
    model = build_model(resolved, known)
    kind = kind_of_class(type(model))
    if kind is PORTABLE:
        return portable_task(with_batches(resolved, model, data, own, known, fresh, kind.default_engine))
    if kind is TORCH:
        batched = with_batches(resolved, model, data, own, known, fresh, kind.default_engine)
        from mlrun.tasks.torch.task import torch_task

        return torch_task(batched)
    if kind is LIGHTNING:  # from a factory function
        return _lightning_task(config, known, fresh, loading.own)
    if hasattr(model, "rollout"):
        raise SettingError("data", "must be rollouts for a stochastic program. Set data=rollouts.")
    raise SettingError(
        "model._target_",
        f"must give an mlrun.nn.Module, a torch.nn.Module or a LightningModule, not {type(model).__name__}.",
    )


def _with_loss_for(config: Config, data: Dataset) -> Config:
    if not isinstance(config.loss, Target):
        config = dataclasses.replace(config, loss=config.loss.resolved(data))
    if data.preprocessing.get("kind") == "text" and isinstance(config.model, MLP | CNN | ResNet):
        raise SettingError("model", f"is {config.model.name}, which cannot predict text. Use model=gpt.")
    return config


def _lightning_task(config: Config, known: dict[str, Any], fresh: bool, own: UserData | None) -> Task:
    from mlrun.tasks.lightning.task import lightning_task

    return lightning_task(config, known, fresh, own)


def _is_lightning(config: Config, own: UserData | None, known: Mapping[str, Any]) -> bool:
    """Whether that shows before the data is read, which mlrun may be unable to do for such a model."""
    if not isinstance(config.model, Target):
        return False
    named = locate(str(config.model), "model._target_")
    if isinstance(named, type):
        return kind_of_class(named) is LIGHTNING
    if own and is_datamodule(own.returned) and not waits_for("data:", config.model):
        return kind_of_class(type(build_model(config, known))) is LIGHTNING
    return False
