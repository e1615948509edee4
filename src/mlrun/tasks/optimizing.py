"""The rules and the schedule that a config gives to a task that mlrun steps itself."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from mlrun.config.schema import Config, Target
from mlrun.config.user_rules import with_user_rules
from mlrun.optim.rules import Rule
from mlrun.optim.schedules import Constant, OneCycle
from mlrun.settings import SettingError

log = logging.getLogger(__name__)


def with_rules(config: Config, runtime: Mapping[str, Any]) -> Config:
    """Only an optimizer or a scheduler of torch's kind is still a `_target_`. It is not the config to record."""
    config = with_user_rules(config, runtime)
    schedule, rule = config.scheduler, config.optimizer
    if not isinstance(rule, Rule):
        return config
    for number, group in enumerate(rule.groups):
        if isinstance(group.optimizer, Target):
            raise SettingError(
                f"optimizer.groups.{number}.optimizer",
                f"must be one of mlrun's optimizers or an mlrun.optim.Rule, as {rule.name} is. "
                "For torch's optimizers, name one in optimizer._target_ too.",
            )
    if rule.name == "schedule_free" and not isinstance(schedule, Constant) and "scheduler" not in config.given:
        log.warning("schedule_free needs no decay, which the default schedule has. Add scheduler=constant.")
    if isinstance(schedule, OneCycle) and schedule.cycle_momentum:
        return dataclasses.replace(config, optimizer=_cycling(rule, schedule.max_momentum))
    return config


def _cycling(rule: Rule, momentum: float) -> Rule:
    """A momentum that the schedule supplies needs its slot, even where the optimizer's own is 0."""
    cycled = rule.with_momentum(momentum)
    if cycled.scalars(1) == rule.with_momentum(momentum / 2).scalars(1):
        raise SettingError(
            "scheduler.cycle_momentum", f"needs a momentum among the scalars of {rule.name}. Set it to false."
        )
    groups = tuple(
        dataclasses.replace(group, optimizer=group.optimizer and _cycling(group.optimizer, momentum))
        for group in rule.groups
    )
    return dataclasses.replace(cycled, groups=groups)
