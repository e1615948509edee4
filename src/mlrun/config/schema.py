"""The whole config, checked. Each section's keys are declared beside the component that reads them."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from mlrun.config.command import CommandSettings, check_command, keys_that_apply
from mlrun.config.compose import Composition, compose
from mlrun.config.environment import References, check_values, defer_to_shell, find_references, warn_of_changes
from mlrun.config.files import CONF_DIR, to_yaml
from mlrun.config.interpolation import as_written, is_deferred, leaves
from mlrun.config.launching import LauncherSettings, SweepSettings
from mlrun.config.options import is_option, option_class, option_names
from mlrun.config.resolving import resolve
from mlrun.config.search import GROUPS
from mlrun.data.holdout import DataSettings
from mlrun.errors import suggest
from mlrun.models.builtin import ModelSettings
from mlrun.nn.metrics import METRICS
from mlrun.optim.rules import Rule
from mlrun.optim.schedules import Schedule
from mlrun.runs.trackers import Tracker
from mlrun.settings import (
    ONE_VALUE,
    FilePath,
    Origins,
    Seed,
    SettingError,
    absolute_path,
    build,
    field_types,
    origin_of,
)
from mlrun.training.engine import Engine
from mlrun.training.losses import LossSettings
from mlrun.training.settings import TrainerSettings

_PATH_LIKE = re.compile(r"(^|[._])(path|root|dir|file|filename|folder)s?(\.\d+)?$")
# Of the lone surrogates, a path can hold only those that stand for undecodable bytes.
_FOLDER_NAME = re.compile(r"(?![.-])[^/\\\x00-\x1f\ud800-\udc7f\udd00-\udfff]+")
_NOT_RUN = ("vars.", "sweep.", "command.")


@dataclass(frozen=True)
class Target:
    """A section that names the user's own code by `_target_`."""

    keys: dict[str, Any]

    def __str__(self) -> str:
        return str(self.keys["_target_"])


@dataclass(frozen=True)
class AutoEngine:
    """Keys for whichever engine the model turns out to need."""

    keys: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Config:
    hints: ClassVar = {
        **{key: f"Did you mean 'trainer.{key}'?" for key in ("epochs", "max_steps", "batch_size")},
        "lr": "Did you mean 'optimizer.lr'?",
        "paths": "Free-form values go under vars: write paths@vars in the defaults list, and ${vars.NAME}.",
        "callbacks": "Use engine.callbacks, or callbacks@engine.callbacks in the defaults list.",
        "logger": "Use trackers.",
        "ckpt_path": "Use `mlrun resume`, or trainer.init_from.",
        "datamodule": "Did you mean 'data'?",
        "hydra": "mlrun chooses the run's folder itself; set runs_dir or run_id.",
    }

    seed: Seed = 0
    """Decides the initial weights, the batch order, dropout and augmentation. It does not move the data's split."""
    dtype: Literal["float32", "float64"] = "float32"
    """The type of the weights and the arithmetic."""
    runs_dir: FilePath
    """Where run folders go."""
    run_id: str | None = None
    """Your own name for the run's folder. The same command again then continues that run."""
    tags: tuple[str, ...] = ()
    """Labels to find the run by."""
    vars: dict[str, Any] = field(default_factory=dict)
    """Free-form values for your own interpolations, such as `${vars.width}`."""
    engine: Engine | AutoEngine
    """What does the arithmetic. `auto` is `numpy` for an `mlrun.nn.Module`, and `torch` for any other model."""
    model: ModelSettings | Target
    """A shipped model, whose input and output sizes come from the data, or a `_target_`. A table gets `tabular`."""
    data: DataSettings | Target
    """A kind of file, a named data set, or a `_target_`."""
    optimizer: Rule | Target
    """An option, or a `_target_`. Where torch has the same optimizer, the keys and the results are torch's."""
    scheduler: Schedule | Target
    """How the learning rate changes: an option, or a `_target_`. Where torch has the same, so are the results."""
    loss: LossSettings | Target
    """An option, or a `_target_`."""
    metrics: Literal["auto"] | tuple[Any, ...] = "auto"
    """A list of `accuracy`, `f1`, `precision`, `recall`, `average_precision`, `auroc`, `perplexity`, `mae`, `rmse`,
    `r2` and `_target_`s. `auto` is accuracy for classes, with `auroc` where each row is one of two, and the last three
    for regression."""
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    """The run's length, batches, validation and checkpoints."""
    trackers: tuple[Tracker, ...] = ()
    """Other tools that get a copy of the metric log, as in `[tensorboard]` or `[{name: wandb, project: mine}]`."""
    launcher: LauncherSettings
    """Where runs and trials are started."""
    sweep: SweepSettings = field(default_factory=SweepSettings)
    """What `mlrun sweep` tries, and how."""
    command: CommandSettings | None = None
    """A script that trains by itself, in the place of a model."""
    environment: dict[str, Any] = field(default_factory=dict)
    """Written by mlrun: a check value for each variable that the config refers to. See docs/trust.md."""
    _references: References = field(default=References(), compare=False, repr=False)
    _given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        name = self.run_id
        if name is not None and (not _FOLDER_NAME.fullmatch(name) or name == "latest"):
            raise SettingError("run_id", "must be a folder's name: no slash, no dot or dash first, and not 'latest'.")
        if name is not None and len(os.fsencode(name)) > 200:
            raise SettingError("run_id", "is longer than 200 bytes. Shorten it.")

    @property
    def given(self) -> frozenset[str]:
        """The sections that the user set, on the command line or in a file. A value there is meant, even a default."""
        return self._given

    @property
    def uses_user_code(self) -> bool:
        return any(key.endswith("._target_") and not key.startswith(_NOT_RUN) for key, _ in leaves(_plain(self)))

    def with_trainer(self, **changes: Any) -> "Config":
        return dataclasses.replace(self, trainer=dataclasses.replace(self.trainer, **changes))

    def tree(self) -> dict[str, Any]:
        """The config as plain values that are safe to store: text from the environment is its `${oc.env:NAME}`."""
        tree = self._references.restored(keys_that_apply(_plain(self)))
        return {key: value for key, value in tree.items() if value or key != "environment"}

    def to_yaml(self) -> str:
        return to_yaml(as_written(self.tree()))


