"""A user's Lightning objects, and mlrun's settings in the Trainer's words."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mlrun.engines.torch.arrays import convert_module, to_numpy
from mlrun.engines.torch.engine import TorchEngine
from mlrun.engines.torch.trainer import lightning_for, open_trainer, with_mixin
from mlrun.graph import State
from mlrun.tasks.datamodules import defines
from mlrun.tasks.lightning.logger import RunLogger
from mlrun.training.settings import TrainerSettings


@dataclass
class Project:
    module: Any
    datamodule: Any  # None where the module has loaders of its own
    seed: int
    dtype: str
    folder: Path  # for what Lightning and the user's code write
    monitored: str | None = None  # as the module logs it
    unsaved: tuple[str, ...] = ()  # what the launch has named as changing but not saved

    def __post_init__(self) -> None:
        self.lightning = lightning_for([self.module, self.datamodule])
        convert_module(self.module, getattr(torch, self.dtype))

    def has_split(self, split: str) -> bool:
        step = "validation_step" if split == "val" else f"{split}_step"
        sources = [each for each in (self.module, self.datamodule) if each is not None]
        return defines(self.module, step) and any(defines(each, f"{split}_dataloader") for each in sources)

    def weights(self) -> State:
        return weights_of(self.module.state_dict())

    def make_logger(self) -> Any:
        return with_mixin(RunLogger, self.lightning.loggers.Logger)(self.lightning, self.folder)

    @contextlib.contextmanager
    def trainer(self, engine: TorchEngine, settings: TrainerSettings, **arguments: Any) -> Iterator[Any]:
        """The `arguments` override those that follow from the settings."""
        with open_trainer(self.lightning, engine, **self._arguments(engine, settings) | arguments) as trainer:
            if trainer.logger:
                trainer.logger.trainer = trainer
            if trainer.precision == "64-true":
                trainer.precision_plugin.convert_module = _to_float64
            yield trainer

    def _arguments(self, engine: TorchEngine, trainer: TrainerSettings) -> dict[str, Any]:
        arguments = {
            "accelerator": engine.accelerator,
            "precision": engine.precision or ("64-true" if self.dtype == "float64" else "32-true"),
            "max_epochs": trainer.epochs or -1,
            # Under manual optimization Lightning counts each optimizer's steps, so there only mlrun counts.
            "max_steps": trainer.max_steps if trainer.max_steps and self.module.automatic_optimization else -1,
            "log_every_n_steps": trainer.log_every_steps or 50,
            "limit_val_batches": trainer.max_val_batches if self.has_split("val") else 0,
            "check_val_every_n_epoch": None if trainer.validate_every_steps else trainer.validate_every_epochs or 1,
            "gradient_clip_val": trainer.clip_norm or trainer.clip_value,
            "gradient_clip_algorithm": "value" if trainer.clip_value else None,
        }
        if trainer.validate_every_steps:
            window = engine.trainer_args.get("accumulate_grad_batches", 1)
            arguments["val_check_interval"] = trainer.validate_every_steps * window
        return arguments


def _to_float64(module: Any) -> Any:
    """Lightning's own would also widen a part that the module keeps in half precision, and no complex one."""
    module._dtype = torch.float64
    return convert_module(module, torch.float64)


def weights_of(state_dict: dict[str, Any]) -> State:
    return {
        f"model/{path}": to_numpy(value)
        for path, value in state_dict.items()
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
    }
