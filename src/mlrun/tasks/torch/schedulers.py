"""A `scheduler._target_`: a torch scheduler, and whether it counts steps, epochs or validations."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch.optim import lr_scheduler

from mlrun.config.interpolation import LENGTHS, refers_to
from mlrun.config.schema import Target
from mlrun.config.user_code import instantiate
from mlrun.errors import users_code
from mlrun.settings import SettingError, check
from mlrun.tasks.torch.torch_optimizer import RateHolder, TorchOptimizerSpec

_BY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
# Their rate comes from the user's own function or schedulers, which may count either.
_UNKNOWN = (
    lr_scheduler.LambdaLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.SequentialLR,
    lr_scheduler.ChainedScheduler,
)
_HORIZONS = ("T_max", "T_0", "total_iters", "step_size", "milestones")


def torch_scheduler(
    target: Target, optimizer: torch.optim.Optimizer, runtime: Mapping[str, Any], epochs: int | None
) -> TorchOptimizerSpec:
    """`epochs` is the length of a new run. One that has begun is not asked for its interval."""
    keys = {**target.keys, "_partial_": True}
    asked = check(Literal["step", "epoch"] | None, keys.pop("interval", None), "scheduler.interval", {})
    make = instantiate(Target(keys), "scheduler", runtime)
    with users_code(f"scheduler: {target} failed"):
        scheduler = make(optimizer)
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise SettingError("scheduler._target_", f"must give a torch scheduler, not {type(scheduler).__name__}.")
    if getattr(scheduler, "cycle_momentum", False) and isinstance(optimizer, RateHolder):
        raise SettingError(
            "scheduler.cycle_momentum",
            "acts only on a torch optimizer. Set it to false, give an optimizer._target_, or use scheduler=onecycle.",
        )
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        if asked:
            raise SettingError("scheduler.interval", "does not apply, since a plateau counts validations. Remove it.")
        return TorchOptimizerSpec(scheduler=make, interval="validation", plateau_mode=scheduler.mode)
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        raise SettingError(
            "scheduler._target_", "has a step() that needs arguments. Use it from a LightningModule."
        ) from None
    return TorchOptimizerSpec(scheduler=make, interval=asked or _interval(target, scheduler, epochs))


def _interval(target: Target, scheduler: Any, epochs: int | None) -> str:
    counts_steps, counts_epochs = (any(unit in name for name in target.keys) for unit in ("steps", "epoch"))
    if (
        isinstance(scheduler, _BY_STEP)
        or any(refers_to(target.keys, name) for name in LENGTHS)
        or str(target).startswith("transformers.")
        or (counts_steps and not counts_epochs)
    ):
        return "step"
    if epochs is None or (counts_epochs and not counts_steps):
        return "epoch"
    if type(scheduler).__module__ != lr_scheduler.__name__ or isinstance(scheduler, _UNKNOWN):
        raise SettingError("scheduler.interval", f"must say what {target} counts. Set it to step or epoch.")
    for name in _HORIZONS:
        given = target.keys.get(name)
        first = min(given, default=0) if isinstance(given, list) else given
        if isinstance(first, int) and first > epochs:
            raise SettingError(
                "scheduler.interval",
                f"must say what scheduler.{name} counts: {first:,} is more than the run's epochs ({epochs:,}). "
                "Set it to step or epoch.",
            )
    return "epoch"
