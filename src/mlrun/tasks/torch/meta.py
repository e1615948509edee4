"""Gives values to a model that was built on torch's meta device."""

import math

import torch

from mlrun.settings import SettingError


@torch.no_grad()
def initialize_meta(model: torch.nn.Module) -> None:
    """By the model's `init_weights`, or else by each module's `reset_parameters`. Tied weights stay tied."""
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    empty = {path: each for path, each in tensors.items() if each.is_meta and not torch.nn.parameter.is_lazy(each)}
    if not empty:
        return
    owners = [module for module in model.modules() if any(each.is_meta for each in _own_tensors(module))]
    for tensor in empty.values():
        unset = torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0, device="cpu")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(unset, tensor.requires_grad) if is_parameter else unset)
    # `init_weights` would also overwrite any part that was built with its values.
    whole = getattr(model, "init_weights", None) if all(path in empty for path, _ in model.named_parameters()) else None
    for initialize in [whole] if whole else (getattr(module, "reset_parameters", None) for module in owners):
        if initialize:
            initialize()
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if path in empty and tensor.isnan().any():
            raise SettingError(
                "model",
                f"is built on the meta device, and nothing sets {path}. Set it in its module's reset_parameters(), or "
                "build the model as usual: engine.shard needs no meta device.",
            )


def _own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
