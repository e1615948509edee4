"""Lightning's checkpoint as a State, and its way into and out of a Trainer without a file."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mlrun.engines.torch.arrays import to_torch
from mlrun.engines.torch.packing import pack, unpack
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.trainer import with_mixin
from mlrun.graph import State
from mlrun.redaction import redact_in
from mlrun.runs.checkpoint import DamagedCheckpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.tasks.lightning.position import Position
from mlrun.tasks.lightning.project import Project, weights_of
from mlrun.training.engine import ENGINE_STATE

log = logging.getLogger(__name__)

IN_MEMORY = "mlrun-checkpoint"
# The Bridge keeps the position, and the config rebuilds the objects, whose arguments only pickle could hold.
_NOT_KEPT = ("loops", "hyper_parameters", "hparams_name", "hparams_type")
# Callbacks remember their files by absolute path, but equal runs must save equal bytes, and a run may be moved.
_RUN_FOLDER = "${run:dir}"


class Store:
    """A Session's State, as last saved or loaded, and the plugin through which Trainers read and write it."""

    def __init__(self, project: Project, state: State) -> None:
        self.state, self._run = state, project.folder.parent
        self.io = with_mixin(MemoryIO, project.lightning.plugins.io.TorchCheckpointIO)()

    @property
    def has_checkpoint(self) -> bool:
        """False before the first step."""
        return any(name.startswith(ENGINE_STATE) for name in self.state)

    def position(self) -> Position:
        return Position(**(unpack(self.state, "position") or {}))

    def rank_state(self) -> dict[str, Any] | None:
        """What this rank saved beside Lightning's checkpoint. A rank that has been added starts as a copy."""
        parts = unpack(self.state, "ranks")
        return self._placed(parts[RANKS.get().rank % len(parts)]) if parts else None

    def ending(self, from_disk: bool = False) -> Any:
        """What `on_train_end` changed in the attributes."""
        return self._placed(stored_ending(self._run) if from_disk else unpack(self.state, "ending"))

    def offer(self, training: bool = False) -> str | None:
        """A `ckpt_path` for the Trainer."""
        checkpoint = unpack(self.state, "checkpoint")
        if not checkpoint:
            return None
        weights = (training and unpack(self.state, "before_end")) or tensors_of(self.state)
        self.io.held = checkpoint | {
            "state_dict": checkpoint["state_dict"] | weights,
            "callbacks": self._placed(checkpoint["callbacks"]),
        }
        return IN_MEMORY

    def snapshot(self, trainer: Any, position: Position, rank_state: Callable[[], dict[str, Any]]) -> State | None:
        checkpoint, parts = self._dump(trainer), RANKS.get().gather(rank_state())
        if checkpoint is None:
            return None
        weights = weights_of(checkpoint["state_dict"])
        rest = {name: part for name, part in checkpoint.items() if name.removeprefix("datamodule_") not in _NOT_KEPT}
        rest["state_dict"] = {path: each for path, each in rest["state_dict"].items() if f"model/{path}" not in weights}
        rest["callbacks"] = self._movable(rest["callbacks"])
        return weights | pack({"checkpoint": rest, "position": vars(position), "ranks": self._movable(parts)}, True)

    def after_end(self, trainer: Any, state: State | None, changes: Any) -> State | None:
        """The last State, with what `on_train_end` has changed. A run that is made longer goes on from before that."""
        checkpoint = self._dump(trainer)
        if checkpoint is None or state is None:
            return None
        before = {name: array for name, array in state.items() if name.startswith("model/")}
        after, added = weights_of(checkpoint["state_dict"]), {"ending": self._movable(changes)} if changes else {}
        if before.keys() != after.keys() or any(before[name].tobytes() != after[name].tobytes() for name in after):
            added["before_end"] = tensors_of(before)
        return after | pack(unpack(state) | added, True) if added else state

    def _dump(self, trainer: Any) -> dict[str, Any] | None:
        """None except on rank 0."""
        trainer.save_checkpoint(IN_MEMORY, weights_only=False)
        checkpoint, self.io.held = self.io.held, None
        return checkpoint if RANKS.get().rank == 0 else None

    def _movable(self, value: Any) -> Any:
        for folder in dict.fromkeys((os.path.realpath(self._run), str(self._run))):
            value = _rebased(value, folder, _RUN_FOLDER)
        return value

    def _placed(self, value: Any) -> Any:
        return _rebased(value, _RUN_FOLDER, os.path.realpath(self._run))


def stored_ending(run: Path) -> Any:
    """Only the last checkpoint has what `on_train_end` changed in the attributes, but that holds for the best too."""
    try:
        return unpack(read_checkpoint(Checkpoints(run).last).arrays, "ending")
    except DamagedCheckpoint as damage:
        log.warning("%s The module is without any attribute that its on_train_end set.", damage)
        return None


def tensors_of(state: State) -> dict[str, torch.Tensor]:
    return {name.removeprefix("model/"): to_torch(state[name]) for name in state if name.startswith("model/")}


def _rebased(value: Any, old: str, new: str) -> Any:
    if isinstance(value, str | Path) and f"{value}/".startswith(f"{old}/"):
        return type(value)(new + str(value).removeprefix(old))
    if type(value) is dict:
        return {_rebased(key, old, new): _rebased(item, old, new) for key, item in value.items()}
    return [_rebased(item, old, new) for item in value] if type(value) is list else value


class MemoryIO:
    """Hands Lightning's checkpoint over as an object. Any other path is a file, as ever."""

    held: Any = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if path == IN_MEMORY:
            self.held = checkpoint
        else:
            arguments = {
                name: redact_in(part) for name, part in checkpoint.items() if name.endswith("hyper_parameters")
            }
            super().save_checkpoint(checkpoint | arguments, path, storage_options)  # type: ignore[misc]

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> Any:
        if path != IN_MEMORY:
            return super().load_checkpoint(path, *arguments, **options)  # type: ignore[misc]
        checkpoint, self.held = self.held, None
        return checkpoint
