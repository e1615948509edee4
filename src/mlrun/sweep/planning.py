"""From a config and arguments to a Plan. Whatever can be refused is refused here, before any folder exists."""

import contextlib
import dataclasses
import importlib.util
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlrun.config.compose import Composition, compose, picks_a_file, search_beside
from mlrun.config.interpolation import flatten
from mlrun.config.launching import MAX_TRIALS, SweepSettings
from mlrun.config.overrides import Override, parse_overrides
from mlrun.config.schema import Config
from mlrun.config.search import SearchPath, find_config
from mlrun.config.user_code import roots_for
from mlrun.data.holdout import DataSettings
from mlrun.errors import InputError
from mlrun.launchers import Resources
from mlrun.runs.record import Code
from mlrun.settings import Origin, SettingError, build, check, origin_of, validated
from mlrun.sweep.axis import CASES, Axis
from mlrun.sweep.configs import config_at, name_of, overrides_at
from mlrun.sweep.confirmation import with_fresh_seeds
from mlrun.sweep.plan import FORMAT, Plan, Point, Tuning, as_arguments, size_of, trial_name
from mlrun.sweep.ranking import no_validation, shared_monitor
from mlrun.sweep.spaces import checked_choices, read_axis, read_space
from mlrun.tasks.detection import can_overfit
from mlrun.tasks.needs import resources_of
from mlrun.tasks.preflight import Preflight

log = logging.getLogger(__name__)

REPEATED = ("data.split_seed", "data.fold", "seed")
_ONE_FOR_ALL = ("launcher", "sweep", "runs_dir", "run_id", "trainer.monitor", "trainer.mode")


def make_plan(conf: str | None, arguments: Sequence[str]) -> tuple[Plan, Config]:
    """The plan, and its first trial's config."""
    search = search_beside(None if conf is None else find_config(conf))
    typed, fixed = read_arguments(arguments, search)
    # A swept key is left out of this first reading, which only has to find the `sweep` section.
    base = compose(conf, [*fixed, *(Override(a.key, a.value(0), Origin()) for a in typed if search.is_group(a.key))])
    section = check(dict[str, Any] | None, base.tree.get("sweep"), "sweep", base.origins) or {}
    settings = build(SweepSettings, {k: v for k, v in section.items() if v is not None}, "sweep", base.origins)
    axes = _all_axes(settings, base, typed, fixed)
    searched = [axis for axis in axes if axis.key not in REPEATED]
    repeated = [axis for axis in axes if axis.key in REPEATED]
    sampler, points = _sampling(settings, searched, repeated)
    pruner = None if settings.pruner == "none" else settings.pruner
    _refuse_unused(settings, sampler, pruner)
    if (pruner or sampler == "tpe") and not importlib.util.find_spec("optuna"):
        raise InputError(
            "TPE and pruning need Optuna. In mlrun's clone, run: pip install '.[search]'. Or use "
            "sweep.sampler=random with no pruner."
        )
    plan = Plan(
        axes=searched,
        repeated=repeated,
        points=points,
        sampler=sampler,
        search=validated(Tuning, vars(settings) | {"pruner": pruner}),
        launcher={},
        picks=[key for axis in axes for key in axis.keys if picks_a_file(key, search)],
        compositions={},
        directory=str(Path.cwd()),
        weights={},
        layout=Resources(),
        code=Code(roots=[], files={}),
        stack=bool(settings.stack),
        format=FORMAT,
    )
    with Preflight(roots_for(search.user_folder)) as checks:
        plan, first = with_checked_trials(plan, conf, fixed, checks)
    return with_fresh_seeds(plan, settings.confirm), first


def _refuse_unused(settings: SweepSettings, sampler: str, pruner: str | None) -> None:
    needs = {
        "seed": (sampler != "grid", "a random or TPE sampler"),
        "startup_trials": (sampler == "tpe" or pruner == "median", "TPE or the median pruner"),
        "warmup_validations": (pruner is not None, "a pruner"),
        "reduction_factor": (pruner == "halving", "the halving pruner"),
    }
    for key, (used, what) in needs.items():
        if not used and getattr(settings, key) != getattr(SweepSettings(), key):
            raise SettingError(f"sweep.{key}", f"does nothing without {what}. Remove it.")


