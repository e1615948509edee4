"""What is checked of a user's rule or schedule at launch, so that no fault in it shows late or not at all."""

import dataclasses
import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from mlrun.autograd import Tensor
from mlrun.autograd.shapes import ShapeTracer, stand_in
from mlrun.autograd.tracing import Tracer, UnrepeatableError, trace
from mlrun.graph import Graph
from mlrun.optim.dtypes import working_form
from mlrun.optim.rules import Rule, initial_slots
from mlrun.optim.schedules import Schedule

_RESERVED_SLOTS = ("ema", "missed")
_RESERVED_SCALARS = ("lr", "weight_decay", "lr_ratio", "clip_norm", "clip_value", "ema_intake")
_UNREPEATABLE = "A random number or a counter there would not survive a resume."


def is_shipped(settings: Rule | Schedule) -> bool:
    return type(settings).__module__.startswith("mlrun.")


def check_rule(rule: Rule, weights: Iterable[np.ndarray], decays: bool) -> None:
    """`decays` says whether a weight decay is asked of it."""
    _check_fields(rule)
    _check_scalars(rule)
    weights = [stand_in(*like) for like in dict.fromkeys((weight.shape, weight.dtype) for weight in weights)]
    graph = _traced(rule, weights, decays)
    if _traced(rule, weights, decays) != graph:
        raise UnrepeatableError(f"apply() computed something else the second time it was called. {_UNREPEATABLE}")
    if "lr" not in graph.inputs:
        raise ValueError('apply() must take the rate from hyper["lr"], which follows the schedule and the groups')
    if decays and _traced(dataclasses.replace(rule, weight_decay=0.0), weights, False) == graph:
        raise ValueError('a weight_decay is set, but apply() does not use hyper["weight_decay"]')


def check_schedule(schedule: Schedule, lr: float, horizon: int) -> None:
    _check_fields(schedule)
    ticks = (*range(0, horizon, max(1, horizon // 1000)), horizon - 1)
    rates = {tick: schedule.rate(tick, lr, horizon) for tick in ticks}
    for tick, rate in rates.items():
        if not isinstance(rate, numbers.Real) or not 0 <= rate < math.inf:
            raise ValueError(f"rate({tick}, {lr:g}, {horizon}) must give a finite number of at least 0, not {rate!r}")
    if any(schedule.rate(tick, lr, horizon) != rates[tick] for tick in reversed(ticks)):
        raise UnrepeatableError(f"rate() gave something else the second time it was called. {_UNREPEATABLE}")


def _check_fields(settings: Rule | Schedule) -> None:
    try:
        hash(settings)
    except TypeError:
        raise ValueError("its fields must be hashable: use a tuple or a frozen dataclass, not a list or dict") from None


def _check_scalars(rule: Rule) -> None:
    first = rule.scalars(0)
    if taken := [name for name in first if name in _RESERVED_SCALARS or "." in name]:
        raise ValueError(f"scalars() cannot give one the name '{taken[0]}'; rename it")
    if any(rule.scalars(step).keys() != first.keys() for step in (1, 2, 1000)):
        raise ValueError("scalars() must give the same names at every step")
    if rule.scalars(0) != first:
        raise UnrepeatableError(f"scalars() gave something else the second time it was called. {_UNREPEATABLE}")


def _traced(rule: Rule, weights: Iterable[np.ndarray], decays: bool) -> Graph:
    def record(tracer: Tracer) -> dict[str, Tensor]:
        def declare(name: str, like: np.ndarray) -> Tensor:
            return tracer.declare(name, Tensor(stand_in(*working_form(like))))

        outputs: dict[str, Tensor] = {}
        for number, weight in enumerate(weights):
            scalar = stand_in((), working_form(weight)[1])
            hyper: dict[str, Any] = {name: declare(name, scalar) for name in ("lr", *rule.scalars(0))}
            hyper["weight_decay"] = declare("weight_decay", scalar) if decays else None
            slots = {name: declare(f"{number}/{name}", each) for name, each in _initial(rule, weight).items()}
            old, grad = declare(f"{number}", weight), declare(f"grad/{number}", weight)
            results = _results(rule.apply(old, grad, dict(slots), hyper), old, slots)
            outputs |= {f"{number}/{name}": each for name, each in results.items()}
        return outputs

    return trace(record, ShapeTracer())


def _initial(rule: Rule, weight: np.ndarray) -> dict[str, np.ndarray]:
    if isinstance(rule.slots, str):
        raise ValueError(f'slots must be a tuple of names, as in ("{rule.slots}",)')
    slots = initial_slots(rule, weight)
    if taken := [name for name in slots if name in _RESERVED_SLOTS or "/" in name]:
        raise ValueError(f"a slot cannot have the name '{taken[0]}'; rename it")
    if rule.evaluated and (rule.evaluated not in slots or slots[rule.evaluated].shape != weight.shape):
        raise ValueError(f"evaluated is '{rule.evaluated}', which must name a slot of the weight's shape")
    return slots


def _results(returned: Any, weight: Tensor, slots: dict[str, Tensor]) -> dict[str, Tensor]:
    if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[1], dict)):
        raise ValueError("apply() must return the new weight and a dict of the new slots")
    if unknown := [name for name in returned[1] if name not in slots]:
        raise ValueError(f"apply() returns the slot '{unknown[0]}', which neither slots nor init() declares")
    old = {"the weight": weight} | {f"the slot '{name}'": slots[name] for name in returned[1]}
    new = dict(zip(old, (returned[0], *returned[1].values()), strict=True))
    for name, value in new.items():
        if not isinstance(value, Tensor) or value.shape != old[name].shape:
            found = f"shape {value.shape}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ValueError(f"apply() must return {name} as a Tensor of shape {old[name].shape}, not {found}")
    return new