def load_config(conf: str | None, overrides: Sequence[str] = ()) -> tuple[Config, Path | None]:
    """The checked config, and the folder of the user's file if there is one."""
    composition = compose(conf, overrides)
    return check_config(composition), composition.search.user_folder


def check_config(composition: Composition) -> Config:
    written = dict(leaves(composition.tree))
    # What was typed for an interpolation is not the text of its value.
    origins = {
        key: dataclasses.replace(origin, text=None) if "${" in str(written.get(key)) else origin
        for key, origin in composition.origins.items()
    }
    resolved = defer_to_shell(resolve(composition.tree, origins))
    values = dict(resolved.tree)
    _refuse_deferred(values, origins)
    if values.get("command") is not None:
        values["command"] = check_command(values, origins)
    for group in GROUPS:
        values[group] = _section(group, values.get(group) or {}, origins)
    if values.get("metrics", "auto") != "auto":
        values["metrics"] = _metrics(values["metrics"], origins)
    values["trackers"] = _trackers(values.get("trackers"), origins)
    config = build(Config, {key: value for key, value in values.items() if value is not None}, origins=origins)
    if config.trainer.init_from:
        found = _existing_path(config.trainer.init_from, "trainer.init_from", origins)
        config = config.with_trainer(init_from=found)
    set_by_user = [key for key, origin in origins.items() if not origin.place.startswith(f"{CONF_DIR}/")]
    given = frozenset(key.partition(".")[0] for key in set_by_user)
    warn_of_changes(config.environment, resolved)
    references = find_references(resolved, _plain(config), origins) if resolved.variables else References()
    environment = check_values(references.variables)
    return dataclasses.replace(config, environment=environment, _references=references, _given=given)


def check_groups(optimizer: dict[str, Any], origins: Origins) -> dict[str, Any]:
    """An optimizer's keys, with each group's own optimizer checked: a name, or keys like those of the section."""

    def checked(group: Any, key: str) -> Any:
        own = group.get("optimizer") if isinstance(group, dict) else None
        if own is None:
            return group
        keys = own if isinstance(own, dict) else {"name": own}
        if keys.get("groups"):
            raise SettingError(f"{key}.groups", "cannot be set. List every group in optimizer.groups.", origins)
        return group | {"optimizer": _section("optimizer", keys, origins, key)}

    if not isinstance(groups := optimizer.get("groups"), list):
        return optimizer
    return optimizer | {"groups": [checked(each, f"optimizer.groups.{n}.optimizer") for n, each in enumerate(groups)]}