def read_arguments(arguments: Sequence[str], search: SearchPath) -> tuple[list[Axis], list[Override]]:
    axes: dict[str, Axis] = {}
    fixed: list[Override] = []
    for override in parse_overrides(arguments):
        key = override.key.removeprefix("sweep.params.")
        axis = None if override.remove else read_space(key, override.origin.text, Origin(), search)
        if key in axes or (axis and any(each.key == key for each in fixed)):
            raise SettingError(key, "is given twice. Give all its values at once, as in a,b.")
        if axis:
            axes[key] = axis
        else:
            fixed.append(override)
    return list(axes.values()), fixed


def _all_axes(settings: SweepSettings, base: Composition, typed: list[Axis], fixed: list[Override]) -> list[Axis]:
    """The file's, then the command line's, which replace those of the same key."""
    axes, pinned = {}, {each.key for each in fixed}
    if settings.cases:
        cases = [dict(flatten(case)) for case in settings.cases]
        axes[CASES] = read_axis(CASES, cases, None, origin_of(CASES, base.origins), base.search)
    for key, space in dict(flatten(settings.params)).items():
        origin = origin_of(f"sweep.params.{key}", base.origins)
        if key in pinned:
            log.info("%s is set on the command line, so it is not swept.", key)
        else:
            axis = read_axis(key, space, space, origin, base.search)
            if isinstance(space, list):
                texts = [origin_of(f"sweep.params.{key}.{n}", base.origins).text for n in range(len(space))]
                axis = dataclasses.replace(axis, texts=texts)
            axes[key] = axis
    axes |= {axis.key: axis for axis in typed}
    keys = [key for axis in axes.values() for key in axis.keys]
    data = base.tree.get("data", {})
    named = "fold" in data or "_target_" in data or {"data.fold", "data.folds"} & set(keys)
    if isinstance(data.get("folds"), int) and data["folds"] > 1 and not named:
        axes["data.fold"] = Axis("data.fold", "range", [0, 1, data["folds"]])
    for key in keys:
        if key in _ONE_FOR_ALL or key.partition(".")[0] in _ONE_FOR_ALL:
            raise SettingError(key, "must be the same for every trial. Put text that has a comma in 'quotes'.")
        if keys.count(key) > 1 or key in pinned:
            raise SettingError(key, "is set both in sweep.cases and outside it. Keep one.")
    if not axes and base.tree.get("command"):
        raise InputError(
            "There is nothing to sweep. Give the values before --, and a placeholder where they belong, as in: "
            "lr=1e-3,1e-2 -- python train.py --lr {lr}"
        )
    if not axes:
        raise InputError("There is nothing to sweep. Give a key several values, as in optimizer.lr=1e-3,1e-2.")
    return [checked_choices(axis, base.tree) for axis in axes.values()]


def _sampling(settings: SweepSettings, searched: list[Axis], repeated: list[Axis]) -> tuple[Any, int]:
    """The sampler, and the number of points."""
    for axis in repeated:
        if not axis.count:
            raise SettingError(axis.key, "is repeated and averaged, never searched. List its values, as in range(3).")
    size, endless = size_of(searched), next((axis.key for axis in searched if axis.size == math.inf), None)
    sampler = settings.sampler if settings.sampler != "auto" else "tpe" if settings.trials or endless else "grid"
    if sampler == "grid" and endless:
        raise SettingError(endless, "is an interval, which a grid cannot cover. Use sweep.sampler=tpe or random.")
    if sampler == "grid" and settings.trials not in (None, size):
        raise SettingError("sweep.trials", f"is not the grid's {size:,}. Remove it, or use sweep.sampler=random.")
    if sampler != "grid":
        if not searched:
            raise InputError("Seeds and folds are repeated, never searched. Remove sweep.trials and sweep.sampler.")
        if settings.trials is None:
            raise SettingError("sweep.trials", "must say how many settings to try, as in sweep.trials=20.")
        if any(key in REPEATED for axis in searched for key in axis.keys):
            raise SettingError(CASES, "sets a seed or a fold, which is never searched. Move it to sweep.params.")
    points = settings.trials or int(size)
    require_size(points, searched, repeated)
    return sampler, points


def require_size(points: int, searched: list[Axis], repeated: list[Axis]) -> None:
    if points > size_of(searched):
        raise SettingError("sweep.trials", f"is more than the {size_of(searched):,} settings in the space. Lower it.")
    if (trials := points * size_of(repeated)) > MAX_TRIALS:
        raise InputError(
            f"This sweep has {f'{trials:,}' if trials < 10**15 else 'over 10^15'} trials, and the limit is "
            f"{MAX_TRIALS:,}. Use fewer values, or sample some with sweep.trials=100."
        )


