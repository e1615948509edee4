"""Making a Lightning Trainer that leaves signals, checkpoints and the terminal to mlrun."""

import contextlib
import importlib
import inspect
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from mlrun.engines.torch.settings import TorchSettings
from mlrun.errors import InputError, suggest, users_code
from mlrun.settings import SettingError

PACKAGES = ("pytorch_lightning", "lightning.pytorch")
_LOGGERS = (*PACKAGES, "lightning_fabric", "lightning.fabric")
# Advice on what mlrun has decided, which the user cannot act on.
_NOISE = (
    ".*configure_optimizers` returned `None`",
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*available but not used",
    ".*The `srun` command is available",
    ".*module.s. in eval mode",
    ".*LeafSpec",
)
# They act on the Trainer's own optimizer, validation or checkpoints, which only a LightningModule uses.
_REPLACED = {
    "Checkpoint": "trainer.checkpoint_every_steps and trainer.monitor",
    "EarlyStopping": "trainer.early_stop_patience",
    "LearningRateMonitor": "the `lr` that every training record has",
    "GradientAccumulationScheduler": "trainer.microbatch_size",
    "StochasticWeightAveraging": "trainer.ema_decay",
    "WeightAveraging": "trainer.ema_decay",
    "BaseFinetuning": "optimizer.groups",
}


class Interrupted(Exception):
    """Leaves `fit` within an epoch, without the hooks that tell callbacks that the epoch has ended."""


def package_of(instance: Any) -> str | None:
    """Which of the two Lightning packages an object's class comes from. Their Trainers reject each other's."""
    homes = [base.__module__ for base in type(instance).__mro__]
    return next((package for home in homes for package in PACKAGES if home.startswith(f"{package}.")), None)


def lightning_for(objects: Sequence[Any]) -> Any:
    packages = {package: each for each in objects if (package := package_of(each))}
    if len(packages) > 1:
        named = " and ".join(f"{type(each).__name__} is from {package}" for package, each in packages.items())
        raise InputError(f"{named}, and a Trainer takes only one of the two. Import them from the same package.")
    return importlib.import_module(next(iter(packages), PACKAGES[0]))


def plain_environment(pl: Any) -> Any:
    return importlib.import_module(f"{pl.__name__}.plugins.environments").LightningEnvironment


def with_mixin(mixin: type, base: type) -> Any:
    """A class of mlrun's, as a subclass of one from the Lightning package in use."""
    return type(mixin.__name__, (mixin, base), {"__module__": mixin.__module__})


def make_callbacks(engine: TorchSettings) -> list[Any]:
    return [_instantiate(keys) for keys in engine.callback_sections.values()]


def check_trainer_settings(engine: TorchSettings, stepped: bool = False) -> None:
    """Refuses callbacks and Trainer arguments that cannot work. `stepped` is for a model that is no LightningModule."""
    with users_code("engine.callbacks"):
        callbacks = make_callbacks(engine)
    pl = lightning_for(callbacks)
    for name, callback in zip(engine.callback_sections, callbacks, strict=True):
        key, kind = f"engine.callbacks.{name}", type(callback).__name__
        if not isinstance(callback, pl.Callback):
            raise SettingError(key, f"must give a Lightning Callback, not {kind}.")
        if isinstance(callback, pl.callbacks.ProgressBar):
            raise SettingError(key, f"is a {kind}, but mlrun shows the progress itself. Remove it.")
        for base in type(callback).__mro__ if stepped else ():
            if base.__name__ in _REPLACED and base.__module__.startswith(PACKAGES):
                raise SettingError(key, f"is a {kind}, which needs a LightningModule. Use {_REPLACED[base.__name__]}.")
    known = inspect.signature(pl.Trainer).parameters
    for name in engine.trainer_args:
        if name not in known:
            raise SettingError(f"engine.trainer_args.{name}", f"is no Trainer argument. {suggest(name, known)}")
    with users_code("engine.trainer_args"), open_trainer(pl, engine, accelerator="cpu"):
        pass


@contextlib.contextmanager
def open_trainer(pl: Any, engine: TorchSettings, **arguments: Any) -> Iterator[Any]:
    """A Trainer to call within the block."""
    with _quiet():
        given: dict[str, Any] = {"enable_model_summary": False, "logger": False, "devices": 1, "plugins": []}
        given |= _instantiate(engine.trainer_args) | arguments
        if "strategy" not in given:  # or Lightning would look for a cluster, and take its ranks and signals
            given["plugins"] = [*given["plugins"], plain_environment(pl)()]
        given.setdefault("enable_checkpointing", False)
        trainer = pl.Trainer(enable_progress_bar=False, **given)
        # Lightning's SIGTERM handler exits with status 0 before anything is saved, and it has no switch.
        trainer._signal_connector.register_signal_handlers = lambda: None
        try:
            yield trainer
        except Interrupted:
            pass
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    loggers = [logging.getLogger(f"{name}.utilities.rank_zero") for name in _LOGGERS]
    loggers += [logging.getLogger(f"{name}.accelerators.cuda") for name in PACKAGES]
    with warnings.catch_warnings(), contextlib.ExitStack() as levels:
        for message in _NOISE:
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            levels.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


def _instantiate(keys: dict[str, Any]) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(keys, _convert_="all")
    except InstantiationException as error:
        raise (error.__cause__ or error) from None
