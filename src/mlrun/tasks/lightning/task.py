"""The Task of a LightningModule: what mlrun still decides for it, and what it must refuse to."""

import contextlib
import dataclasses
import hashlib
import logging
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.checks.report import Report
from mlrun.config.schema import Config, Target, load_config
from mlrun.data.dataset import DataRequest, Dataset
from mlrun.data.keys import Key
from mlrun.data.loader_splits import LoaderDataset
from mlrun.data.source import describe_epochs
from mlrun.data.user_datasets import splits_in
from mlrun.engines.torch.attributes import say_unsaved
from mlrun.engines.torch.devices import use_device
from mlrun.engines.torch.engine import TorchEngine
from mlrun.engines.torch.trainer import check_trainer_settings
from mlrun.errors import suggest, users_code
from mlrun.graph import State
from mlrun.nn.metrics import METRICS
from mlrun.optim.schedules import Mode
from mlrun.settings import SettingError
from mlrun.tasks.building import build_model, choose_engine, starting_weights, with_callbacks
from mlrun.tasks.datamodules import defines
from mlrun.tasks.detection import is_datamodule
from mlrun.tasks.kinds import LIGHTNING
from mlrun.tasks.lightning.loaders import datamodule_of, loaders_of
from mlrun.tasks.lightning.probe import Findings, probe
from mlrun.tasks.lightning.project import Project
from mlrun.tasks.lightning.session import LightningSession
from mlrun.tasks.loading import TaskParts, read_data
from mlrun.tasks.task import CANNOT_CHECK, Examine, Task
from mlrun.tasks.user_data import UserData, call_data
from mlrun.training.loop import Loop, LoopSettings

log = logging.getLogger(__name__)

_EPOCHS = 10
_DECIDED_IN = {
    "optimizer": "configure_optimizers",
    "scheduler": "configure_optimizers",
    "loss": "training_step",
    "metrics": "validation_step",
}
_INSTEAD = {
    "microbatch_size": "engine.trainer_args.accumulate_grad_batches",
    "ema_decay": "Lightning's WeightAveraging in engine.callbacks",
}


@dataclass(frozen=True)
class _LoaderSizes:
    """Stands for the data of a module or DataModule whose loaders mlrun does not read."""

    rows: int | None = None
    steps_per_epoch: int | None = None

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.rows} {self.steps_per_epoch}".encode()).hexdigest()

    def document(self) -> dict[str, Any]:
        return {"rows": {"train": self.rows}, "arrays": {}, "task": None, "classes": (), "preprocessing": {}}

    def __str__(self) -> str:
        return f"{self.rows:,} train rows" if self.rows else "loaders of unknown size"


@dataclass(frozen=True, kw_only=True)
class LightningTask(Task):
    kind = LIGHTNING
    state_is_complete = False  # `setup` may make layers
    engine: TorchEngine
    project: Project
    found: Findings

    @contextlib.contextmanager
    def open(self, state: State) -> Iterator[LightningSession]:
        with use_device(self.engine) as device:
            yield LightningSession(self.engine, self.project, state, device)

    def evaluate(
        self, session: LightningSession, split: str, loop: Loop | None = None, watch: Any = None
    ) -> dict[str, float]:
        return session.evaluate(split)  # it knows the Loop that it has fitted

    @users_code(CANNOT_CHECK)
    def check_gradients(self, examine: Examine) -> Report:
        from mlrun.tasks.lightning.gradcheck import examine_lightning

        return examine_lightning(self.project, self.engine, examine)

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in super().settings().items() if key not in _DECIDED_IN}

    def describe(self) -> dict[str, str]:
        config, settings, found = self.config, self.loop_settings, self.found
        steps = settings.total_steps
        named = config.data if isinstance(config.data, Target) else config.data.name
        data = "the module's own" if self.project.datamodule is None else named
        return {
            "engine": f"{self.engine}, {config.dtype}",
            "model": f"{config.model} (lightning tier), {found.size:,} trained values",
            "data": f"{data}: {self.data}",
            "training": f"the module's own loss and {' and '.join(found.optimizers) or 'updates'} at {found.lr:g}",
            "length": describe_epochs(steps, found.steps_per_epoch) if found.steps_per_epoch else f"{steps:,} steps",
            "best": f"{settings.mode} {settings.monitor}"
            if settings.monitor
            else "the last, since no val/loss is logged",
        }