def with_checked_trials(plan: Plan, conf: str | None, fixed: list[Override], checks: Preflight) -> tuple[Plan, Config]:
    first, needs = None, set[Resources]()
    unlike: dict[str, Config] = {}  # one config for each way of scoring
    if plan.sampler == "random":  # more trials may be asked for later, when the files have changed
        for point in _corners(plan, only_picks=True):
            _freeze(plan, point, 0, conf, fixed)
    for point, number in _to_check(plan):
        try:
            _freeze(plan, point, number, conf, fixed)
            config = config_at(plan, point, number)
            checks.check(config)
        except InputError as error:
            name = "A trial" if plan.sampler == "tpe" else f"Trial {trial_name(number)}"
            raise InputError(f"{name} ({as_arguments(plan.settings(point, number))}): {error}") from error
        first = first or config
        needs.add(resources_of(config))
        if number == plan.first_repeat(number):
            unlike.setdefault(_scoring(config), config)
    assert first
    if plan.sampler == "random":
        unlike |= {_scoring(config): config for config in corner_configs(plan)}
    if first.launcher.has_queue and len({(each.devices, each.nodes) for each in needs}) > 1:
        raise InputError("Queued trials all need the same engine.devices and num_nodes. Start a sweep for each.")
    layout = Resources(*map(max, zip(*map(dataclasses.astuple, needs), strict=True)))
    needs_validation = size_of(plan.axes) > 1 and can_overfit(first)
    unvalidated = any(isinstance(each.data, DataSettings) and each.data.val_fraction == 0 for each in unlike.values())
    if needs_validation and unvalidated and not first.trainer.monitor:
        raise no_validation()
    if monitor := shared_monitor(list(unlike.values())):
        first = first.with_trainer(monitor=monitor)
    if plan.search["pruner"] and (first.trainer.monitor or "").startswith("train/"):
        raise SettingError("sweep.pruner", "compares validation values, but trainer.monitor is a training one.")
    plan = dataclasses.replace(plan, stack=plan.stack and layout.in_process)
    found = {"launcher": first.tree()["launcher"], "layout": layout, "weights": checks.weights, "code": checks.code()}
    return dataclasses.replace(plan, **found, monitor=monitor, needs_validation=needs_validation), first


def corner_configs(plan: Plan) -> list[Config]:
    """One for each choice, and for both ends of each interval."""
    configs = []
    for point in _corners(plan):
        with contextlib.suppress(InputError):  # a corner that is never drawn need not be valid
            configs.append(config_at(plan, point, 0))
    return configs


def _scoring(config: Config) -> str:
    limit = config.trainer.max_val_batches and (config.trainer.max_val_batches, config.trainer.batch_size)
    return repr((config.loss, config.data, config.model, config.metrics, limit))


def _freeze(plan: Plan, point: Point, number: int, conf: str | None, fixed: list[Override]) -> None:
    picks = overrides_at(plan, point, number)[0]
    if name_of(picks) not in plan.compositions:
        composition = compose(conf, [*picks, *fixed])
        composition.tree.pop("sweep", None)
        origins = composition.origins
        composition.origins = {key: origins[key] for key in origins if not key.startswith("sweep.")}
        plan.compositions[name_of(picks)] = composition.to_json()


def _to_check(plan: Plan) -> Iterator[tuple[Point, int]]:
    if plan.sampler == "tpe":
        corners = list(_corners(plan))
        yield from ((point, 0) for point in corners)
        yield from ((corners[0], number) for number in plan.trials_of(0)[1:])
        return
    for number in range(plan.trials):
        point = plan.planned_point(plan.point_of(number))
        assert point is not None
        yield point, number


def _corners(plan: Plan, only_picks: bool = False) -> Iterator[Point]:
    """Under each combination of config files, every choice and both ends of every interval, one axis at a time."""
    picking = [any(key in plan.picks for key in axis.keys) for axis in plan.axes]
    options = [axis.extremes()[: None if picks else 1] for axis, picks in zip(plan.axes, picking, strict=True)]
    if math.prod(map(len, options)) > 1000:
        raise InputError("The groups and cases of this search make over 1,000 combinations. Use fewer.")
    for start in itertools.product(*options):
        yield start
        for index, axis in enumerate(plan.axes):
            if not picking[index] and not only_picks:
                for position in axis.extremes()[1:]:
                    yield (*start[:index], position, *start[index + 1 :])
