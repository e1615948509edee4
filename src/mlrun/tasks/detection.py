"""Which kind of task a config or a model is, told without importing torch for those who do not use it."""

import inspect
from typing import Any

from mlrun import nn
from mlrun.config.schema import Config, Target
from mlrun.config.user_code import locate
from mlrun.tasks.kinds import COMMAND, LIGHTNING, PORTABLE, ROLLOUTS, TORCH, Kind


def kind_without_model(config: Config) -> Kind | None:
    """The kind that the settings select whatever the model's class is, if there is one."""
    if config.command:
        return COMMAND
    return ROLLOUTS if not isinstance(config.data, Target) and config.data.name == "rollouts" else None


def has_rows(config: Config) -> bool:
    """Unlike `kind_of`, this and `can_overfit` import none of the user's code."""
    return (kind_without_model(config) or PORTABLE).has_rows


def can_overfit(config: Config) -> bool:
    return (kind_without_model(config) or PORTABLE).can_overfit


def kind_of(config: Config) -> Kind | None:
    """None if only building the model would tell. The user's code must be importable, but none of it is called."""
    if kind := kind_without_model(config):
        return kind
    if not isinstance(config.model, Target):
        return PORTABLE
    named = locate(str(config.model), "model._target_")
    if isinstance(named, type):
        return kind_of_class(named)
    if not inspect.isfunction(named):
        return None
    # A factory builds from what it can name.
    names, visible = set(named.__code__.co_names), named.__globals__
    kinds = {kind_of_class(value) for name, value in visible.items() if name in names and isinstance(value, type)}
    if LIGHTNING in kinds:
        return LIGHTNING
    modules = {_module_of(value) for value in visible.values()}
    sees_torch = TORCH in kinds or "torch" in names | {module.partition(".")[0] for module in modules}
    return PORTABLE if (PORTABLE in kinds or "mlrun.nn" in modules) and not sees_torch else None


def kind_of_class(model_class: type) -> Kind | None:
    if issubclass(model_class, nn.Module):
        return PORTABLE
    if _descends_from(model_class, "LightningModule", "lightning"):
        return LIGHTNING
    return TORCH if _descends_from(model_class, "Module", "torch") else None


def is_datamodule(given: Any) -> bool:
    return _descends_from(type(given), "LightningDataModule", "lightning")


def _descends_from(derived: type, name: str, library: str) -> bool:
    return any(base.__name__ == name and library in base.__module__.partition(".")[0] for base in derived.__mro__)


def _module_of(value: object) -> str:
    return str(value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", ""))
