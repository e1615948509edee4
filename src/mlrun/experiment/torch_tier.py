"""The torch tier: a torch.nn.Module, with mlrun's batches, loop and (unless the user brings one) optimizer."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from mlrun.data.source import Batches
from mlrun.engines.torch.devices import autocast, occupying, snapshot
from mlrun.engines.torch.engine import TorchEngine
from mlrun.engines.torch.own_optimizer import OwnParts, rate_holder
from mlrun.engines.torch.user_module import BuiltInLoss, UserModule
from mlrun.errors import users_code
from mlrun.experiment.config.schema import Config, Target
from mlrun.experiment.own_code import instantiate
from mlrun.experiment.portable import Compiled
from mlrun.graph import State
from mlrun.optim.rules import SGD, Rule
from mlrun.optim.schedules import OneCycle
from mlrun.settings import SettingError, check
from mlrun.training.program import opaque_program, plan_update

_BY_STEP = (torch.optim.lr_scheduler.OneCycleLR, torch.optim.lr_scheduler.CyclicLR)
_CANNOT_RUN = "The model cannot run on a batch of this data"


def wrap_module(model: Any, loss: Callable[[Any, Any], Any] | None, source: Batches, config: Config) -> UserModule:
    if not isinstance(config.engine, TorchEngine):
        raise SettingError("engine", "must be torch for a torch.nn.Module. Use engine=torch.")
    if isinstance(loss, torch.nn.Module) and any(each.requires_grad for each in loss.parameters()):
        raise SettingError("loss", "has parameters that would not be trained. Freeze them, or move them to the model.")
    if loss is not None and not isinstance(config.loss, Target):
        loss = BuiltInLoss(loss, config.dtype)
    source.fill = False  # a short batch runs as it is
    with users_code(_CANNOT_RUN):
        module = UserModule(model, loss, config.dtype)
        module.materialize(source.draw(0).microbatches[0])
    return module


def compile_torch(
    module: UserModule, weights: State, source: Batches, config: Config, known: Mapping[str, Any]
) -> Compiled:
    assert isinstance(config.engine, TorchEngine)
    with users_code(_CANNOT_RUN), occupying(config.engine) as device, autocast(config.engine, device):
        batch = source.draw(0).microbatches[0]
        module.place(device)
        outputs = module.run("train", batch, {})
        if not outputs["objective"].requires_grad:
            raise ValueError("the loss depends on no parameter that requires a gradient")
        _try_single_row(module, source)
    trained = {name: tensor.requires_grad for name, tensor in module.parameters.items()}
    optimizer, sample_optimizer = _own_optimizer(config, module, known)
    rule = config.optimizer if isinstance(config.optimizer, Rule) else SGD(lr=float(sample_optimizer.defaults["lr"]))
    update = plan_update(rule, config.trainer, weights, trained, [name for name in weights if name not in trained])
    for path in {name.removeprefix("model/") for name in trained} - update.trained.keys():
        module.parameters[f"model/{path}"].requires_grad_(False)  # which spares their backward pass
    module.own = dataclasses.replace(
        _own_scheduler(config, sample_optimizer, known), optimizer=optimizer, update=update
    )
    program, state = opaque_program("torch", config.dtype, update, weights, module)
    return Compiled(program, update, state, batch.arrays | {name: snapshot(each) for name, each in outputs.items()})


def _try_single_row(module: UserModule, source: Batches) -> None:
    """This tier runs a short batch as it is, and one row is too few for BatchNorm."""
    last = source.picks(source.steps_per_epoch - 1)[-1]
    if last.real == 1:
        with users_code(
            "An epoch ends with a batch of one row. Change trainer.batch_size, as the model cannot take that"
        ):
            module.run("train", source.read(last), {})


def _own_optimizer(config: Config, module: UserModule, known: Mapping[str, Any]) -> tuple[Any, Any]:
    """The function that makes the user's optimizer, if there is one, and an optimizer to try their scheduler on."""
    if not isinstance(config.optimizer, Target):
        # Only where it is needed, since a first torch optimizer takes a second to import the compiler.
        return None, rate_holder(config.optimizer.lr) if isinstance(config.scheduler, Target) else None
    if isinstance(config.scheduler, OneCycle) and config.scheduler.cycle_momentum:
        raise SettingError("scheduler.cycle_momentum", "acts only on mlrun's optimizers. Set it to false.")
    make = instantiate(Target({**config.optimizer.keys, "_partial_": True}), "optimizer", known)
    with users_code(f"optimizer: {config.optimizer} failed"):
        optimizer = make([each for each in module.parameters.values() if each.requires_grad])
    if not isinstance(optimizer, torch.optim.Optimizer) or "lr" not in optimizer.defaults:
        raise SettingError("optimizer._target_", f"must give a torch optimizer, not {type(optimizer).__name__}.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise SettingError("optimizer._target_", "needs a closure. Use it from a LightningModule.")
    return make, optimizer


def _own_scheduler(config: Config, optimizer: torch.optim.Optimizer, known: Mapping[str, Any]) -> OwnParts:
    if not isinstance(config.scheduler, Target):
        return OwnParts()
    keys = {**config.scheduler.keys, "_partial_": True}
    asked = check(Literal["step", "epoch"] | None, keys.pop("interval", None), "scheduler.interval", {})
    make = instantiate(Target(keys), "scheduler", known)
    with users_code(f"scheduler: {config.scheduler} failed"):
        scheduler = make(optimizer)
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise SettingError("scheduler._target_", f"must give a torch scheduler, not {type(scheduler).__name__}.")
    if not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return OwnParts(scheduler=make, interval=asked or ("step" if isinstance(scheduler, _BY_STEP) else "epoch"))
    if asked:
        raise SettingError("scheduler.interval", "does not apply, since a plateau counts validations. Remove it.")
    return OwnParts(scheduler=make, interval="validation", plateau_mode=scheduler.mode)
