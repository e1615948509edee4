"""What `mlrun resume SWEEP key=value` may change in a plan. Trials keep their numbers, and new ones come after."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlrun.checks.progress import quietly
from mlrun.config.compose import Composition, compose, search_beside
from mlrun.config.interpolation import Spelt
from mlrun.config.launching import MAX_TRIALS, SweepSettings
from mlrun.config.overrides import Override, parse_override
from mlrun.config.search import SearchPath, find_config
from mlrun.errors import InputError
from mlrun.runs.record import read_record
from mlrun.settings import SettingError, build
from mlrun.sweep.axis import CASES, Axis
from mlrun.sweep.configs import config_at, launcher_of, name_of, overrides_at
from mlrun.sweep.confirmation import with_fresh_seeds, with_slots
from mlrun.sweep.plan import Plan, Slot, grid_points, size_of
from mlrun.sweep.planning import read_arguments, require_size, with_checked_trials
from mlrun.sweep.relocation import names_data, with_data_at
from mlrun.sweep.spaces import checked_choices, read_axis
from mlrun.tasks.preflight import Preflight

log = logging.getLogger(__name__)


def amended(plan: Plan, arguments: Sequence[str], folder: Path) -> Plan:
    given = list(map(parse_override, arguments))
    swept = {"seed", *(axis.key for axis in (*plan.axes, *plan.repeated))} - {CASES}
    more = [each for each in given if each.key in swept and not each.remove]
    rest = [each for each in given if each not in more]
    plan = functools.reduce(with_data_at, filter(names_data, rest), plan)
    overrides = [each for each in rest if not names_data(each)]
    for each in overrides:
        if each.key not in ("sweep.trials", "sweep.confirm") and each.key.partition(".")[0] != "launcher":
            raise SettingError(
                each.key,
                "cannot change within a sweep, whose trials must stay comparable: only launcher, sweep.trials, "
                f"sweep.confirm and the data's place can, and {' or '.join(sorted(swept))} can get more values. "
                "Start another sweep, or resume one trial by its folder.",
            )
    if (grown := functools.reduce(_with_values, more, plan)).trials > plan.trials:
        plan = _checked(grown, plan, folder)
    composition = Composition.from_json(
        {"tree": {"launcher": plan.launcher}, "origins": {}, "picked": {"launcher": plan.launcher["name"]}}
    )
    composition.override(overrides)
    asked = build(SweepSettings, {"confirm": len(plan.fresh_seeds)} | composition.tree.get("sweep", {}), "sweep")
    plan = with_fresh_seeds(with_points(plan, asked.trials or plan.points), asked.confirm)
    plan = dataclasses.replace(plan, launcher={"name": "local", **composition.tree.get("launcher", {})})
    launcher = launcher_of(plan)
    return dataclasses.replace(plan, launcher={"name": launcher.name, **dataclasses.asdict(launcher)})


def with_points(plan: Plan, points: int) -> Plan:
    """A search that draws this many settings."""
    if points == plan.points:
        return plan
    if plan.sampler == "grid":
        raise SettingError("sweep.trials", "cannot change for a grid. Give a swept key more values, as in key=c,d.")
    if points < plan.points:
        raise SettingError("sweep.trials", f"can only be raised, from {plan.points:,}.")
    require_size(points, plan.axes, plan.repeated)
    longer = dataclasses.replace(plan, points=points)
    return _with_missing_trials(longer) if plan.slots else longer


def _with_values(plan: Plan, override: Override) -> Plan:
    """With the override's values on its axis, after those that the axis has."""
    key, tree = override.key, next(iter(plan.compositions.values()))["tree"]
    space = checked_choices(read_axis(key, override.origin.text, override.value, override.origin, SearchPath()), tree)
    plan = with_slots(_with_seed_axis(plan) if key == "seed" else plan, [])
    is_repeated = any(axis.key == key for axis in plan.repeated)
    if not is_repeated and plan.sampler != "grid":
        raise SettingError(key, "is searched, and only a grid can get more values. Raise sweep.trials instead.")
    if space.size > MAX_TRIALS:
        raise SettingError(key, "has more values than a sweep can have. List those to add, as in a,b.")
    axes = plan.repeated if is_repeated else plan.axes
    place = next(place for place, axis in enumerate(axes) if axis.key == key)
    old = _values(axes[place])
    texts = dict(zip(map(repr, space.values), space.texts, strict=False))
    new = [value for value in _values(space) if not any(_same(value, each) for each in old)]
    new = [str(value) if isinstance(value, float) and value in old else value for value in new]  # 1.10 beside 1.1
    if key == "seed" and (taken := [seed for seed in new if seed in plan.fresh_seeds]):
        raise SettingError(key, f"has {taken[0]}, which sweep.confirm keeps for itself. Choose other seeds.")
    if not new:
        log.info("The sweep has those values of %s already.", key)
        return plan
    written = [*(axes[place].texts or [None] * len(old)), *(texts.get(repr(value)) for value in new)]
    longer = list(axes)
    longer[place] = dataclasses.replace(axes[place], kind="choice", values=[*old, *new], texts=written)
    if is_repeated:
        require_size(plan.points, plan.axes, longer)
        return _with_missing_trials(dataclasses.replace(plan, repeated=longer))
    require_size(int(size_of(longer)), longer, plan.repeated)
    # A position on an interval is the value itself, and on a choice an index.
    first = 0 if axes[place].count else old[0]
    had = [(*at[:place], at[place] - first, *at[place + 1 :]) for at in plan.grid or grid_points(axes)]
    grid = list(dict.fromkeys([*had, *grid_points(longer)]))
    return _with_missing_trials(dataclasses.replace(plan, axes=longer, grid=grid, points=len(grid)))


