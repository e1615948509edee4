"""From a checked config to all that a run needs. Whatever can be refused is refused here, before any folder exists."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mlrun import nn
from mlrun.autograd.context import FLOAT, setting
from mlrun.data.dataset import Dataset, Wanted
from mlrun.data.source import Batches
from mlrun.engines.torch.engine import TorchEngine
from mlrun.errors import users_code
from mlrun.experiment.config.files import to_yaml
from mlrun.experiment.config.interpolation import as_written, escape, fill_in, is_waiting, leaves, map_text
from mlrun.experiment.config.options import option_class
from mlrun.experiment.config.schema import AutoEngine, Config, Target
from mlrun.experiment.init_from import compare_data, transplant, weights_file
from mlrun.experiment.losses import FromModel, PerExample
from mlrun.experiment.own_code import instantiate, locate, ready_to_call, seeded
from mlrun.experiment.own_data import OwnData, call_data
from mlrun.experiment.portable import Compiled, compile_portable
from mlrun.experiment.scoring import choose_metrics, choose_monitor, describe_f1, term_names
from mlrun.experiment.shared import Shared
from mlrun.experiment.tiers import is_datamodule, tier_of
from mlrun.graph import State
from mlrun.models.shipped import CNN, MLP, ResNet
from mlrun.nn.losses import IGNORE_INDEX
from mlrun.optim.schedules import Constant, OneCycle, Plateau
from mlrun.optim.timetable import Timetable
from mlrun.settings import SettingError, build, field_types
from mlrun.training.engine import Engine
from mlrun.training.forward import Forward
from mlrun.training.loop import Recipe

if TYPE_CHECKING:
    from mlrun.stochastic.source import Rollouts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experiment:
    config: Config  # with all that followed from the data or the machine filled in
    engine: Engine
    data: "Dataset | Rollouts"
    recipe: Recipe
    state: State  # before the first step

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.data.fingerprint()

    @functools.cached_property
    def tree(self) -> dict[str, Any]:
        return self.config.tree()

    def settings(self) -> dict[str, Any]:
        """The config as the run records it: what took effect, and no name."""
        return self.tree | {"run_id": None}

    def config_file(self) -> bytes:
        return to_yaml(as_written(self.settings())).encode()

    def serving(self, rank: int = 0, ranks: int = 1) -> contextlib.AbstractContextManager[None]:
        """Surrounds training: starts any loader workers, and reads only what this rank needs."""
        source = self.recipe.source
        return source.serving(rank, ranks) if isinstance(source, Batches) else contextlib.nullcontext()

    def describe(self) -> dict[str, str]:
        """What is printed at launch."""
        config, recipe, trainer, timetable = self.config, self.recipe, self.config.trainer, self.recipe.timetable
        size = sum(self.state[name].size for name in recipe.program.trainable)
        parts = f" in parts of {trainer.microbatch_size}" * (trainer.microbatch_size != trainer.batch_size)
        epochs = timetable.total_steps / recipe.source.steps_per_epoch
        length = f"{epochs:.4g} epoch{'s' * (epochs != 1)}, {timetable.total_steps:,} steps"
        best = f"{recipe.mode} {recipe.monitor}" if recipe.monitor else "the last, since there is no validation split"
        own = isinstance(config.scheduler, Target)
        schedule = f"{config.scheduler} by {recipe.program.opaque.own.interval}" if own else timetable
        rate = getattr(config.scheduler, "max_lr", None) or timetable.lr
        loss = "the rollouts' cost" if recipe.source.needs_state else f"{_name(config.loss)} loss"
        return {
            "engine": f"{self.engine}, {config.dtype}",
            "model": f"{_name(config.model)} ({recipe.program.tier} tier), {size:,} trained values",
            "data": f"{_name(config.data)}: {self.data}",
            "training": f"{loss}, {_name(config.optimizer)} at {rate:g}, {schedule}",
            "length": f"{length} of batch {trainer.batch_size}{parts}",
            "best": best,
            **describe_f1(recipe.metrics, self.data),
        }


def assemble(config: Config, folder: Path, fresh: bool = True, shared: Shared | None = None) -> Experiment:
    """`folder` is where the run will be. A run that is not `fresh` has a checkpoint, so it needs no `init_from`."""
    for tracker in config.trackers:
        tracker.check()
    known: dict[str, Any] = {"run:dir": str(folder)}
    if not isinstance(config.data, Target) and config.data.name == "rollouts":  # a program makes its own data
        from mlrun.experiment.rollouts import assemble_rollouts

        experiment = assemble_rollouts(config, known, fresh)
        return dataclasses.replace(experiment, engine=equip(experiment.engine, known))
    shared, section = shared or Shared(), config.data
    # Data that is told the run's folder is that run's own.
    origin = (section, folder if isinstance(section, Target) and _waits_for("run:", section) else None)
    own = shared.once(("call", origin), lambda: call_data(section, known)) if isinstance(section, Target) else None
    if _is_lightning(config, own, known):
        return _assemble_lightning(config, known, fresh, own)
    given, wanted = config, _wanted(config, None if fresh else folder)
    unwrapped = shared.once(("unwrap", origin), own.unwrapped) if own else None
    # A run that records no drop_last has read every split with the training loader's collate_fn.
    as_train = bool(unwrapped) and not fresh and config.trainer.drop_last is None
    unwrapped = unwrapped.collated_as_train() if unwrapped and as_train else unwrapped
    data = shared.once(("load", origin, wanted, as_train), lambda: _understand(given, unwrapped, wanted))
    if not isinstance(config.loss, Target):
        config = dataclasses.replace(config, loss=config.loss.resolved(data))
        if data.ignore_index is None and wanted.ignore_index not in (None, IGNORE_INDEX):
            log.warning("loss.ignore_index is %d, which no target is.", wanted.ignore_index)
    if data.preprocessing.get("kind") == "text" and isinstance(config.model, MLP | CNN | ResNet):
        raise SettingError("model", f"is {config.model.name}, which cannot predict text. Use model=gpt.")
    known["data:input_shape"] = data.input_shape
    known["data:num_outputs"] = data.num_outputs if isinstance(config.loss, Target) else config.loss.num_outputs(data)

    model = build_model(config, known)
    tier = tier_of(type(model))
    if hasattr(model, "rollout") and tier is None:
        raise SettingError("data", "must be rollouts for a stochastic program. Set data=rollouts.")
    if tier is None:
        raise SettingError(
            "model._target_",
            f"must give an mlrun.nn.Module, a torch.nn.Module or a LightningModule, not {type(model).__name__}.",
        )
    if tier == "lightning":  # from a factory function
        return _assemble_lightning(given, known, fresh, own)
    engine = choose_engine(config, "numpy" if tier == "portable" else "torch")
    config = _sized(_with_loader_settings(config, unwrapped, fresh), engine, len(data.splits["train"]))
    source = _batches(config, data)
    source.workers = unwrapped.workers if unwrapped else 0

    loss = build_loss(config, data, known)
    if tier == "portable":
        forward = Forward(model, loss, config.dtype, data.ignore_index)
        config, weights = starting_weights(config, forward.weights(), fresh, model)
        compiled = compile_portable(forward, weights, source, with_cycled_momentum(config), engine.traces)
    else:
        from mlrun.experiment.torch_tier import compile_torch, wrap_module

        module = wrap_module(model, loss, source, config, data.ignore_index)
        config, weights = starting_weights(config, module.weights(), fresh, model)
        compiled = compile_torch(module, weights, source, with_cycled_momentum(config), known, fresh)
    if fresh and config.trainer.init_from:
        compare_data(Path(config.trainer.init_from), data.document())
    engine = equip(engine, known)
    engine.check(compiled.program)
    return Experiment(config, engine, data, _recipe(config, compiled, source, known), compiled.state)


def load_data(config: Config, known: Mapping[str, Any]) -> Dataset:
    own = call_data(config.data, known).unwrapped() if isinstance(config.data, Target) else None
    return _understand(config, own, _wanted(config, Path(known["run:dir"])))


def _wanted(config: Config, begun: Path | None) -> Wanted:
    """`begun` is the folder of a run that may have recorded its classes already."""
    loss = config.loss
    if isinstance(loss, Target):
        task, index = None, loss.keys.get("ignore_index", IGNORE_INDEX)
    else:
        task, index = loss.task, getattr(loss, "ignore_index", None)
    if begun and index == IGNORE_INDEX and index in _recorded_classes(begun):
        index = None
    return Wanted(config.dtype, task, isinstance(loss, Target | FromModel), index if isinstance(index, int) else None)


def _recorded_classes(folder: Path) -> list[Any]:
    try:
        return list(json.loads((folder / "data.json").read_bytes())["classes"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):  # a resume writes a damaged one again
        return []


def _with_loader_settings(config: Config, own: OwnData | None, fresh: bool) -> Config:
    """What the trainer leaves unset follows a DataModule's training loader."""
    trainer, loader = config.trainer, own or OwnData(None, "")
    return config.with_trainer(
        batch_size=trainer.batch_size or loader.batch_size,
        shuffle=loader.shuffle if trainer.shuffle is None else trainer.shuffle,
        drop_last=loader.drop_last if trainer.drop_last is None and fresh else trainer.drop_last,
    )


