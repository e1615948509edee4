"""What a sweep is to run, fixed when it starts and kept in plan.json.

A point is one position on each searched axis. It is trained once for each repeat (a seed and a fold), and each of
those runs is a trial. At first, trial `n` is repeat `n % repeats` of point `n // repeats`. Trials that are added later
take the next numbers, so from then on the plan lists every trial's slot.
"""

import contextlib
import dataclasses
import functools
import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

from typing_extensions import TypedDict

from mlrun.config.interpolation import Spelt, map_leaves
from mlrun.config.launching import MAX_TRIALS
from mlrun.config.options import option_class
from mlrun.errors import InputError
from mlrun.files import read_regular, write_atomically
from mlrun.launchers import Resources
from mlrun.runs.record import Code
from mlrun.settings import Count, Index, Seed, conforms, validated
from mlrun.sweep.axis import Axis, Position

Point = tuple[Position, ...]
FORMAT: Final = 2
_SPELT = "$spelt"  # plan.json holds 0.10 as {"$spelt": "0.10"}


class Slot(NamedTuple):
    """What a trial is."""

    point: Index
    repeat: Point  # its position on each repeated axis
    fresh_seed: Seed | None = None  # of a trial that confirms a leading setting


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
    fresh_seeds: list[Seed] = field(default_factory=list)  # on which the leading settings are run again
    grid: list[Point] = field(default_factory=list)  # every point, once a grid has been given more values
    slots: list[Slot] = field(default_factory=list)  # every trial, once some have been added

    @functools.cached_property
    def repeats(self) -> int:
        return int(size_of(self.repeated))

    @property
    def trials(self) -> int:
        return len(self.slots) or self.points * self.repeats

    @property
    def has_queue(self) -> bool:
        return option_class("launcher", self.launcher["name"]).has_queue

    @property
    def first_point(self) -> Point:
        """One whose config was checked at launch: the first to be run or, for TPE, a corner."""
        return self.planned_point(0) or tuple(axis.extremes()[0] for axis in self.axes)

    def planned_point(self, index: int) -> Point | None:
        """None where the point depends on the results before it."""
        if self.sampler == "tpe":
            return None
        if self.sampler == "random":
            return self._random_points[index]
        return self.grid[index] if self.grid else grid_point(self.axes, index)

    def slot(self, number: int) -> Slot:
        if self.slots:
            return self.slots[number]
        return Slot(number // self.repeats, grid_point(self.repeated, number % self.repeats))

    def point_of(self, number: int) -> int:
        return self.slot(number).point

    def trials_of(self, index: int, confirming: bool = False) -> tuple[int, ...]:
        """A point's trials: one for each repeat, or else those that run it again on fresh seeds."""
        if self.slots:
            return self._numbers.get((index, confirming), ())
        return () if confirming else tuple(range(index * self.repeats, (index + 1) * self.repeats))

    def first_repeat(self, number: int) -> int:
        """The trial by which a pruner judges this one's point."""
        return self.trials_of(self.point_of(number))[0]

    def placed(self, point: Point, number: int) -> list[tuple[Axis, Position]]:
        """Where a trial lies on every axis."""
        return [*zip(self.axes, point, strict=True), *self._placed_repeat(number)]

    def repeat_settings(self, number: int) -> dict[str, Any]:
        """A trial's seed and fold, as far as they are swept."""
        return {axis.key: axis.value(position) for axis, position in self._placed_repeat(number)}

    def settings(self, point: Point, number: int | None = None) -> dict[str, Any]:
        """The overrides of a trial, or without `number` those of the point alone."""
        placed = zip(self.axes, point, strict=True) if number is None else self.placed(point, number)
        return {key: value for axis, position in placed for key, value in axis.settings(position).items()}

    def encode(self) -> bytes:
        fields = dataclasses.asdict(self)
        for name in ("axes", "compositions"):
            fields[name] = map_leaves(fields[name], lambda _, v: {_SPELT: v.text} if isinstance(v, Spelt) else v)
        return json.dumps(fields).encode()

    def _placed_repeat(self, number: int) -> list[tuple[Axis, Position]]:
        _, repeat, fresh_seed = self.slot(number)
        placed = list(zip(self.repeated, repeat, strict=True))
        if fresh_seed is None:
            return placed
        return [*(each for each in placed if each[0].key != "seed"), (Axis("seed", "choice", [fresh_seed]), 0)]

    @functools.cached_property
    def _numbers(self) -> dict[tuple[int, bool], tuple[int, ...]]:
        numbers: dict[tuple[int, bool], list[int]] = {}
        for number, slot in enumerate(self.slots):
            numbers.setdefault((slot.point, slot.fresh_seed is not None), []).append(number)
        return {key: tuple(each) for key, each in numbers.items()}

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
        fields = json.loads(read_regular(path), object_hook=lambda v: Spelt(str(v[_SPELT])) if _SPELT in v else v)
        plan: Plan = validated(Plan, fields, strict=False)
        gridded = [*plan.repeated, *plan.axes] if plan.sampler == "grid" else plan.repeated
        if (
            all(axis.is_valid for axis in (*plan.axes, *plan.repeated))
            and size_of(gridded) < math.inf
            and plan.trials <= MAX_TRIALS
            and _lists_are_whole(plan)
            and isinstance(plan.launcher.get("name"), str)
            and conforms(plan.compositions, dict[str, _Composition])
        ):
            return plan
    raise InputError(f"{path} is missing or damaged. Restore it from a copy.")


def write_plan(folder: Path, plan: Plan) -> None:
    write_atomically(folder / "plan.json", plan.encode())


def _lists_are_whole(plan: Plan) -> bool:
    def lies_on(point: Point, axes: Sequence[Axis]) -> bool:
        indexed = (at for axis, at in zip(axes, point, strict=True) if axis.count and at not in range(axis.count))
        return all(type(at) is int for at in point) and next(indexed, None) is None

    searched = {slot.point for slot in plan.slots if slot.fresh_seed is None}
    return (
        len(plan.grid) in (0, plan.points)
        and all(lies_on(point, plan.axes) for point in plan.grid)
        and len(searched) == (plan.points if plan.slots else 0)
        and all(slot.point < plan.points and lies_on(slot.repeat, plan.repeated) for slot in plan.slots)
    )


def trial_name(number: int) -> str:
    return f"t{number:04d}"


def trial_number(name: str) -> int:
    return int(name.removeprefix("t"))


def size_of(axes: Sequence[Axis]) -> float:
    return math.prod(axis.size for axis in axes)


def grid_points(axes: Sequence[Axis]) -> list[Point]:
    return [grid_point(axes, index) for index in range(int(size_of(axes)))]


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
    if isinstance(value, str | Spelt):
        return str(value)
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
