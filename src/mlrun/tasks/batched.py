"""What a portable and a torch model share: mlrun cuts a data set into batches for them, and scores their outputs."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlrun.config.schema import Config, Target
from mlrun.config.user_code import instantiate
from mlrun.config.user_rules import with_user_rules
from mlrun.data.dataset import Dataset
from mlrun.data.loader_splits import LoaderDataset
from mlrun.data.source import Batches, DataSource, Microbatch
from mlrun.graph import Arrays, State, UpdateProgram
from mlrun.optim.schedules import Plateau
from mlrun.optim.update import Update
from mlrun.settings import SettingError
from mlrun.tasks.building import choose_engine, run_schedule_for, with_callbacks
from mlrun.tasks.init_from import compare_data
from mlrun.tasks.kinds import PORTABLE, Kind
from mlrun.tasks.loading import TaskParts
from mlrun.tasks.metrics import choose_metrics, choose_monitor, term_names
from mlrun.tasks.task import loop_settings_for
from mlrun.tasks.user_data import UserData
from mlrun.training.engine import Engine
from mlrun.training.feed import Feed
from mlrun.training.losses import PerExample


class Compiled(NamedTuple):
    program: UpdateProgram
    update: Update
    state: State
    sample: Arrays  # one microbatch, with the model's outputs for it


class Batched(NamedTuple):
    """A model with its data and loss, before it is traced or wrapped."""

    config: Config
    engine: Engine
    model: Any
    loss: PerExample | None
    source: DataSource
    runtime: Mapping[str, Any]  # the values of `${data:...}` and `${run:...}`
    fresh: bool

    def task_fields(self, config: Config, compiled: Compiled, plateau_mode: Any = None) -> dict[str, Any]:
        """For a SteppedTask. `plateau_mode` is that of a scheduler of the user's own that follows the monitor."""
        source, data = self.source, self.source.data
        if isinstance(data, LoaderDataset):
            from mlrun.tasks.loaders.sizing import with_models_classes

            data = with_models_classes(data, config, compiled.sample)
        if self.fresh and config.trainer.init_from:
            compare_data(Path(config.trainer.init_from), data.document())
        run_schedule = run_schedule_for(
            with_user_rules(config, self.runtime), compiled.update.rule.lr, source.steps_per_epoch
        )
        metrics = choose_metrics(config, data, compiled.sample, self.runtime)
        monitored = dataclasses.replace(config, scheduler=Plateau(mode=plateau_mode)) if plateau_mode else config
        monitor, mode = choose_monitor(monitored, term_names(compiled.sample), metrics, "val" in source.scored_splits)
        feed = Feed(compiled.program, source, compiled.update, run_schedule, metrics, data.decode, data.ignore_index)
        settings = loop_settings_for(config, feed, monitor, mode)
        engine = with_callbacks(self.engine, self.runtime)
        return {
            "config": config,
            "engine": engine,
            "data": data,
            "loop_settings": settings,
            "state": compiled.state,
            "feed": feed,
        }


def with_batches(parts: TaskParts, kind: Kind) -> Batched:
    config, data, loader = parts.config_with_loss, parts.data, parts.unwrapped or UserData(None, "")
    engine = choose_engine(config, kind.default_engine)
    source: DataSource
    if isinstance(data, LoaderDataset):
        from mlrun.tasks.loaders.sizing import with_loader_source

        config, source = with_loader_source(config, engine, data, traced=kind is PORTABLE and engine.traces)
    else:
        config = _sized(_with_loader_settings(config, loader, parts.fresh), engine, len(data.splits["train"]))
        source = _batches(config, data)
        source.workers = loader.workers
    per_epoch = source.steps_per_epoch
    parts.runtime |= {"run:steps_per_epoch": per_epoch, "run:total_steps": config.trainer.total_steps(per_epoch)}
    loss = _build_loss(config, data, parts.runtime)
    return Batched(config, engine, parts.model, loss, source, parts.runtime, parts.fresh)


def sample_of(batch: Microbatch, outputs: Arrays, predicted: np.ndarray | None) -> Arrays:
    """Without `y` if the loss `predicted` other targets, as a causal model shifts them: metrics would be misaligned."""
    sample = batch.arrays | outputs
    if predicted is not None and "y" in sample and sample["y"].ndim > 1 and sample["y"].dtype.kind == "i":
        return {name: each for name, each in sample.items() if name != "y" or np.array_equal(each.flat, predicted.flat)}
    return sample


def _build_loss(config: Config, data: Dataset, runtime: Mapping[str, Any]) -> PerExample | None:
    if not isinstance(config.loss, Target):
        return config.loss.per_example(data)
    loss = instantiate(config.loss, "loss", runtime, takes=2)
    if not callable(loss):
        raise SettingError("loss._target_", f"must give a function of (output, y), not {type(loss).__name__}.")
    return loss


def _with_loader_settings(config: Config, loader: UserData, fresh: bool) -> Config:
    """What the trainer leaves unset follows a DataModule's training loader."""
    trainer = config.trainer
    return config.with_trainer(
        batch_size=trainer.batch_size or loader.batch_size,
        shuffle=loader.shuffle if trainer.shuffle is None else trainer.shuffle,
        drop_last=loader.drop_last if trainer.drop_last is None and fresh else trainer.drop_last,
    )


def _sized(config: Config, engine: Engine, rows: int) -> Config:
    trainer = config.trainer.sized_for(rows)
    assert trainer.batch_size
    microbatch_size = engine.microbatch_size(trainer.batch_size, trainer.microbatch_size)
    trainer = dataclasses.replace(trainer, microbatch_size=microbatch_size)
    return dataclasses.replace(config, engine=engine, trainer=trainer)


def _batches(config: Config, data: Dataset) -> Batches:
    trainer, rows = config.trainer, len(data.splits["train"])
    assert trainer.batch_size and trainer.microbatch_size
    if trainer.drop_last and rows < trainer.batch_size:
        raise SettingError("trainer.drop_last", f"leaves no batch of {rows:,} training rows. Lower trainer.batch_size.")
    sizes = trainer.batch_size, trainer.microbatch_size
    return Batches(data, config.seed, config.dtype, *sizes, bool(trainer.shuffle), bool(trainer.drop_last))
