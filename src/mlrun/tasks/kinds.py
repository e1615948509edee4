"""The kinds of task, and what other packages may know of one without building it. This module imports no torch."""

import inspect
from dataclasses import dataclass
from typing import Any

from mlrun import nn
from mlrun.config.schema import Config, Target
from mlrun.config.user_code import locate


@dataclass(frozen=True)
class Kind:
    tier: str  # as it is printed, and recorded in run.json
    default_engine: str  # what `engine: auto` stands for
    computes_loss: bool = False  # and its metrics, so the `loss` and `metrics` sections do not apply
    has_loaders: bool = False  # of its own, so its data is known only by their lengths, and only by building the Task
    has_rows: bool = True  # False if it makes fresh data at every step, and so has no splits


PORTABLE = Kind("portable", "numpy")
TORCH = Kind("torch", "torch")
LIGHTNING = Kind("lightning", "torch", computes_loss=True, has_loaders=True)
ROLLOUTS = Kind("portable", "numpy", computes_loss=True, has_rows=False)


def recorded_kind(tier: str, data: str) -> Kind:
    """The kind of a stored run, from the `tier` and `data` of its run.json. Portable for a run that has not begun."""
    if data == "rollouts":
        return ROLLOUTS
    return next((kind for kind in (TORCH, LIGHTNING) if kind.tier == tier), PORTABLE)


def trains_on_rollouts(config: Config) -> bool:
    """Whether the data has no rows. Unlike `kind_of`, this imports none of the user's code."""
    return not isinstance(config.data, Target) and config.data.name == "rollouts"


def kind_of(config: Config) -> Kind | None:
    """None if only building the model would tell. The user's code must be importable, but none of it is called."""
    if trains_on_rollouts(config):
        return ROLLOUTS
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