def _batches(config: Config, data: Dataset) -> Batches:
    trainer, rows = config.trainer, len(data.splits["train"])
    assert trainer.batch_size and trainer.microbatch_size
    if trainer.drop_last and rows < trainer.batch_size:
        raise SettingError("trainer.drop_last", f"leaves no batch of {rows:,} training rows. Lower trainer.batch_size.")
    sizes = trainer.batch_size, trainer.microbatch_size
    return Batches(data, config.seed, config.dtype, *sizes, bool(trainer.shuffle), bool(trainer.drop_last))


def _waits_for(resolver: str, section: Target) -> bool:
    return any(is_waiting(value) and resolver in value for _, value in leaves(section.keys))


def _understand(config: Config, own: OwnData | None, wanted: Wanted) -> Dataset:
    if own:
        return own.dataset(wanted)
    assert not isinstance(config.data, Target)
    return config.data.load(wanted)


def _is_lightning(config: Config, own: OwnData | None, known: Mapping[str, Any]) -> bool:
    """Whether that shows before the data is read, which mlrun may be unable to do for such a model."""
    if not isinstance(config.model, Target):
        return False
    named = locate(str(config.model), "model._target_")
    if isinstance(named, type):
        return tier_of(named) == "lightning"
    if own and is_datamodule(own.returned) and not _waits_for("data:", config.model):
        return tier_of(type(build_model(config, known))) == "lightning"
    return False


