"""A LightningModule's `training_step` as the subject of a gradient check."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from mlrun.checks.report import Report
from mlrun.engines.torch.devices import reseed, use_device
from mlrun.engines.torch.engine import TorchEngine
from mlrun.engines.torch.trainer import Interrupted, with_mixin
from mlrun.tasks.lightning.parameters import train_pretrained_parts
from mlrun.tasks.lightning.project import Project
from mlrun.tasks.task import Examine, Unsupported
from mlrun.tasks.torch.gradcheck.subject import ModuleSubject
from mlrun.training.settings import TrainerSettings


def examine_lightning(project: Project, engine: TorchEngine, examine: Examine) -> Report:
    """Within a real `fit`, so that the module has been set up and the batch has passed through its hooks."""
    if not project.module.automatic_optimization:
        raise Unsupported(
            "Under manual optimization, training_step changes the weights itself and returns no loss to check."
        )
    with use_device(engine) as device:
        first = with_mixin(_AtFirstBatch, project.lightning.Callback)(examine, device, project.seed)
        arguments = {"callbacks": [first], "num_sanity_val_steps": 0, "enable_checkpointing": True}
        with project.trainer(engine, TrainerSettings(epochs=1), **arguments) as trainer:
            reseed(device, project.seed, "setup")
            trainer.fit(project.module, datamodule=project.datamodule)
    return first.report


class _AtFirstBatch:
    def __init__(self, examine: Examine, device: torch.device, seed: int) -> None:
        self._examine, self._device, self._seed = examine, device, seed

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        train_pretrained_parts(trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        module.log = module.log_dict = lambda *arguments, **options: None
        batch = trainer.precision_plugin.convert_input(batch)
        arguments = list(trainer.fit_loop.epoch_loop._build_kwargs({}, batch, batch_idx).values())

        def loss() -> torch.Tensor:
            reseed(self._device, self._seed, "gradcheck")
            with trainer.precision_plugin.train_step_context():
                returned = module.training_step(*copy.deepcopy(arguments))
            return returned["loss"] if isinstance(returned, Mapping) else returned

        parameters = {f"model/{path}": each for path, each in module.named_parameters() if each.requires_grad}
        self.report = self._examine(ModuleSubject({"model": module}, parameters, loss))
        raise Interrupted
