"""What a sweep is to run, fixed when it starts and kept in plan.json.

A point is one position on each searched axis. It is trained once for each repeat (a seed and a fold), and each of
those runs is a trial: trial `n` is repeat `n % repeats` of point `n // repeats`.
"""

import dataclasses
import functools
import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlrun.config.options import option_class
from mlrun.errors import InputError
from mlrun.files import read_regular
from mlrun.launchers import Resources
from mlrun.sweep.axis import Axis, Position
from mlrun.sweep.plan_form import is_sound

Point = tuple[Position, ...]
FORMAT = 2


@dataclass(frozen=True)
class Plan:
    axes: list[Axis]
    repeated: list[Axis]
    points: int
    sampler: str
    search: dict[str, Any]  # the pruner, the seed and their tuning
    launcher: dict[str, Any]
    picks: list[str]  # the swept keys that choose config files
    compositions: dict[str, Any]  # the config for each combination of those, so that no file is read again
    directory: str  # the working directory
    weights: dict[str, str] = dataclasses.field(default_factory=dict)  # the file that each `init_from` meant
    layout: Resources = dataclasses.field(default_factory=Resources)  # what a trial needs of the machine
    code: dict[str, Any] = dataclasses.field(default_factory=dict)  # roots and files, as in a run's run.json
    stack: bool = False  # whether the local launcher may train several trials as one model
    monitor: str | None = None  # given to every trial, where their losses are not comparable
    needs_validation: bool = False  # whether a trial that would be ranked by its training loss is refused
    moved: bool = False  # whether the paths differ from those that its first trials recorded
    format: int = 1  # in 1, nothing made sure that the trials are ranked by a score that they share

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
    path = folder / "plan.json"
    try:
        saved = json.loads(read_regular(path))
        if not is_sound(saved):
            raise ValueError
        saved["layout"] = Resources(**saved["layout"])
        return Plan(**saved | {key: [Axis(**axis) for axis in saved[key]] for key in ("axes", "repeated")})
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is missing or damaged. Restore it from a copy.") from error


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
