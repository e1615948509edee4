"""From a position in a plan to a checked config."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from mlrun.config.compose import Composition
from mlrun.config.launching import Local, Slurm
from mlrun.config.options import option_class
from mlrun.config.overrides import Override
from mlrun.config.schema import AutoEngine, Config, check_config
from mlrun.settings import Origin, absolute_path, build, origin_of
from mlrun.sweep.plan import Plan, Point, trial_name
from mlrun.tasks.kinds import Kind


def overrides_at(plan: Plan, point: Point, number: int) -> tuple[list[Override], list[Override]]:
    """Those that choose config files, and the others."""
    overrides = [
        Override(key, value, Origin(axis.place, Path(axis.folder)))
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
    composition = Composition.thawed(plan.compositions[name_of(picks)])
    composition.override(others)
    config = check_config(composition)
    return config.with_trainer(monitor=plan.monitor) if plan.monitor else config


def trial_config(plan: Plan, point: Point, number: int, folder: Path, threads: int) -> Config:
    """Its runs_dir is the sweep's own, so that training from a trial's config.yaml makes a run that `ls` finds."""
    config = with_threads(config_at(plan, point, number), threads)
    if init_from := config.trainer.init_from:
        config = config.with_trainer(init_from=plan.weights.get(init_from, init_from))
    return dataclasses.replace(config, runs_dir=str(folder.parent), run_id=trial_name(number), launcher=Local())


def launcher_of(plan: Plan) -> Local | Slurm:
    keys = {key: value for key, value in plan.launcher.items() if key != "name"}
    return build(option_class("launcher", plan.launcher["name"]), keys, "launcher")


def runs_dir_of(plan: Plan) -> Path | None:
    """The folder that the sweep was made in, unless an interpolation decided that."""
    composition = Composition.thawed(next(iter(plan.compositions.values())))
    written = composition.tree.get("runs_dir")
    if not isinstance(written, str) or "${" in written:
        return None
    return Path(absolute_path(written, origin_of("runs_dir", composition.origins).folder))


def engine_keys(config: Config) -> dict[str, Any]:
    engine = config.engine
    return {"name": "auto", **engine.keys} if isinstance(engine, AutoEngine) else {"name": engine.name, **vars(engine)}


def with_threads(config: Config, threads: int) -> Config:
    """A count that the user gave is kept."""
    engine = config.engine
    if engine_keys(config).get("threads"):
        return config
    if isinstance(engine, AutoEngine):
        return dataclasses.replace(config, engine=AutoEngine({**engine.keys, "threads": threads}))
    return dataclasses.replace(config, engine=dataclasses.replace(engine, threads=threads))


def layout_of(config: Config, kind: Kind | None) -> dict[str, Any]:
    """What one run needs of a machine. With an unknown `kind`, `engine: auto` may turn out to be torch."""
    keys = engine_keys(config)
    may_be_torch = keys["name"] == "torch" or (
        keys["name"] == "auto" and (kind is None or kind.default_engine == "torch")
    )
    return {
        "devices": int(keys.get("devices", 1)),
        "nodes": int(keys.get("num_nodes", 1)),
        "threads": int(keys.get("threads") or 0),
        "gpu": may_be_torch and keys.get("accelerator") != "cpu",
        "simulated": getattr(config.engine, "simulated", False),
    }
