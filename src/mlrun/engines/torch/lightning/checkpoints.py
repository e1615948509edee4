"""Lightning's checkpoint as a State, and its way into and out of a Trainer without a file."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from mlrun.engines.torch.lightning.project import weights_of
from mlrun.engines.torch.packing import pack, unpack
from mlrun.graph import State
from mlrun.secrecy import conceal_in

IN_MEMORY = "mlrun-checkpoint"
# The Bridge keeps the position, and the config rebuilds the objects, whose arguments only pickle could hold.
_NOT_KEPT = ("loops", "hyper_parameters", "hparams_name", "hparams_type")
# Callbacks remember their files by absolute path, but equal runs must save equal bytes, and a run may be moved.
_RUN_FOLDER = "${run:dir}"


def as_state(checkpoint: dict[str, Any], position: dict[str, Any], run: Path) -> State:
    weights = weights_of(checkpoint["state_dict"])
    rest = {name: part for name, part in checkpoint.items() if name.removeprefix("datamodule_") not in _NOT_KEPT}
    rest["state_dict"] = {path: each for path, each in rest["state_dict"].items() if f"model/{path}" not in weights}
    for folder in (os.path.realpath(run), str(run)):
        rest["callbacks"] = _rebased(rest["callbacks"], folder, _RUN_FOLDER)
    return weights | pack({"checkpoint": rest, "position": position})


def as_checkpoint(state: State, run: Path) -> dict[str, Any] | None:
    """None before the first step."""
    checkpoint = unpack(state).get("checkpoint")
    return checkpoint and checkpoint | {
        "state_dict": checkpoint["state_dict"] | tensors_of(state),
        "callbacks": _rebased(checkpoint["callbacks"], _RUN_FOLDER, os.path.realpath(run)),
    }


def tensors_of(state: State) -> dict[str, torch.Tensor]:
    return {name.removeprefix("model/"): torch.tensor(state[name]) for name in state if name.startswith("model/")}


def _rebased(value: Any, old: str, new: str) -> Any:
    if isinstance(value, str | Path) and re.match(f"{re.escape(old)}(/|$)", str(value)):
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
                name: conceal_in(part) for name, part in checkpoint.items() if name.endswith("hyper_parameters")
            }
            super().save_checkpoint(checkpoint | arguments, path, storage_options)  # type: ignore[misc]

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> Any:
        if path != IN_MEMORY:
            return super().load_checkpoint(path, *arguments, **options)  # type: ignore[misc]
        checkpoint, self.held = self.held, None
        return checkpoint