def _with_seed_axis(plan: Plan) -> Plan:
    """Where the seed was not swept, with an axis that holds the one which every trial has."""
    if any(axis.key == "seed" for axis in plan.repeated):
        return plan
    if any("seed" in axis.keys for axis in plan.axes):
        raise SettingError("seed", "is set in sweep.cases, so it cannot get more values. Start another sweep.")
    axis = Axis("seed", "choice", [config_at(plan, plan.first_point, 0).seed])
    slots = [slot._replace(repeat=(*slot.repeat, 0)) for slot in map(plan.slot, range(plan.trials))]
    return dataclasses.replace(plan, repeated=[*plan.repeated, axis], slots=slots)


def _with_missing_trials(plan: Plan) -> Plan:
    had, repeats = set(plan.slots), grid_points(plan.repeated)
    wanted = (Slot(index, repeat) for index in range(plan.points) for repeat in repeats)
    plan = with_slots(plan, [slot for slot in wanted if slot not in had])
    if plan.trials > MAX_TRIALS:
        raise InputError(f"That would take the sweep past {MAX_TRIALS:,} trials. Start another sweep.")
    return plan


def _checked(grown: Plan, before: Plan, folder: Path) -> Plan:
    """Checks the new trials as a launch does. They must be ranked as the earlier ones are."""
    grown = dataclasses.replace(grown, compositions=dict(grown.compositions))
    with contextlib.chdir(grown.directory), Preflight(list(map(Path, grown.code["roots"]))) as checks:
        checks.weights = dict(grown.weights)
        conf, fixed = _first_arguments(before, folder) if _picks_new_files(grown) else (None, [])
        with quietly():
            checked, first = with_checked_trials(grown, conf, fixed, checks)
    if checked.monitor != before.monitor:
        raise InputError(
            f"With those values the trials' losses are not comparable. Start a sweep that has them all, which will be "
            f"ranked by {checked.monitor}."
        )
    code = checked.code if first.uses_user_code else before.code
    code = code | {"files": code["files"] | before.code["files"]}
    return dataclasses.replace(checked, launcher=before.launcher, code=code)


def _picks_new_files(plan: Plan) -> bool:
    return any(name_of(overrides_at(plan, point, 0)[0]) not in plan.compositions for point in plan.grid)


def _first_arguments(plan: Plan, folder: Path) -> tuple[str | None, list[Override]]:
    """The config and the unswept overrides of the sweep's command, if they still give what the plan has kept."""
    words = shlex.split(read_record(folder).command)[2:]
    settings = itertools.takewhile(lambda word: word != "--", words)
    conf = next((word.removeprefix("conf=") for word in settings if word.startswith("conf=")), None)
    with contextlib.suppress(InputError):
        search = search_beside(find_config(conf) if conf else None)
        fixed = read_arguments([word for word in words if word != f"conf={conf}"], search)[1]
        picks = overrides_at(plan, plan.first_point, 0)[0]
        now = Composition.from_json(compose(conf, [*picks, *fixed]).to_json()).tree | {"sweep": None}
        if now == Composition.from_json(plan.compositions[name_of(picks)]).tree | {"sweep": None}:
            return conf, fixed
    raise InputError(
        "Those values need the sweep's config files, which have changed or moved since it began. Put them back, or "
        "start another sweep."
    )


def _values(axis: Axis) -> list[Any]:
    return [axis.value(position) for (position,) in grid_points([axis])]


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Spelt) or isinstance(other, Spelt):
        return str(one) == str(other)
    return one == other and isinstance(one, bool) == isinstance(other, bool)
