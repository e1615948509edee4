"""From a checked config to all that a run needs. Whatever can be refused is refused here, before any folder exists."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlrun import nn
from mlrun.autograd.context import FLOAT, setting
from mlrun.data.dataset import Dataset, Wanted
from mlrun.data.keys import reseed_globals
from mlrun.data.own import from_users_code
from mlrun.data.source import Batches
from mlrun.errors import users_code
from mlrun.experiment.config.options import option_class
from mlrun.experiment.config.schema import AutoEngine, Config, Target
from mlrun.experiment.init_from import transplant, weights_file
from mlrun.experiment.losses import FromModel, PerExample
from mlrun.experiment.own_code import instantiate
from mlrun.experiment.portable import Compiled, compile_portable
from mlrun.experiment.scoring import choose_metrics, choose_monitor, term_names
from mlrun.graph import State
from mlrun.optim.schedules import OneCycle, Schedule
from mlrun.optim.timetable import Timetable
from mlrun.settings import SettingError, build
from mlrun.training.engine import Engine
from mlrun.training.forward import Forward
from mlrun.training.loop import Recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experiment:
    config: Config  # with all that followed from the data or the machine filled in
    engine: Engine
    data: Dataset
    recipe: Recipe
    state: State  # before the first step

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.data.fingerprint()

    def describe(self) -> dict[str, str]:
        """What is printed at launch."""
        config, recipe, trainer, timetable = self.config, self.recipe, self.config.trainer, self.recipe.timetable
        size = sum(self.state[name].size for name in recipe.program.trainable)
        parts = f" in parts of {trainer.microbatch_size}" * (trainer.microbatch_size != trainer.batch_size)
        epochs = timetable.total_steps / recipe.source.steps_per_epoch
        best = f"{recipe.mode} {recipe.monitor}" if recipe.monitor else "the last, since there is no validation split"
        return {
            "engine": f"{self.engine}, {config.dtype}",
            "model": f"{_name(config.model)} ({recipe.program.tier} tier), {size:,} trained values",
            "data": f"{_name(config.data)}: {self.data}",
            "training": f"{_name(config.loss)} loss, {_name(config.optimizer)} at {timetable.lr:g}, {timetable}",
            "length": f"{epochs:.4g} epochs, {timetable.total_steps:,} steps of batch {trainer.batch_size}{parts}",
            "best": best,
        }


def assemble(config: Config, folder: Path, fresh: bool = True) -> Experiment:
    """`folder` is where the run will be. A run that is not `fresh` has a checkpoint, so it needs no `init_from`."""
    for tracker in config.trackers:
        tracker.check()
    known: dict[str, Any] = {"run:dir": str(folder)}
    if hasattr(config.data, "assemble"):  # a stochastic program makes its own data
        return config.data.assemble(config, known, fresh)
    data = load_data(config, known)
    if not isinstance(config.loss, Target):
        config = dataclasses.replace(config, loss=config.loss.resolved(data))
    known["data:input_shape"] = data.input_shape
    known["data:num_outputs"] = data.num_outputs if isinstance(config.loss, Target) else config.loss.num_outputs(data)

    model = build_model(config, known)
    if not isinstance(model, nn.Module):
        raise SettingError("model._target_", f"must give an mlrun.nn.Module, not {type(model).__name__}.")
    engine = choose_engine(config, "numpy")
    config = _sized(config, engine, len(data.splits["train"]))
    trainer = config.trainer
    assert trainer.batch_size and trainer.microbatch_size
    source = Batches(data, config.seed, config.dtype, trainer.batch_size, trainer.microbatch_size, trainer.shuffle)

    forward = Forward(model, build_loss(config, data, known), config.dtype)
    weights = forward.weights()
    if fresh and trainer.init_from:
        path = weights_file(trainer.init_from, Path(config.runs_dir))
        weights = transplant(weights, path, trainer.init_skip)
        config = _with_trainer(config, init_from=str(path.absolute()))
    compiled = compile_portable(forward, weights, source, _with_cycled_momentum(config), engine.traces)
    engine.check(compiled.program)
    return Experiment(config, engine, data, _recipe(config, compiled, source, known), compiled.state)


def load_data(config: Config, known: Mapping[str, Any]) -> Dataset:
    own_loss = isinstance(config.loss, Target | FromModel)
    wanted = Wanted(config.dtype, None if isinstance(config.loss, Target) else config.loss.task, own_loss)
    if not isinstance(config.data, Target):
        return config.data.load(wanted)
    reseed_globals(0, "data")  # not by the run's seed, which must not move the data
    returned = instantiate(config.data, "data", known)
    with users_code(f"data: {config.data} cannot be read"):
        return from_users_code(returned, wanted, f"data: {config.data}")


def build_model(config: Config, known: Mapping[str, Any]) -> Any:
    reseed_globals(config.seed, "model")
    nn.manual_seed(config.seed)
    with setting(FLOAT, np.dtype(config.dtype)):
        if isinstance(config.model, Target):
            return instantiate(config.model, "model", known)
        if not isinstance(known["data:input_shape"], list):
            raise SettingError("model", f"is {config.model.name}, which takes one array as x. Give a model._target_.")
        if isinstance(config.loss, FromModel):
            raise SettingError("loss", f"is model, but {config.model.name} computes no loss. Use loss=auto.")
        with users_code("model"):
            return config.model.build(known["data:input_shape"], known["data:num_outputs"])


def build_loss(config: Config, data: Dataset, known: Mapping[str, Any]) -> PerExample | None:
    if not isinstance(config.loss, Target):
        return config.loss.per_example(data)
    loss = instantiate(config.loss, "loss", known, takes=2)
    if not callable(loss):
        raise SettingError("loss._target_", f"must give a function of (output, y), not {type(loss).__name__}.")
    return loss


def choose_engine(config: Config, automatic: str) -> Engine:
    if isinstance(config.engine, AutoEngine):
        return build(option_class("engine", automatic), config.engine.keys, "engine").resolved()
    return config.engine.resolved()


def _sized(config: Config, engine: Engine, rows: int) -> Config:
    trainer = config.trainer.sized_for(rows)
    assert trainer.batch_size
    microbatch_size = engine.microbatch_size(trainer.batch_size, trainer.microbatch_size)
    trainer = dataclasses.replace(trainer, microbatch_size=microbatch_size)
    return dataclasses.replace(config, engine=engine, trainer=trainer)


def _with_trainer(config: Config, **changes: Any) -> Config:
    return dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, **changes))


def _with_cycled_momentum(config: Config) -> Config:
    """A momentum that the schedule supplies needs its slot, even where the optimizer's own is 0."""
    schedule, rule = config.scheduler, config.optimizer
    if isinstance(schedule, OneCycle) and schedule.cycle_momentum and not isinstance(rule, Target):
        return dataclasses.replace(config, optimizer=rule.with_momentum(schedule.max_momentum))
    return config


def _recipe(config: Config, compiled: Compiled, source: Batches, known: Mapping[str, Any]) -> Recipe:
    trainer, per_epoch = config.trainer, source.steps_per_epoch
    assert isinstance(config.scheduler, Schedule)
    timetable = Timetable(config.scheduler, compiled.update.rule.lr, trainer.total_steps(per_epoch), per_epoch)
    for notice in timetable.notices():
        log.warning("%s", notice)
    if (trainer.max_steps or 0) > timetable.total_steps:
        log.warning("trainer.epochs ends the run before trainer.max_steps. Set it to null to go by steps alone.")
    metrics = choose_metrics(config, source.data, compiled.sample, known)
    monitor, mode = choose_monitor(config, term_names(compiled.sample), metrics, "val" in source.scored_splits)
    return Recipe(
        trainer, compiled.program, source, compiled.update, timetable, metrics, monitor, mode, source.data.decode
    )


def _name(section: Any) -> str:
    return str(section) if isinstance(section, Target) else section.name
