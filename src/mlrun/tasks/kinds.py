"""The kinds of task, and what other packages may know of one without building it. This module imports no torch."""

import inspect
from dataclasses import dataclass
from typing import Any

from mlrun import nn
from mlrun.config.schema import Config, Target
from mlrun.config.user_code import locate


@dataclass(frozen=True, kw_only=True)
class Kind:
    tier: str  # as it is printed, and recorded in run.json
    # Both are "module:name" and imported on first use, since they may need torch.
    build: str  # a function from TaskParts to the Task
    predictor: str  # the Predictor class of a stored run
    default_engine: str  # what `engine: auto` stands for
    computes_loss: bool = False  # and its metrics, so the `loss` and `metrics` sections do not apply
    has_loaders: bool = False  # so its data is known only by their lengths, and only by building the Task
    has_rows: bool = True  # False if it makes fresh data at every step, and so has no splits
    takes_any_length: bool = False  # of token sequences, and not only that of its training data
    cannot_predict: str = ""  # why, and what to do instead


PORTABLE = Kind(
    tier="portable",
    build="mlrun.tasks.portable.task:portable_task",
    predictor="mlrun.tasks.portable.predictor:PortablePredictor",
    default_engine="numpy",
)
TORCH = Kind(
    tier="torch",
    build="mlrun.tasks.torch.task:torch_task",
    predictor="mlrun.tasks.torch.predictor:TorchPredictor",
    default_engine="torch",
    takes_any_length=True,
)
LIGHTNING = Kind(
    tier="lightning",
    build="mlrun.tasks.lightning.task:lightning_task",
    predictor="mlrun.tasks.lightning.predictor:LightningPredictor",
    default_engine="torch",
    computes_loss=True,
    has_loaders=True,
    takes_any_length=True,
)
ROLLOUTS = Kind(
    tier="portable",
    build="mlrun.tasks.rollouts.task:rollout_task",
    predictor="mlrun.tasks.rollouts.predictor:RolloutPredictor",
    default_engine="numpy",
    computes_loss=True,
    has_rows=False,
    cannot_predict="trained a stochastic program, which has no inputs to {doing}. `mlrun show` has what it learnt, "
    "`mlrun export --out weights.safetensors` its weights, and mlrun.load(RUN).program runs it.",
)


def recorded_kind(tier: str, data: str) -> Kind:
    """The kind of a stored run, from the `tier` and `data` of its run.json. Portable for a run that has not begun."""
    if data == "rollouts":
        return ROLLOUTS
    return next((kind for kind in (TORCH, LIGHTNING) if kind.tier == tier), PORTABLE)


def kind_without_model(config: Config) -> Kind | None:
    """The kind that the settings select whatever the model's class is, if there is one."""
    return ROLLOUTS if trains_on_rollouts(config) else None


def trains_on_rollouts(config: Config) -> bool:
    """Whether the data has no rows. Unlike `kind_of`, this imports none of the user's code."""
    return not isinstance(config.data, Target) and config.data.name == "rollouts"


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
