"""What a sweep is to run, fixed when it starts and kept in plan.json.

A point is one position on each searched axis. It is trained once for each repeat (a seed and a fold), and each of
those runs is a trial: trial `n` is repeat `n % repeats` of point `n // repeats`.
"""

import contextlib
import dataclasses
import functools
import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal

from typing_extensions import TypedDict

from mlrun.config.launching import MAX_TRIALS
from mlrun.config.options import option_class
from mlrun.errors import InputError
from mlrun.files import read_regular
from mlrun.launchers import Resources
from mlrun.runs.record import Code
from mlrun.settings import Count, Index, conforms, validated
from mlrun.sweep.axis import Axis, Position

Point = tuple[Position, ...]
FORMAT: Final = 2


class Tuning(TypedDict):
    """Of the sampler and the pruner."""

    pruner: Literal["median", "halving"] | None
    seed: Index
    startup_trials: Index
    warmup_validations: Count
    reduction_factor: Count


class _Composition(TypedDict):
    tree: dict[str, Any]
    origins: dict[str, list[str | bool | None]]
    picked: dict[str, str]


@dataclass(frozen=True)
class Plan:
    axes: list[Axis]
    repeated: list[Axis]
    points: Count
    sampler: Literal["grid", "random", "tpe"]
    search: Tuning
    launcher: dict[str, Any]
    picks: list[str]  # the swept keys that choose config files
    compositions: dict[str, Any]  # the config for each combination of those, so that no file is read again
    directory: str  # the working directory
    weights: dict[str, str]  # the file that each `init_from` meant
    layout: Resources  # of a trial
    code: Code
    stack: bool = False  # whether the local launcher may train several trials as one model
    monitor: str | None = None  # given to every trial, where their losses are not comparable
    needs_validation: bool = False  # whether a trial that would be ranked by its training loss is refused
    moved: bool = False  # whether the paths differ from those that its first trials recorded
    format: Literal[1, 2] = 1  # in 1, nothing made sure that the trials are ranked by a score that they share

    @functools.cached_property
    def repeats(self) -> int:
        return int(size_of(self.repeated))

    @property
    def trials(self) -> int:
        return self.points * self.repeats

    @property
    def has_queue(self) -> bool:
        return option_class("launcher", self.launcher["name"]).has_queue

    def planned_point(self, index: int) -> Point | None:
        """None where the point depends on the results before it."""
        if self.sampler == "tpe":
            return None
        return grid_point(self.axes, index) if self.sampler == "grid" else self._random_points[index]

    def placed(self, point: Point, number: int) -> list[tuple[Axis, Position]]:
        """Where a trial lies on every axis."""
        positions = (*point, *grid_point(self.repeated, number % self.repeats))
        return list(zip((*self.axes, *self.repeated), positions, strict=True))

    def settings(self, point: Point, number: int | None = None) -> dict[str, Any]:
        """The overrides of a trial, or without `number` those of the point alone."""
        placed = zip(self.axes, point, strict=True) if number is None else self.placed(point, number)
        return {key: value for axis, position in placed for key, value in axis.settings(position).items()}

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @functools.cached_property
    def _random_points(self) -> list[Point]:
        """All different, and the first ones stay the same when more are asked for."""
        source = random.Random(self.search["seed"])
        drawn: dict[Point, None] = {}
        for _ in range(200 * self.points):
            drawn[tuple(axis.draw(source) for axis in self.axes)] = None
            if len(drawn) == self.points:
                return list(drawn)
        raise InputError(f"sweep.trials is {self.points:,}, but the space gave only {len(drawn):,} settings. Lower it.")


def read_plan(folder: Path) -> Plan:
    """Checks all that readers take for granted, so that one damaged sweep cannot break a listing."""
    path = folder / "plan.json"
    with contextlib.suppress(OSError, ValueError, OverflowError, RecursionError):
        plan: Plan = validated(Plan, json.loads(read_regular(path)), strict=False)
        gridded = [*plan.repeated, *plan.axes] if plan.sampler == "grid" else plan.repeated
        if (
            all(axis.is_valid for axis in (*plan.axes, *plan.repeated))
            and size_of(gridded) < math.inf
            and plan.trials <= MAX_TRIALS
            and isinstance(plan.launcher.get("name"), str)
            and conforms(plan.compositions, dict[str, _Composition])
        ):
            return plan
    raise InputError(f"{path} is missing or damaged. Restore it from a copy.")


def trial_name(number: int) -> str:
    return f"t{number:04d}"


def trial_number(name: str) -> int:
    return int(name.removeprefix("t"))


def size_of(axes: Sequence[Axis]) -> float:
    return math.prod(axis.size for axis in axes)


def grid_point(axes: Sequence[Axis], index: int) -> Point:
    """The last axis changes fastest, as in Hydra."""
    positions = []
    for axis in reversed(axes):
        index, position = divmod(index, int(axis.size))
        positions.append(position if axis.count else axis.values[0] + position)
    return tuple(reversed(positions))


def as_arguments(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in settings.items())


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