def lightning_task(parts: TaskParts) -> LightningTask:
    config, runtime, user_data = parts.config, parts.runtime, parts.user_data
    engine = choose_engine(config, LIGHTNING.default_engine)
    if not isinstance(engine, TorchEngine):
        raise SettingError("engine", f"is {engine.name}, which cannot run a LightningModule. Use engine=torch.")
    defaults = load_config(None)[0]
    _refuse_overridden(config, defaults)
    data = None
    if not (user_data and (is_datamodule(user_data.returned) or user_data.has_loaders)):
        data = read_data(config, user_data, DataRequest(config.dtype, None, own_loss=True))
        if isinstance(data, LoaderDataset):
            raise SettingError(
                "data.collate_fn", "packs its samples. For a LightningModule, return DataLoaders with it."
            )
        runtime |= {"data:input_shape": data.input_shape, "data:num_outputs": data.num_outputs}
    trainer = config.trainer
    sized = dataclasses.replace(trainer, epochs=trainer.epochs or (None if trainer.max_steps else _EPOCHS))

    with tempfile.TemporaryDirectory() as scratch:
        rehearsal = runtime | {"run:dir": scratch}
        module = build_model(config, rehearsal)
        if data and config.data == defaults.data and defines(module, "train_dataloader"):
            data = None
        elif data:
            sized = trainer.sized_for(len(data.splits["train"]))
        _refuse_unusable(config, module, data)
        # This is no refusal, since some stored configs have it as a default.
        if data is None and trainer.shuffle and parts.fresh:
            log.warning("trainer.shuffle does nothing here: your own loaders decide the order. Shuffle in them.")
        config = dataclasses.replace(config, engine=engine, trainer=sized)
        probing = with_callbacks(engine, rehearsal)
        probing.check_own_steps(config.dtype)
        check_trainer_settings(probing)
        with users_code("The LightningModule cannot take a first step"):
            found = probe(_project(config, module, data, user_data, rehearsal), probing, sized)
    if found.steps_per_epoch is None and not sized.max_steps:
        raise SettingError("trainer.max_steps", "is needed, since the training loader has no length. Set it.")

    user_data = call_data(config.data, runtime) if data is None and isinstance(config.data, Target) else user_data
    project = _project(config, build_model(config, runtime), data, user_data, runtime)
    splits = tuple(split for split in ("val", "test") if project.has_split(split))
    for key in ("max_val_batches", "validate_every_steps", "validate_every_epochs"):
        if getattr(sized, key) and "val" not in splits:
            raise SettingError(f"trainer.{key}", "does nothing, since the module has no validation. Remove it.")
    monitor, mode = _monitor(config, found.logged)
    project.monitored, project.unsaved = found.logged.get(monitor or ""), found.unsaved
    say_unsaved(found.unsaved)
    if found.woken:
        log.warning(
            "%s is in eval mode, as from_pretrained leaves it, but is being trained, so it trains with its dropout. "
            "To train it without, call its eval() in on_train_start.",
            " and ".join(found.woken),
        )
    config, state = starting_weights(config, project.weights(), parts.fresh, project.module)
    trainable = tuple(f"model/{path}" for path, each in project.module.named_parameters() if each.requires_grad)
    engine = with_callbacks(engine, runtime)
    per_epoch = found.steps_per_epoch or sized.max_steps
    assert per_epoch
    settings = LoopSettings(config.trainer, per_epoch, sized.total_steps(per_epoch), splits, monitor, mode, trainable)
    seen = data or _LoaderSizes(rows=found.rows, steps_per_epoch=found.steps_per_epoch)
    return LightningTask(
        config=config, engine=engine, data=seen, loop_settings=settings, state=state, project=project, found=found
    )


