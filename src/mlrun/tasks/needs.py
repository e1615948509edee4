"""What a config needs of a machine, and giving it a share of one."""

import dataclasses
from typing import Any

from mlrun.config.schema import AutoEngine, Config, Target
from mlrun.tasks.assemble import own_runner
from mlrun.tasks.detection import kind_of
from mlrun.tasks.resources import Resources


def engine_keys(config: Config) -> dict[str, Any]:
    engine = config.engine
    return {"name": "auto", **engine.keys} if isinstance(engine, AutoEngine) else {"name": engine.name, **vars(engine)}


def is_built_in_on_numpy(config: Config) -> bool:
    """Whether its Task can be built anywhere, since that runs none of the user's code and takes no device."""
    return not (own_runner(config) or config.uses_user_code) and engine_keys(config)["name"] in ("auto", "numpy")


def with_threads(config: Config, threads: int) -> Config:
    """A count that the user gave is kept."""
    engine = config.engine
    if not threads or engine_keys(config).get("threads"):
        return config
    if isinstance(engine, AutoEngine):
        return dataclasses.replace(config, engine=AutoEngine({**engine.keys, "threads": threads}))
    return dataclasses.replace(config, engine=dataclasses.replace(engine, threads=threads))


def resources_of(config: Config, may_import: bool = True) -> Resources:
    """Where the user's code is not imported or does not tell the kind, `engine: auto` may turn out to be torch."""
    if own := own_runner(config):
        return own(config).resources()
    keys = engine_keys(config)
    kind = kind_of(config) if may_import or not isinstance(config.model, Target) else None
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
    if own := own_runner(config):
        return {key: own(config).facts()[key] for key in ("engine", "model")}
    tree = config.tree()
    names = {key: str(tree[key].get("_target_") or tree[key]["name"]) for key in ("model", "data") if tree[key]}
    return {"engine": engine_keys(config)["name"], **names}
