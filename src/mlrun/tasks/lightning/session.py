"""A LightningModule, open on torch. Its State is the module's weights, and the rest of Lightning's checkpoint."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from mlrun.engines.torch.attributes import Attributes
from mlrun.engines.torch.devices import reseed
from mlrun.engines.torch.engine import TorchEngine
from mlrun.engines.torch.trainer import make_callbacks, with_mixin
from mlrun.graph import State
from mlrun.tasks.lightning.bridge import Bridge
from mlrun.tasks.lightning.checkpoints import Store, tensors_of
from mlrun.tasks.lightning.loops import Stock, after_setup, around
from mlrun.tasks.lightning.project import Project
from mlrun.tasks.lightning.strategy import strategy_for
from mlrun.tasks.lightning.watching import watch_objects
from mlrun.training.engine import TaskSession
from mlrun.training.loop import Loop, ScoringInterrupted
from mlrun.training.settings import TrainerSettings


class LightningSession(TaskSession):
    def __init__(self, engine: TorchEngine, project: Project, state: State, device: torch.device) -> None:
        self._engine, self._project, self._device = engine, project, device
        self._store = Store(project, state)
        self._loop: Loop | None = None
        self._trained: Attributes | None = None
        self._ending: Any = None
        self.load(state)

    def fit(self, loop: Loop) -> None:
        self._loop, project, logger = loop, self._project, self._project.make_logger()
        bridge = with_mixin(Bridge, project.lightning.Callback)(project, loop, logger, self._store)
        if not bridge.going:
            return
        with self._trainer(loop.settings.trainer, logger, bridge) as trainer:
            bridge.attach(trainer, self._device)
            if self._engine.compile:
                _compile_parts(project.module)
            reseed(self._device, project.seed, "setup")
            try:
                trainer.fit(project.module, datamodule=project.datamodule, ckpt_path=self._store.offer(training=True))
            finally:
                bridge.save_final()
        self._trained, self._ending = bridge.replay.watched["objects"], self._store.ending()

    def evaluate(self, split: str) -> dict[str, float]:
        """What the module logs over its `val` or `test` loader."""
        project, logger, part = self._project, self._project.make_logger(), self._store.rank_state()
        trained = part["now"]["objects"] if part else None
        ending = self._ending or (None if self._loop else self._store.ending(from_disk=True))
        if self._trained:  # as a new process would find it
            self._trained.restore(trained, self._device, only="model")
        with self._trainer(TrainerSettings(epochs=1), logger) as trainer, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")  # `eval` leaves callbacks out

            def loading(load: Stock) -> None:
                if part and self._store.io.held:  # layers that only a fit's hooks make
                    for path in set(part["late"]) - set(project.module.state_dict()):
                        self._store.io.held["state_dict"].pop(path, None)
                load()
                for changes in (trained, ending):
                    watch_objects(trainer).restore(changes, self._device)

            after_setup(trainer, loading)
            around(trainer.test_loop, "_evaluation_step", self._stop_if_interrupted)
            reseed(self._device, project.seed, "setup")
            run = trainer.test if split == "test" else trainer.validate
            run(project.module, datamodule=project.datamodule, ckpt_path=self._store.offer(), verbose=False)
        return logger.pending.get(split, {})

    def state(self) -> State:
        """As last saved or loaded."""
        return dict(self._store.state)

    def load(self, state: State) -> None:
        self._store.state = dict(state)
        self._ending = self._store.ending() or self._ending  # the last checkpoint's holds for the best one too
        # Layers that `setup` makes are not there yet; Lightning loads those.
        self._project.module.load_state_dict(tensors_of(state), strict=False)

    def _stop_if_interrupted(self, step: Stock) -> None:
        step()
        if self._loop and self._loop.interrupted:
            raise ScoringInterrupted

    def _trainer(self, settings: TrainerSettings, logger: Any, *first: Any) -> contextlib.AbstractContextManager[Any]:
        pl, engine = self._project.lightning, self._engine
        callbacks = [*first, *make_callbacks(engine)]
        arguments = strategy_for(pl, engine, self._device, self._project.seed)
        arguments |= {"logger": logger, "callbacks": callbacks, "plugins": [self._store.io]}
        # The switch allows the user's ModelCheckpoint, but without one it adds Lightning's own.
        arguments["enable_checkpointing"] = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
        # On a resume, the sanity check would disturb what callbacks have restored.
        if self._store.has_checkpoint:
            arguments["num_sanity_val_steps"] = 0
        return self._project.trainer(engine, settings, **arguments)


def _compile_parts(module: torch.nn.Module) -> None:
    """Not the LightningModule itself, whose steps would take the compiler into `self.log`, where it fails."""
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict):
            _compile_parts(child)
        elif next(child.parameters(), None) is not None:
            child.forward = _compiled(child.forward)


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Through a function of our own, since the compiler does not start in one of torch's, such as Sequential's.
    return torch.compile(lambda *arguments, **options: forward(*arguments, **options))
