"""Tensors that a model holds under several names. A checkpoint has each once, and torch's `state_dict` has all."""

from typing import Any

from mlrun import nn


def tied_names(module: Any) -> list[list[str]]:
    """The paths of each tensor that has more than one, in a module of any tier."""
    tensors = module._tensors() if isinstance(module, nn.Module) else module.state_dict(keep_vars=True).items()
    paths: dict[int, list[str]] = {}
    for path, tensor in list(tensors):
        if hasattr(tensor, "shape"):
            paths.setdefault(id(tensor), []).append(path)
    return [names for names in paths.values() if len(names) > 1]