def _project(
    config: Config, module: Any, data: Dataset | None, user_data: UserData | None, runtime: Mapping[str, Any]
) -> Project:
    datamodule = user_data.returned if user_data and data is None else None
    if user_data and user_data.has_loaders:
        datamodule = datamodule_of(splits_in(user_data.returned, user_data.source), module)
    if data:
        assert isinstance(config.engine, TorchEngine)
        trainer, processes = config.trainer, config.engine.processes
        assert trainer.batch_size
        if trainer.batch_size % processes:
            raise SettingError("trainer.batch_size", f"must divide evenly among {processes} devices. Change it.")
        loaders = loaders_of(data, config, trainer.batch_size // processes, user_data.workers if user_data else 0)
        datamodule = datamodule_of(loaders, module)
    return Project(module, datamodule, config.seed, config.dtype, Path(runtime["run:dir"], "lightning").absolute())


def _refuse_overridden(config: Config, defaults: Config) -> None:
    printed = config.given >= _DECIDED_IN.keys()  # by `mlrun config`, or for a job, with every default spelt out
    for section, method in _DECIDED_IN.items():
        if getattr(config, section) != getattr(defaults, section) or (section in config.given and not printed):
            raise SettingError(
                section,
                f"is set, but a LightningModule decides that in its {method}. "
                "Remove it, and pass what the module takes as model.<argument>.",
            )
    for key, instead in _INSTEAD.items():
        if getattr(config.trainer, key):
            raise SettingError(f"trainer.{key}", f"does not act on a LightningModule. Use {instead}.")
    if config.trainer.clip_norm and config.trainer.clip_value:
        raise SettingError("trainer.clip_value", "and clip_norm are both set, and Lightning clips one way. Remove one.")


def _refuse_unusable(config: Config, module: Any, data: Dataset | None) -> None:
    trainer = config.trainer
    if data and "w" in data.splits["train"].take(np.zeros(1, int), Key(config.seed, "train", 0, 0)):
        raise SettingError(
            "data",
            "has sample weights, but a LightningModule gets (x, y) batches and computes its own loss. "
            "Remove them, or yield them from a loader of your own.",
        )
    given = {"batch_size": trainer.batch_size, "drop_last": trainer.drop_last, "shuffle": trainer.shuffle is False}
    if data is None and (key := next(filter(given.get, given), None)):
        raise SettingError(
            f"trainer.{key}", "is set, but your own loaders decide that. Pass it to them, as data.<argument>."
        )
    if not module.automatic_optimization and (trainer.clip_norm or trainer.clip_value):
        key = "trainer.clip_norm" if trainer.clip_norm else "trainer.clip_value"
        raise SettingError(key, "does not act under manual optimization. Call self.clip_gradients in the module.")


def _monitor(config: Config, logged: Mapping[str, str]) -> tuple[str | None, Mode]:
    """`logged` maps mlrun's names to the module's. Either may be asked for; validation's comes first."""
    trainer, asked = config.trainer, config.trainer.monitor
    if asked is None and "val/loss" not in logged:
        if trainer.early_stop_patience or trainer.mode:
            raise SettingError("trainer.monitor", f"is needed. {suggest('', logged.values(), 'logged names')}")
        return None, "min"
    names = {theirs: ours for ours, theirs in sorted(logged.items())} | {name: name for name in [*logged, "train/loss"]}
    monitor = names.get(asked or "val/loss") or names.get(f"val/{asked}")
    if monitor is None:
        raise SettingError("trainer.monitor", f"is '{asked}', which the module does not log. {suggest(asked, names)}")
    name = monitor.partition("/")[2].partition("/dataloader_idx_")[0].removesuffix("_epoch")
    metric = METRICS.get({"acc": "accuracy"}.get(name, name))
    mode: Mode | None = trainer.mode or ("min" if name.endswith("loss") else metric.mode if metric else None)
    if mode is None:
        raise SettingError("trainer.mode", f"must say which way {monitor} is better. Set it to min or max.")
    return monitor, mode
