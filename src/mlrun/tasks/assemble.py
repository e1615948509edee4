"""From a checked config to its Task. Whatever can be refused is refused here, before any folder exists."""

import pkgutil
from pathlib import Path

from mlrun.config.interpolation import refers_to
from mlrun.config.schema import Config, Target
from mlrun.config.user_code import locate
from mlrun.settings import SettingError
from mlrun.tasks.building import build_model
from mlrun.tasks.detection import is_datamodule, kind_of_class, kind_without_model
from mlrun.tasks.kinds import Kind
from mlrun.tasks.loading import TaskParts
from mlrun.tasks.runner import OwnRunner
from mlrun.tasks.shared import Shared
from mlrun.tasks.task import Task, Unsupported


def assemble(config: Config, folder: Path, fresh: bool = True, shared: Shared | None = None) -> Task:
    """`folder` is where the run will be. A run that is not `fresh` has a checkpoint, so it needs no `init_from`."""
    if own_runner(config):
        raise Unsupported("A command trains by itself, so mlrun sees no model, gradients or weights to work on.")
    for tracker in config.trackers:
        tracker.check()
    parts = TaskParts(config, folder, fresh, shared or Shared())
    return pkgutil.resolve_name(_kind(parts).build)(parts)


def own_runner(config: Config) -> type[OwnRunner] | None:
    """The Runner class that the config's kind brings, or None if it is one for `assemble`."""
    kind = kind_without_model(config)
    return pkgutil.resolve_name(kind.runner) if kind and kind.runner else None


def _kind(parts: TaskParts) -> Kind:
    config = parts.config
    if kind := kind_without_model(config):
        return kind
    # mlrun may be unable to read the data of a model that has loaders, so it first looks for one without the data.
    if isinstance(config.model, Target):
        named = locate(str(config.model), "model._target_")
        has_datamodule = parts.user_data and is_datamodule(parts.user_data.returned)
        if not isinstance(named, type) and has_datamodule and not refers_to(config.model.keys, "data:"):
            named = type(build_model(config, parts.runtime))
        if isinstance(named, type) and (kind := kind_of_class(named)) and kind.has_loaders:
            return kind
    if kind := kind_of_class(type(parts.model)):
        return kind
    if hasattr(parts.model, "rollout"):
        raise SettingError("data", "must be rollouts for a stochastic program. Set data=rollouts.")
    raise SettingError(
        "model._target_",
        f"must give an mlrun.nn.Module, a torch.nn.Module or a LightningModule, not {type(parts.model).__name__}.",
    )
