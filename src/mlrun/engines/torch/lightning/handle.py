"""A LightningModule, open on torch. Its State is the module's weights, and the rest of Lightning's checkpoint."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from mlrun.data.dataset import flatten, nest
from mlrun.data.source import Microbatch
from mlrun.engines.torch.devices import reseed, snapshot, to_tensor
from mlrun.engines.torch.lightning.bridge import Bridge, Position
from mlrun.engines.torch.lightning.checkpoints import IN_MEMORY, MemoryIO, as_checkpoint, as_state, tensors_of
from mlrun.engines.torch.lightning.loops import attach
from mlrun.engines.torch.lightning.project import Project
from mlrun.engines.torch.lightning.records import Records
from mlrun.engines.torch.lightning.strategy import strategy_for
from mlrun.engines.torch.packing import unpack
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.trainer import make_callbacks, mixed, running
from mlrun.errors import InputError
from mlrun.graph import Arrays, Program, State
from mlrun.training.engine import ENGINE_STATE, Course, Handle
from mlrun.training.loop import Loop
from mlrun.training.settings import TrainerSettings

if TYPE_CHECKING:
    from mlrun.engines.torch.engine import TorchEngine


class LightningHandle(Handle):
    def __init__(self, engine: "TorchEngine", program: Program, state: State, device: torch.device) -> None:
        self._engine, self._device = engine, device
        self._project: Project = program.opaque
        self._io = mixed(MemoryIO, self._project.lightning.plugins.io.TorchCheckpointIO)()
        self.load(state)

    def fit(self, loop: Course) -> None:
        if not isinstance(loop, Loop):
            raise InputError("A LightningModule trains one run at a time. Set sweep.stack=false.")

        def save(trainer: Any, position: dict[str, Any]) -> None:
            trainer.save_checkpoint(IN_MEMORY, weights_only=False)
            if RANKS.get().rank == 0:
                self._state = as_state(self._io.held, position, self._project.folder.parent)
                self._io.held = None
                loop.save(self._state)

        project, pl, records = self._project, self._project.lightning, self._records()
        position = Position(**unpack(self._state).get("position", {}))
        bridge = mixed(Bridge, pl.Callback)(project, loop, records, self._device, position, save)
        if not bridge.going:
            return
        with self._trainer(loop.recipe.trainer, records, bridge) as trainer:
            attach(bridge, trainer)
            if self._engine.compile:
                _compile_parts(project.module)
            reseed(self._device, project.seed, "setup")
            trainer.fit(project.module, datamodule=project.datamodule, ckpt_path=self._offer_checkpoint())

    def score(self, split: str) -> dict[str, float]:
        """What the module logs over its `val` or `test` loader."""
        project, records = self._project, self._records()
        with self._trainer(TrainerSettings(epochs=1), records) as trainer, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")  # `eval` leaves callbacks out
            reseed(self._device, project.seed, "setup")
            run = trainer.test if split == "test" else trainer.validate
            run(project.module, datamodule=project.datamodule, ckpt_path=self._offer_checkpoint(), verbose=False)
        return records.pending.get(split, {})

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        """The module's `forward`, whatever the mode: its losses exist only within its steps."""
        module = self._project.module.to(self._device)
        x = nest("x", {name: to_tensor(array, self._device) for name, array in batch.arrays.items()})
        modes = {each: each.training for each in module.modules()}
        try:
            with torch.no_grad():
                output = module.eval()(**x) if isinstance(x, dict) else module.eval()(x)
        finally:
            for each, training in modes.items():
                each.training = training
        return {name: snapshot(each) for name, each in flatten("prediction", output).items() if torch.is_tensor(each)}

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        raise InputError("A LightningModule computes its gradients itself, in training_step.")

    def state(self) -> State:
        """As last saved or loaded."""
        return dict(self._state)

    def load(self, state: State) -> None:
        self._state = dict(state)
        # Layers that `setup` makes are not there yet; Lightning loads those.
        self._project.module.load_state_dict(tensors_of(state), strict=False)

    def _records(self) -> Any:
        return mixed(Records, self._project.lightning.loggers.Logger)(self._project.lightning, self._project.folder)

    @contextlib.contextmanager
    def _trainer(self, settings: TrainerSettings, records: Any, *first: Any) -> Iterator[Any]:
        pl, engine = self._project.lightning, self._engine
        callbacks = [*first, *make_callbacks(engine)]
        arguments = self._project.trainer_arguments(engine, settings)
        arguments |= strategy_for(pl, engine, self._device, self._project.seed)
        arguments |= {"logger": records, "callbacks": callbacks, "plugins": [self._io]}
        # The switch allows the user's ModelCheckpoint, but without one it adds Lightning's own.
        arguments["enable_checkpointing"] = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
        # On a resume, the sanity check would disturb what callbacks have restored.
        if any(name.startswith(ENGINE_STATE) for name in self._state):
            arguments["num_sanity_val_steps"] = 0
        with running(pl, engine, **arguments) as trainer:
            records.trainer = trainer
            yield trainer

    def _offer_checkpoint(self) -> str | None:
        self._io.held = as_checkpoint(self._state, self._project.folder.parent)
        return IN_MEMORY if self._io.held else None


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