def _section(group: str, keys: dict[str, Any], origins: Origins, key: str = "") -> Any:
    """`key` says where the section is, if not at the top."""
    key = key or group
    if "_target_" in keys and group not in ("engine", "launcher"):
        return _target(key, keys, origins)
    name, rest = keys.get("name"), {field: value for field, value in keys.items() if field != "name"}
    if (group, name) == ("engine", "auto"):
        return _auto_engine(rest, origins)
    if not is_option(group, name):
        raise SettingError(key, f"has no option '{name}'. {suggest(name, option_names(group), 'options')}", origins)
    return build(option_class(group, name), check_groups(rest, origins) if key == "optimizer" else rest, key, origins)


def _auto_engine(keys: dict[str, Any], origins: Origins) -> AutoEngine:
    """Wrong keys are refused now, unless some engine that `auto` may choose takes them."""
    torch, numpy = (option_class("engine", name) for name in ("torch", "numpy"))
    only_torch = field_types(torch).keys() - field_types(numpy).keys()
    build(torch if only_torch & keys.keys() else numpy, keys, "engine", origins)
    return AutoEngine(keys)


def _target(section: str, keys: dict[str, Any], origins: Origins) -> Target:
    def adjust(value: Any, key: str) -> Any:
        if key.endswith("._target_") and not (isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)+", value)):
            raise SettingError(key, f"must be module.name, as in my_file.MyClass, not {value!r}.", origins)
        if isinstance(value, dict):
            return {name: adjust(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            return [adjust(item, f"{key}.{index}") for index, item in enumerate(value)]
        if isinstance(value, str) and _PATH_LIKE.search(key):
            return _existing_path(value, key, origins)
        if origin_of(key, origins).several:
            raise SettingError(key, f"is given several values. {ONE_VALUE}", origins)
        return value

    return Target(adjust(keys, section))


def _existing_path(text: str, key: str, origins: Origins) -> str:
    """Text that may or may not be a path becomes absolute if something is there."""
    path = absolute_path(text, origin_of(key, origins).folder)
    return path if text and os.path.exists(path) else text


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _metrics(listed: Any, origins: Origins) -> list[str | Target]:
    metrics: list[str | Target] = []
    for index, item in enumerate(_as_list(listed)):
        key = f"metrics.{index}"
        if isinstance(item, dict) and "_target_" in item:
            metrics.append(_target(key, item, origins))
        elif isinstance(item, str) and item in METRICS:
            metrics.append(item)
        else:
            hint = ONE_VALUE if origin_of(key, origins).several else suggest(item, METRICS, "metrics")
            raise SettingError(key, f"is neither a metric nor a section with _target_: {item!r}. {hint}", origins)
    return metrics


def _trackers(listed: Any, origins: Origins) -> list[Tracker]:
    trackers: dict[str, Tracker] = {}
    for index, item in enumerate(_as_list(listed)):
        key, keys = f"trackers.{index}", dict(item) if isinstance(item, dict) else {"name": item}
        name = str(keys.pop("name", None))
        if not is_option("tracker", name) or name in trackers:
            hint = "Keep one." if name in trackers else suggest(name, option_names("tracker"), "trackers")
            raise SettingError(key, f"is '{name}', which is no tracker or is listed twice. {hint}", origins)
        trackers[name] = build(option_class("tracker", name), keys, key, origins)
    return list(trackers.values())


def _refuse_deferred(tree: dict[str, Any], origins: Origins) -> None:
    flat = dict(leaves(tree))
    owners = (*_NOT_RUN, *(key.removesuffix("_target_") for key in flat if key.endswith("._target_")))
    for key, value in flat.items():
        if is_deferred(value) and not key.startswith(owners) and key.partition(".")[0] in field_types(Config):
            raise SettingError(
                key, "cannot use ${data:...} or ${run:...}: only the arguments of a _target_ can.", origins
            )


def _plain(value: Any) -> Any:
    if isinstance(value, Target | AutoEngine):
        return value.keys if isinstance(value, Target) else {"name": "auto", **value.keys}
    if dataclasses.is_dataclass(value):
        kind: Any = type(value)
        fields = {name: _plain(getattr(value, name)) for name in field_types(kind)}
        return {"name": value.name, **fields} if hasattr(value, "name") else fields
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
