"""One step and one validation of a throwaway copy, to learn before a run begins what only Lightning can tell."""

import inspect
import math
from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any

from mlrun.engines.torch.attributes import Attributes
from mlrun.engines.torch.devices import reseed, use_device
from mlrun.engines.torch.engine import TorchEngine
from mlrun.engines.torch.trainer import lightning_for, make_callbacks, with_mixin
from mlrun.errors import InputError
from mlrun.tasks.lightning.logger import filed_as
from mlrun.tasks.lightning.parameters import train_pretrained_parts
from mlrun.tasks.lightning.project import Project
from mlrun.tasks.lightning.watching import watch_loaders, watch_objects
from mlrun.training.settings import TrainerSettings


@dataclass
class Findings:
    steps_per_epoch: int | None = None  # None for a loader without a length
    rows: int | None = None
    optimizers: list[str] = field(default_factory=list)
    lr: float = 0.0
    size: int = 0  # trained values
    logged: dict[str, str] = field(default_factory=dict)  # from mlrun's name to the module's
    unsaved: tuple[str, ...] = ()  # attributes that change and cannot be saved
    woken: list[str] = field(default_factory=list)  # parts that arrived in eval mode, and are trained


def probe(project: Project, engine: TorchEngine, settings: TrainerSettings) -> Findings:
    pl, callbacks = project.lightning, make_callbacks(engine)
    lightning_for([project.module, *callbacks])
    observer, logger = with_mixin(_Observer, pl.Callback)(), project.make_logger()
    kept = [each for each in callbacks if not isinstance(each, pl.callbacks.Checkpoint)]
    with use_device(engine) as device:
        strategy = pl.strategies.SingleDeviceStrategy(device)
        strategy.world_size = engine.processes  # DataModules divide their batch by it
        arguments = {"strategy": strategy, "logger": logger, "callbacks": [observer, *kept], "profiler": None}
        arguments |= {"limit_val_batches": 2 * project.has_split("val"), "num_sanity_val_steps": 0}
        with project.trainer(engine, settings, **arguments, enable_model_summary=False) as trainer:
            reseed(device, project.seed, "probe")
            trainer.fit(project.module, datamodule=project.datamodule)
    found = observer.found
    if not observer.watched:
        raise ValueError("the training loader gives no batch")
    observer.note(trainer, "train")
    found.logged |= logger.sources
    found.steps_per_epoch = _steps_per_epoch(trainer, engine)
    return found


def _steps_per_epoch(trainer: Any, engine: TorchEngine) -> int | None:
    batches = trainer.num_training_batches
    if math.isinf(batches):
        return None
    if engine.trainer_args.get("use_distributed_sampler", True) and not isinstance(trainer.limit_train_batches, int):
        batches = math.ceil(batches / engine.processes)
    return math.ceil(batches / trainer.accumulate_grad_batches)


class _Observer:
    def __init__(self) -> None:
        self.found = Findings()
        self.watched: list[Attributes] = []  # from the first batch on

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        averaging = lightning_for([module]).callbacks.StochasticWeightAveraging
        if any(isinstance(each, averaging) for each in trainer.callbacks):
            raise InputError(
                "StochasticWeightAveraging lengthens the run and replaces its scheduler, so it could not be resumed. "
                "Use Lightning's WeightAveraging."
            )
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise InputError("training_step takes dataloader_iter, whose place no checkpoint holds. Take a batch.")
        # Those that the module configures for itself would write this copy's weights where the user's belong.
        trainer.callbacks = [each for each in trainer.callbacks if each not in trainer.checkpoint_callbacks]

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self.found.woken = train_pretrained_parts(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        found = self.found
        if not self.watched:
            # A resume runs the hooks up to here again.
            self.watched = [watch_objects(trainer), watch_loaders(trainer, "train")]
            dataset = getattr(trainer.train_dataloader, "dataset", None)
            found.rows = len(dataset) if isinstance(dataset, Sized) else None
            found.optimizers = [type(each).__name__ for each in trainer.optimizers]
            found.lr = first_rate(trainer)
            found.size = sum(each.numel() for each in module.parameters() if each.requires_grad)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if ends_update(trainer, batch_idx):
            stop_with_validation(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.found.unsaved = tuple(name for watched in self.watched for name in watched.unsaved())

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.note(trainer, "train")

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self.note(trainer, "val")

    def note(self, trainer: Any, stage: str) -> None:
        """These include names that are kept from loggers."""
        for name in trainer.callback_metrics.keys() - self.found.logged.values():
            self.found.logged["/".join(filed_as(name, stage))] = name


def first_rate(trainer: Any) -> float:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return float(groups[0].get("lr") or 0) if groups else 0.0


def ends_update(trainer: Any, batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or ends_epoch(trainer, batch_idx)


def ends_epoch(trainer: Any, batch_idx: int) -> bool:
    return trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches


def stop_with_validation(trainer: Any) -> None:
    """Lightning validates once more on `should_stop`, though only in an epoch that validates."""
    trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