def _assemble_lightning(config: Config, known: dict[str, Any], fresh: bool, own: OwnData | None) -> Experiment:
    from mlrun.experiment.lightning_tier import assemble_lightning

    return assemble_lightning(config, known, fresh, own)


def build_model(config: Config, known: Mapping[str, Any]) -> Any:
    def make() -> Any:
        nn.manual_seed(config.seed)
        if isinstance(config.model, Target):
            return instantiate(config.model, "model", known)
        if not isinstance(known["data:input_shape"], list):
            raise SettingError("model", f"is {config.model.name}, which takes one array as x. Give a model._target_.")
        if isinstance(config.loss, FromModel):
            raise SettingError("loss", f"is model, but {config.model.name} computes no loss. Use loss=auto.")
        with users_code("model"):
            return config.model.build(known["data:input_shape"], known["data:num_outputs"])

    with setting(FLOAT, np.dtype(config.dtype)):
        return seeded(make, config.seed, "model", (config.model, "model") if isinstance(config.model, Target) else None)


def starting_weights(config: Config, weights: State, fresh: bool, model: Any = None) -> tuple[Config, State]:
    """The model's own weights, or those of `init_from`, which the config then names by its file."""
    if not fresh or not config.trainer.init_from:
        return config, weights
    path = weights_file(config.trainer.init_from, Path(config.runs_dir))
    weights = transplant(weights, path, config.trainer.init_skip, model)
    return config.with_trainer(init_from=str(path.absolute())), weights


