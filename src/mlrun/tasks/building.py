"""The parts that several kinds of task build from a config: the model, its weights, the engine and the schedule."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mlrun import nn
from mlrun.autograd.context import FLOAT, setting
from mlrun.config.interpolation import escape, fill_in, map_text
from mlrun.config.options import option_class
from mlrun.config.schema import AutoEngine, Config, Target
from mlrun.config.user_code import instantiate, ready_to_call, seeded
from mlrun.data.dataset import Dataset
from mlrun.engines.numpy.engine import NumpyEngine
from mlrun.engines.torch.engine import TorchEngine, building
from mlrun.errors import users_code
from mlrun.graph import State
from mlrun.optim.run_schedule import RunSchedule
from mlrun.optim.schedules import Constant
from mlrun.settings import SettingError, build, field_types
from mlrun.tasks.init_from import transplant, weights_file
from mlrun.training.engine import Engine
from mlrun.training.losses import FromModel

log = logging.getLogger(__name__)

AnyEngine = TypeVar("AnyEngine", bound=Engine)


def build_model(config: Config, runtime: Mapping[str, Any], data: Dataset | None = None) -> Any:
    """A model that is not named by `_target_` needs the `data`."""

    def make() -> Any:
        nn.manual_seed(config.seed)
        if isinstance(config.model, Target):
            return instantiate(config.model, "model", runtime)
        if data is None or not isinstance(runtime["data:input_shape"], list):
            raise SettingError("model", f"is {config.model.name}, which takes one array as x. Give a model._target_.")
        if isinstance(config.loss, FromModel):
            raise SettingError("loss", f"is model, but {config.model.name} computes no loss. Use loss=auto.")
        with users_code("model"):
            return config.model.build_for(data, runtime["data:num_outputs"], not isinstance(config.loss, Target))

    with setting(FLOAT, np.dtype(config.dtype)), building(config.engine):
        return seeded(make, config.seed, "model", (config.model, "model") if isinstance(config.model, Target) else None)


def starting_weights(config: Config, weights: State, fresh: bool, model: Any = None) -> tuple[Config, State]:
    """The model's own weights, or those of `init_from`, which the config then names by its file."""
    if not fresh or not config.trainer.init_from:
        return config, weights
    path = weights_file(config.trainer.init_from, Path(config.runs_dir))
    weights = transplant(weights, path, config.trainer.init_skip, model)
    return config.with_trainer(init_from=str(path.absolute())), weights


def with_callbacks(engine: AnyEngine, runtime: Mapping[str, Any]) -> AnyEngine:
    """The engine with its callbacks' arguments checked and filled in. The config keeps them as they were written."""
    if not isinstance(engine, TorchEngine):
        return engine
    callbacks = {
        name: ready_to_call(Target(keys), f"engine.callbacks.{name}", runtime)
        for name, keys in engine.callback_sections.items()
    }
    arguments = map_text(fill_in(engine.trainer_args, runtime, "engine.trainer_args"), escape)
    return dataclasses.replace(engine, callbacks=callbacks, trainer_args=arguments).in_folder(Path(runtime["run:dir"]))


def choose_engine(config: Config, default: str) -> Engine:
    engine = config.engine
    if isinstance(engine, AutoEngine):
        for key in engine.keys:
            if default == "numpy" and key in field_types(TorchEngine) and key not in field_types(NumpyEngine):
                raise SettingError(f"engine.{key}", "is for torch, and this model runs on NumPy. Add engine=torch.")
        engine = build(option_class("engine", default), engine.keys, "engine")
    if isinstance(engine, TorchEngine) and config.dtype == "float64":
        engine = engine.with_float64()
    return engine.resolved()


def run_schedule_for(config: Config, lr: float, per_epoch: int) -> RunSchedule:
    trainer = config.trainer
    schedule = Constant() if isinstance(config.scheduler, Target) else config.scheduler
    run_schedule = RunSchedule(schedule, lr, trainer.total_steps(per_epoch), per_epoch)
    for notice in run_schedule.notices():
        log.warning("%s", notice)
    if (trainer.max_steps or 0) > run_schedule.total_steps:
        log.warning("trainer.epochs ends the run before trainer.max_steps. Set it to null to go by steps alone.")
    return run_schedule
