"""What is checked of a user's rule or schedule at launch, so that no fault in it shows late or not at all."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from mlrun.autograd import Tensor
from mlrun.autograd.shapes import ShapeTracer, stand_in
from mlrun.autograd.tracing import Tracer, UnrepeatableError, trace
from mlrun.graph import Graph
from mlrun.optim.dtypes import working_form
from mlrun.optim.rules import Group, Rule, initial_slots
from mlrun.optim.schedules import Constant, Schedule

_RESERVED_SLOTS = ("ema", "missed")
_RESERVED_SCALARS = ("lr", "weight_decay", "lr_ratio", "clip_norm", "clip_value", "ema_intake")
_SMALL = 2**16  # values in a weight that an update is really computed for
_UNREPEATABLE = "A random number or a counter there would not survive a resume."


class _Hyper(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise ValueError(
            f"hyper has no '{name}', only {', '.join(self)}. Read a setting from self, and give what depends on the "
            "step in scalars(step)"
        )


def is_shipped(settings: Rule | Schedule) -> bool:
    return type(settings).__module__.startswith("mlrun.")


def check_rule(rule: Rule, weights: Iterable[np.ndarray], groups: Iterable[Group]) -> None:
    """`groups` has the settings of the weights that it trains."""
    _check_fields(rule)
    _check_scalars(rule)
    weights = [stand_in(*like) for like in dict.fromkeys((weight.shape, weight.dtype) for weight in weights)]
    rates = {rule.weight_decay if group.weight_decay is None else group.weight_decay for group in groups}
    decays = any(rates)
    graph = _traced(rule, weights, decays)
    if _traced(rule, weights, decays) != graph:
        raise UnrepeatableError(f"apply() computed something else the second time it was called. {_UNREPEATABLE}")
    if "lr" not in graph.inputs:
        raise ValueError('apply() must take the rate from hyper["lr"], which follows the schedule and the groups')
    if decays or rule.weight_decay:
        _check_decay(rule, weights, rates)
    _check_slots_change(rule, weights, graph)
    _check_first_step(rule, weights, decays)


def check_schedule(schedule: Schedule, lr: float, horizon: int) -> None:
    _check_fields(schedule)
    kind = type(schedule)
    if kind.rate is Schedule.rate and kind.momentum is Schedule.momentum and not isinstance(schedule, Constant):
        raise NotImplementedError(f"{kind.__name__} needs a method rate(self, tick, lr, horizon)")
    ticks = (*range(0, horizon, max(1, horizon // 1000)), horizon - 1)
    rates = {tick: schedule.rate(tick, lr, horizon) for tick in ticks}
    for tick, rate in rates.items():
        if not isinstance(rate, numbers.Real) or not 0 <= rate < math.inf:
            raise ValueError(f"rate({tick}, {lr:g}, {horizon}) must give a finite number of at least 0, not {rate!r}")
    if any(schedule.rate(tick, lr, horizon) != rates[tick] for tick in reversed(ticks)):
        raise UnrepeatableError(f"rate() gave something else the second time it was called. {_UNREPEATABLE}")
    start = schedule.decay_start(horizon) or 0
    for tick in (tick for tick in ticks if tick < start):
        if any(schedule.rate(tick, lr, longer) != rates[tick] for longer in (horizon + 1, 2 * horizon + 1)):
            raise ValueError(f"decay_start({horizon}) is {start}, but a longer run has another rate at tick {tick}")


def _check_decay(rule: Rule, weights: Sequence[np.ndarray], rates: set[float]) -> None:
    """`rates` has each weight decay that is asked for. The rule's own field will do if that is the only one."""
    if not all(rates):
        _traced(rule, weights, False)
    graph = _traced(rule, weights, True)
    if "weight_decay" in graph.inputs:
        return
    uses_field = _traced(dataclasses.replace(rule, weight_decay=0.0), weights, True) != graph
    if rates != {rule.weight_decay} if uses_field else any(rates):
        raise ValueError('a weight_decay is set, but apply() does not use hyper["weight_decay"]')


