"""Activation checkpointing of a torch.nn.Module: a block keeps only its inputs, and runs again in the backward pass."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import Module, ModuleDict, ModuleList, Sequential
from torch.utils.checkpoint import checkpoint

from mlrun.engines.torch.attributes import Attributes
from mlrun.engines.torch.blocks import checkpointed_blocks, default_blocks
from mlrun.engines.torch.patching import assigned
from mlrun.engines.torch.spilling import tensors_in


def blocks_of(model: Module) -> dict[str, Module]:
    """The items of the model's lists of modules, or failing those its children."""
    modules = dict(model.named_modules())
    called = [path for path, each in modules.items() if path and not isinstance(each, ModuleList | ModuleDict)]
    listed = [
        path for path in called if isinstance(modules[path.rpartition(".")[0]], ModuleList | ModuleDict | Sequential)
    ]
    sizes = {path: each.numel() for path, each in model.named_parameters()}
    paths = default_blocks(listed, sizes) or default_blocks([path for path in called if "." not in path], sizes)
    return {path: modules[path] for path in paths}


def checkpointed_modules(model: Module, setting: bool | Sequence[str]) -> dict[str, Module]:
    """A list of modules is never called, so its items stand for it."""
    if not setting:
        return {}
    modules = {path: each for path, each in model.named_modules() if path}
    waiting, found = checkpointed_blocks(setting, modules, list(blocks_of(model))), {}
    for path in waiting:
        if isinstance(modules[path], ModuleList | ModuleDict):
            waiting += [f"{path}.{name}" for name, _ in modules[path].named_children() if f"{path}.{name}" in modules]
        else:
            found[path] = modules[path]
    return found


class Recomputing:
    """A block's second run finds all as its first did, and leaves no trace. Torch sees only to its generators."""

    def __init__(
        self, blocks: Mapping[str, Module], model: Module, attributes: Attributes, device: torch.device
    ) -> None:
        self._modules = {path: list(block.modules()) for path, block in blocks.items()}
        self._attributes, self._device = attributes, device
        configs: list[Any] = [getattr(each, "config", None) for each in model.modules()]
        self._caching = list({id(each): each for each in configs if getattr(each, "use_cache", False) is True}.values())
        self.replays_attributes = False  # which is slow, and needed only if the model changes them

    def call(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return call(*args, **kwargs)
        modules = self._modules[path]
        before = self._surroundings(modules, copy=True)
        # The tensors are passed too, so that torch keeps the generators of their devices and sees a write to one.
        output = checkpoint(
            lambda *tensors: call(*args, **kwargs),
            *tensors_in(args, kwargs),
            use_reentrant=False,
            context_fn=lambda: (contextlib.nullcontext(), self._replaying(modules, before)),
        )
        before["training"] = [each.training for each in modules]  # a hook may have set it for this call
        return output

    @contextlib.contextmanager
    def without_caches(self) -> Iterator[None]:
        """A transformers model would add to its cache of keys and values a second time."""
        with contextlib.ExitStack() as stack:
            for config in self._caching:
                stack.enter_context(assigned(config, use_cache=False))
            yield

    def _surroundings(self, modules: Sequence[Module], copy: bool) -> dict[str, Any]:
        buffers = [
            (module, name, each.detach().clone() if copy else each)
            for module in modules
            for name, each in module._buffers.items()
            if each is not None and name not in module._non_persistent_buffers_set
        ]
        return {
            "buffers": buffers,
            "training": [each.training for each in modules],
            "dtype": torch.get_default_dtype(),
            "generators": (random.getstate(), np.random.get_state()),
            "attributes": self._attributes.changes() if self.replays_attributes else None,
        }

    @contextlib.contextmanager
    def _replaying(self, modules: Sequence[Module], before: Mapping[str, Any]) -> Iterator[None]:
        now = self._surroundings(modules, copy=False)
        self._set(modules, before)
        try:
            with self.without_caches():
                yield
        finally:
            self._set(modules, now)

    def _set(self, modules: Sequence[Module], surroundings: Mapping[str, Any]) -> None:
        if self.replays_attributes:
            self._attributes.restore(surroundings["attributes"], self._device)
        for module, name, buffer in surroundings["buffers"]:
            module._buffers[name] = buffer
        for module, training in zip(modules, surroundings["training"], strict=True):
            module.training = training
        torch.set_default_dtype(surroundings["dtype"])
        random.setstate(surroundings["generators"][0])
        np.random.set_state(surroundings["generators"][1])
