"""An `optimizer._target_` or a `scheduler._target_` that names a subclass of mlrun's Rule or Schedule."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mlrun.config.interpolation import fill_in
from mlrun.config.schema import Config, Target, check_groups
from mlrun.config.user_code import locate
from mlrun.errors import InputError, users_code
from mlrun.optim.rules import Rule
from mlrun.optim.schedules import Schedule
from mlrun.settings import SettingError, build


def is_torch_target(section: Any, key: str) -> bool:
    """Whether the section names torch's kind of optimizer or scheduler. It imports what the section names."""
    if not isinstance(section, Target):
        return False
    named = locate(str(section), f"{key}._target_")
    return not (isinstance(named, type) and issubclass(named, Schedule if key == "scheduler" else Rule))


def with_user_rules(config: Config, runtime: Mapping[str, Any]) -> Config:
    """With those `_target_`s built. It is for building a Task, which records the config as it was written."""
    optimizer, scheduler = (_built(getattr(config, key), key, runtime) for key in ("optimizer", "scheduler"))
    if isinstance(optimizer, Rule):
        groups = tuple(
            dataclasses.replace(group, optimizer=_built(group.optimizer, f"optimizer.groups.{n}.optimizer", runtime))
            for n, group in enumerate(optimizer.groups)
        )
        optimizer = dataclasses.replace(optimizer, groups=groups)
    return dataclasses.replace(config, optimizer=optimizer, scheduler=scheduler)


def _built(section: Any, key: str, runtime: Mapping[str, Any]) -> Any:
    """Its keys are checked against the class's fields, as those of a built-in option are."""
    if not isinstance(section, Target) or is_torch_target(section, key):
        return section
    named = locate(str(section), f"{key}._target_")
    keys = {name: value for name, value in fill_in(section.keys, runtime, key).items() if name != "_target_"}
    with users_code(f"{key}: {section} failed"):
        # Without the decorator, a class's annotated attributes would not be settings.
        for each in reversed(named.__mro__):
            if issubclass(each, Rule | Schedule) and "__dataclass_fields__" not in vars(each):
                if "__init__" in vars(each):
                    raise InputError(
                        f"{key}: {each.__name__} cannot have an __init__. Declare each setting in the class, as in "
                        "`beta: float = 0.9`, and check them in __post_init__."
                    )
                dataclasses.dataclass(each, frozen=True, kw_only=True)
        for name in keys.keys() & vars(named).keys() - named.__dataclass_fields__.keys() - {"name"}:
            if isinstance(value := getattr(named, name), int | float):
                annotated = f"{name}: {type(value).__name__} = {value}"
                raise SettingError(f"{key}.{name}", f"is not a setting until it has a type. Write `{annotated}`.")
        return build(named, check_groups(keys, {}) if key == "optimizer" else keys, key)
