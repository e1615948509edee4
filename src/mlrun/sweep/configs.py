"""From a position in a plan to a checked config."""

import dataclasses
import json
from pathlib import Path

from mlrun.config.compose import Composition
from mlrun.config.options import option_class
from mlrun.config.overrides import Override
from mlrun.config.schema import Config, check_config
from mlrun.launchers import Launcher
from mlrun.launchers.local import Local
from mlrun.settings import absolute_path, build, origin_of
from mlrun.sweep.plan import Plan, Point, trial_name
from mlrun.tasks.needs import with_threads


def overrides_at(plan: Plan, point: Point, number: int) -> tuple[list[Override], list[Override]]:
    """Those that choose config files, and the others."""
    overrides = [
        Override(key, value, axis.origin(position))
        for axis, position in plan.placed(point, number)
        for key, value in axis.settings(position).items()
    ]
    picks = [each for each in overrides if each.key in plan.picks]
    return picks, [each for each in overrides if each.key not in plan.picks]


def name_of(picks: list[Override]) -> str:
    return json.dumps([(each.key, each.value) for each in picks])


def config_at(plan: Plan, point: Point, number: int) -> Config:
    """What `mlrun train` would make of the same file and overrides."""
    picks, others = overrides_at(plan, point, number)
    composition = Composition.from_json(plan.compositions[name_of(picks)])
    composition.override(others)
    config = check_config(composition)
    return config.with_trainer(monitor=plan.monitor) if plan.monitor else config


def trial_config(plan: Plan, point: Point, number: int, folder: Path, threads: int) -> Config:
    """Its runs_dir is the sweep's own, so that training from a trial's config.yaml makes a run that `ls` finds."""
    config = with_threads(config_at(plan, point, number), threads)
    if init_from := config.trainer.init_from:
        config = config.with_trainer(init_from=plan.weights.get(init_from, init_from))
    return dataclasses.replace(config, runs_dir=str(folder.parent), run_id=trial_name(number), launcher=Local())


def launcher_of(plan: Plan) -> Launcher:
    keys = {key: value for key, value in plan.launcher.items() if key != "name"}
    return build(option_class("launcher", plan.launcher["name"]), keys, "launcher")


def runs_dir_of(plan: Plan) -> Path | None:
    """The folder that the sweep was made in, unless an interpolation decided that."""
    composition = Composition.from_json(next(iter(plan.compositions.values())))
    written = composition.tree.get("runs_dir")
    if not isinstance(written, str) or "${" in written:
        return None
    return Path(absolute_path(written, origin_of("runs_dir", composition.origins).folder))
