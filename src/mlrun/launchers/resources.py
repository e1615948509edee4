"""What a config needs of a machine, and giving it a share of one."""

import dataclasses
from typing import Any

from mlrun.config.schema import AutoEngine, Config
from mlrun.launchers.job import Resources
from mlrun.tasks.assemble import external_task
from mlrun.tasks.kinds import Kind


def engine_keys(config: Config) -> dict[str, Any]:
    engine = config.engine
    return {"name": "auto", **engine.keys} if isinstance(engine, AutoEngine) else {"name": engine.name, **vars(engine)}


def with_threads(config: Config, threads: int) -> Config:
    """A count that the user gave is kept."""
    engine = config.engine
    if not threads or engine_keys(config).get("threads"):
        return config
    if isinstance(engine, AutoEngine):
        return dataclasses.replace(config, engine=AutoEngine({**engine.keys, "threads": threads}))
    return dataclasses.replace(config, engine=dataclasses.replace(engine, threads=threads))


def resources_of(config: Config, kind: Kind | None) -> Resources:
    """With an unknown `kind`, `engine: auto` may turn out to be torch."""
    if task := external_task(config):
        gpus = task.gpus or getattr(config.launcher, "gpus_per_node", None) or 1
        return Resources(gpu=task.gpus != 0, gpus_each=gpus, external=True, exclusive=task.is_exclusive)
    keys = engine_keys(config)
    default = kind.default_engine if kind else "torch"
    engine = default if keys["name"] == "auto" else keys["name"]
    return Resources(
        devices=int(keys.get("devices", 1)),
        nodes=int(keys.get("num_nodes", 1)),
        threads=int(keys.get("threads") or 0),
        gpu=engine == "torch" and keys.get("accelerator") != "cpu",
        simulated=getattr(config.engine, "simulated", False),
    )


def record_names(config: Config) -> dict[str, str]:
    """The engine, model and data, as run.json names them before any Task is built."""
    if task := external_task(config):
        return {key: task.facts()[key] for key in ("engine", "model")}
    tree = config.tree()
    names = {key: str(tree[key].get("_target_") or tree[key]["name"]) for key in ("model", "data") if tree[key]}
    return {"engine": engine_keys(config)["name"], **names}
