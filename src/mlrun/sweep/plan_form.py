"""What readers of plan.json take for granted, so that one damaged sweep cannot break a listing."""

import math
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from mlrun.config.launching import MAX_TRIALS
from mlrun.settings import Count, Index, conforms
from mlrun.sweep.axis import CASES, Axis


class _Axis(TypedDict):
    key: str
    kind: Literal["choice", "range", "interval"]
    values: list[Any]
    log: bool
    place: str
    folder: str


class _Search(TypedDict):
    pruner: Literal["median", "halving"] | None
    seed: Index
    startup_trials: Index
    warmup_validations: Count
    reduction_factor: Count


class _Launcher(TypedDict):
    name: str


class _Composition(TypedDict):
    tree: dict[str, Any]
    origins: dict[str, list[str | bool | None]]
    picked: dict[str, str]


class _Layout(TypedDict):
    devices: Count
    nodes: Count
    threads: Index
    gpu: bool
    simulated: bool


class _Code(TypedDict):
    roots: list[str]
    files: dict[str, str]


class _Plan(TypedDict):
    axes: list[_Axis]
    repeated: list[_Axis]
    points: Count
    sampler: Literal["grid", "random", "tpe"]
    search: _Search
    launcher: _Launcher
    picks: list[str]
    compositions: dict[str, _Composition]
    directory: str
    weights: dict[str, str]
    layout: _Layout
    code: _Code
    stack: NotRequired[bool]
    monitor: NotRequired[str | None]
    needs_validation: NotRequired[bool]
    moved: NotRequired[bool]
    format: NotRequired[Literal[1, 2]]


def is_sound(saved: Any) -> bool:
    if not conforms(saved, _Plan):
        return False
    searched, repeated = ([Axis(**axis) for axis in saved[key]] for key in ("axes", "repeated"))
    if not all(map(_has_values, (*searched, *repeated))):
        return False
    gridded = [*repeated, *searched] if saved["sampler"] == "grid" else repeated
    trials = saved["points"] * math.prod(axis.size for axis in repeated)
    return trials <= MAX_TRIALS and all(axis.size < math.inf for axis in gridded)


def _has_values(axis: Axis) -> bool:
    values = axis.values
    if axis.kind == "choice":
        return bool(values) and (axis.key != CASES or conforms(values, list[dict[str, Any]]))
    if axis.key == CASES or not conforms(values, list[float]):
        return False
    if axis.kind == "range":
        return len(values) == 3 and type(values[2]) is int and values[2] > 0
    return len(values) == 2 and values[0] <= values[1] and (values[0] > 0 or not axis.log)