def equip(engine: Engine, known: Mapping[str, Any]) -> Engine:
    """The engine with its callbacks' arguments checked and filled in. The config keeps them as they were written."""
    if not isinstance(engine, TorchEngine):
        return engine
    callbacks = {
        name: ready_to_call(Target(keys), f"engine.callbacks.{name}", known)
        for name, keys in engine.callback_sections.items()
    }
    arguments = map_text(fill_in(engine.trainer_args, known, "engine.trainer_args"), escape)
    return dataclasses.replace(engine, callbacks=callbacks, trainer_args=arguments).in_folder(Path(known["run:dir"]))


def build_loss(config: Config, data: Dataset, known: Mapping[str, Any]) -> PerExample | None:
    if not isinstance(config.loss, Target):
        return config.loss.per_example(data)
    loss = instantiate(config.loss, "loss", known, takes=2)
    if not callable(loss):
        raise SettingError("loss._target_", f"must give a function of (output, y), not {type(loss).__name__}.")
    return loss


def choose_engine(config: Config, automatic: str) -> Engine:
    engine = config.engine
    if isinstance(engine, AutoEngine):
        for key in engine.keys:
            if automatic == "numpy" and key in field_types(TorchEngine) and key not in field_types(Engine):
                raise SettingError(f"engine.{key}", "is for torch, and this model runs on NumPy. Add engine=torch.")
        engine = build(option_class("engine", automatic), engine.keys, "engine")
    if isinstance(engine, TorchEngine) and config.dtype == "float64":
        engine = engine.with_float64()
    return engine.resolved()


def _sized(config: Config, engine: Engine, rows: int) -> Config:
    trainer = config.trainer.sized_for(rows)
    assert trainer.batch_size
    microbatch_size = engine.microbatch_size(trainer.batch_size, trainer.microbatch_size)
    trainer = dataclasses.replace(trainer, microbatch_size=microbatch_size)
    return dataclasses.replace(config, engine=engine, trainer=trainer)


def with_cycled_momentum(config: Config) -> Config:
    """A momentum that the schedule supplies needs its slot, even where the optimizer's own is 0."""
    schedule, rule = config.scheduler, config.optimizer
    if isinstance(schedule, OneCycle) and schedule.cycle_momentum and not isinstance(rule, Target):
        return dataclasses.replace(config, optimizer=rule.with_momentum(schedule.max_momentum))
    return config


def lay_out_schedule(config: Config, lr: float, per_epoch: int) -> Timetable:
    trainer = config.trainer
    schedule = Constant() if isinstance(config.scheduler, Target) else config.scheduler
    timetable = Timetable(schedule, lr, trainer.total_steps(per_epoch), per_epoch)
    for notice in timetable.notices():
        log.warning("%s", notice)
    if (trainer.max_steps or 0) > timetable.total_steps:
        log.warning("trainer.epochs ends the run before trainer.max_steps. Set it to null to go by steps alone.")
    return timetable


def _recipe(config: Config, compiled: Compiled, source: Batches, known: Mapping[str, Any]) -> Recipe:
    trainer, timetable = config.trainer, lay_out_schedule(config, compiled.update.rule.lr, source.steps_per_epoch)
    metrics = choose_metrics(config, source.data, compiled.sample, known)
    if isinstance(config.scheduler, Target) and (direction := compiled.program.opaque.own.plateau_mode):
        config = dataclasses.replace(config, scheduler=Plateau(mode=direction))  # it needs a monitor as mlrun's does
    monitor, mode = choose_monitor(config, term_names(compiled.sample), metrics, "val" in source.scored_splits)
    scoring = metrics, monitor, mode, source.data.decode, source.data.ignore_index
    return Recipe(trainer, compiled.program, source, compiled.update, timetable, *scoring)


def _name(section: Any) -> str:
    return str(section) if isinstance(section, Target) else section.name
