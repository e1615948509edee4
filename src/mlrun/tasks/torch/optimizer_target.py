"""An `optimizer._target_` that is a torch optimizer: its parameter groups, and the Rule that stands in for it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from mlrun.config.schema import Config, Target, check_groups
from mlrun.config.user_code import instantiate, locate
from mlrun.config.user_rules import is_torch_target
from mlrun.errors import users_code
from mlrun.optim.rules import SGD, Group, Rule
from mlrun.optim.schedules import OneCycle
from mlrun.optim.update import assign_groups
from mlrun.settings import SettingError, check
from mlrun.tasks.torch.combined import Combined, with_modes

Make = Callable[[list[Any]], Optimizer]  # given the trained parameters, in the model's order


@dataclass(frozen=True, kw_only=True)
class _Evaluating(SGD):
    """For an optimizer whose eval() gives other weights."""

    evaluated = "evaluated"

    def init(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        return {"evaluated": weight}


def optimizer_target(
    config: Config, parameters: Mapping[str, torch.Tensor], runtime: Mapping[str, Any]
) -> tuple[Make, Optimizer, Rule]:
    """What makes the optimizer, one to try a scheduler on, and a Rule that only holds the rate and the groups.

    `parameters` are all of the model's, by State name.
    """
    assert isinstance(config.optimizer, Target)
    if isinstance(config.scheduler, OneCycle) and config.scheduler.cycle_momentum:
        raise SettingError("scheduler.cycle_momentum", "acts only on mlrun's optimizers. Set it to false.")
    target, groups = _without_groups(config.optimizer)
    assigned = assign_groups(groups, {name.removeprefix("model/"): each.ndim for name, each in parameters.items()})
    pairs = zip(parameters.values(), assigned.values(), strict=True)
    trained = [(parameter, group) for parameter, group in pairs if parameter.requires_grad and not group.frozen]
    make = _maker(target, "optimizer", runtime)
    if groups:
        own = [
            (group.optimizer, _maker(group.optimizer, f"optimizer.groups.{number}.optimizer", runtime))
            for number, group in enumerate(groups)
            if group.optimizer
        ]
        make = functools.partial(_grouped, [(None, make), *own], [group for _, group in trained])
    sample = make([parameter for parameter, _ in trained])
    if with_modes(sample) and config.trainer.ema_decay:
        raise SettingError("trainer.ema_decay", f"does not go with {target}, which has its own eval(). Remove it.")
    kind = _Evaluating if with_modes(sample) else SGD
    plain = tuple(dataclasses.replace(group, optimizer=None) for group in groups)
    return make, sample, kind(lr=float(sample.defaults["lr"]), groups=plain)


def _without_groups(target: Target) -> tuple[Target, tuple[Group, ...]]:
    """The key `groups` is mlrun's, unless the target has an argument of that name."""
    if "groups" not in target.keys or "groups" in inspect.signature(locate(str(target), "optimizer")).parameters:
        return target, ()
    keys = dict(check_groups(target.keys, {}))
    groups = check(tuple[Group, ...], keys.pop("groups"), "optimizer.groups", {})
    return Target(keys), groups


def _maker(target: Any, key: str, runtime: Mapping[str, Any]) -> Make:
    if not is_torch_target(target, key):
        raise SettingError(key, "must be a _target_ that names a torch optimizer, as optimizer._target_ does.")
    partial = instantiate(Target({**target.keys, "_partial_": True}), key, runtime)

    def make(parameters: list[Any]) -> Optimizer:
        with users_code(f"{key}: {target} failed"):
            optimizer = partial(parameters)
        if not isinstance(optimizer, Optimizer) or "lr" not in optimizer.defaults:
            raise SettingError(f"{key}._target_", f"must give a torch optimizer, not {type(optimizer).__name__}.")
        if optimizer.defaults["lr"] is None:
            raise SettingError(
                f"{key}.lr", f"is needed, and {target} has none. Set it, with relative_step=false for Adafactor."
            )
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise SettingError(f"{key}._target_", "needs a closure. Use it from a LightningModule.")
        return optimizer

    return make


def _grouped(
    makers: Sequence[tuple[Target | None, Make]], groups: Sequence[Group], parameters: list[torch.Tensor]
) -> Optimizer:
    """The first param group is always the one without settings, since the schedule's rate is that group's."""
    optimizers = []
    for target, make in makers:
        alike: dict[tuple[float | None, float | None], list[torch.Tensor]] = {} if target else {(None, None): []}
        for parameter, group in zip(parameters, groups, strict=True):
            if group.optimizer is target:
                alike.setdefault((group.lr_scale, group.weight_decay), []).append(parameter)
        if alike:
            optimizers.append(make([{"params": each} for each in alike.values()]))
            _apply_settings(optimizers[-1], list(alike))
    return optimizers[0] if len(optimizers) == 1 else Combined(optimizers)


def _apply_settings(optimizer: Optimizer, settings: Sequence[tuple[float | None, float | None]]) -> None:
    name = type(optimizer).__name__
    if len(optimizer.param_groups) != len(settings):
        raise SettingError("optimizer.groups", f"cannot be kept, since {name} makes param groups of its own.")
    for (lr_scale, weight_decay), param_group in zip(settings, optimizer.param_groups, strict=True):
        if lr_scale is not None:
            param_group["lr"] = param_group["lr"] * lr_scale
        if weight_decay is not None:
            if "weight_decay" not in param_group:
                raise SettingError("optimizer.groups", f"sets a weight_decay, which {name} does not have.")
            param_group["weight_decay"] = weight_decay