def _check_slots_change(rule: Rule, weights: Sequence[np.ndarray], graph: Graph) -> None:
    """A slot that is read and never returned is a constant, which is of no use if it is 0."""
    returned = {name.rpartition("/")[2] for name, _ in graph.outputs}
    for number, weight in enumerate(weights):
        ones = np.broadcast_to(np.ones((), weight.dtype), weight.shape)  # so that a copy of the weight is not 0
        for name, slot in initial_slots(rule, ones).items():
            if name not in returned and f"{number}/{name}" in graph.inputs and not slot.any():
                raise ValueError(f"apply() reads the slot '{name}' and never returns it, so it would stay 0")


def _check_first_step(rule: Rule, weights: Sequence[np.ndarray], decays: bool) -> None:
    """A bias correction that counts from 1 divides by 0, which would look like divergence."""
    like = next((each for each in weights if each.size <= _SMALL and each.dtype.kind != "c"), None)
    if like is not None and not _stays_finite(rule, like, 0, decays) and _stays_finite(rule, like, 1, decays):
        given = ", ".join(f"{name}={value:g}" for name, value in rule.scalars(0).items())
        raise ValueError(f"the first update is not finite with {given}. Its step is 0, so count from step + 1")


def _stays_finite(rule: Rule, like: np.ndarray, step: int, decays: bool) -> bool:
    """Whether an update of made-up values does, with the scalars of `step`."""
    shape, dtype = working_form(like)
    weight = np.random.default_rng(0).uniform(0.5, 1, shape).astype(dtype)
    slots = {name: Tensor(slot) for name, slot in initial_slots(rule, weight).items()}
    hyper: dict[str, Any] = {name: Tensor(each, dtype=dtype) for name, each in rule.scalars(step).items()}
    hyper |= {"lr": Tensor(0.01, dtype=dtype), "weight_decay": Tensor(0.01, dtype=dtype) if decays else None}
    with np.errstate(all="ignore"):
        return bool(np.isfinite(rule.apply(Tensor(weight), Tensor(weight / 2), slots, hyper)[0].data).all())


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


def _traced(rule: Rule, weights: Sequence[np.ndarray], decays: bool) -> Graph:
    def record(tracer: Tracer) -> dict[str, Tensor]:
        def declare(name: str, like: np.ndarray) -> Tensor:
            return tracer.declare(name, Tensor(stand_in(*working_form(like))))

        outputs: dict[str, Tensor] = {}
        for number, weight in enumerate(weights):
            scalar = stand_in((), working_form(weight)[1])
            hyper = _Hyper({name: declare(name, scalar) for name in ("lr", *rule.scalars(0))})
            hyper["weight_decay"] = declare("weight_decay", scalar) if decays else None
            slots = {name: declare(f"{number}/{name}", each) for name, each in _initial(rule, weight).items()}
            old, grad = declare(f"{number}", weight), declare(f"grad/{number}", weight)
            given = dict(slots)
            new, changed = _results(rule.apply(old, grad, given, hyper), old, slots)
            if lost := [name for name in given if given[name] is not slots.get(name) and name not in changed]:
                raise ValueError(f"apply() assigns to slots['{lost[0]}'], which is not kept. Return it in the dict")
            outputs |= {f"new/{number}": new} | {f"new/{number}/{name}": each for name, each in changed.items()}
        return outputs

    try:
        return trace(record, ShapeTracer())
    except Exception as error:
        if not decays and _can_trace_with_decay(rule, weights):
            raise ValueError('hyper["weight_decay"] is None where decay is off, so apply() must test for it') from error
        raise


def _can_trace_with_decay(rule: Rule, weights: Sequence[np.ndarray]) -> bool:
    try:
        _traced(rule, weights, True)
    except Exception:
        return False
    return True


def _initial(rule: Rule, weight: np.ndarray) -> dict[str, np.ndarray]:
    if isinstance(rule.slots, str):
        raise ValueError(f'slots must be a tuple of names, as in ("{rule.slots}",)')
    slots = initial_slots(rule, weight)
    if taken := [name for name in slots if name in _RESERVED_SLOTS or "/" in name]:
        raise ValueError(f"a slot cannot have the name '{taken[0]}'; rename it")
    if rule.evaluated and (rule.evaluated not in slots or slots[rule.evaluated].shape != weight.shape):
        raise ValueError(f"evaluated is '{rule.evaluated}', which must name a slot of the weight's shape")
    return slots


def _results(returned: Any, weight: Tensor, slots: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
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
    return returned[0], returned[1]
