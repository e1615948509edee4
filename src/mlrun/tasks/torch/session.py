"""A torch.nn.Module, open on the torch engine. Unlike a Graph, it has attributes and may leave parameters unused."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from mlrun.engines.torch.arrays import to_numpy
from mlrun.engines.torch.devices import to_tensor
from mlrun.engines.torch.engine import TorchEngine
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.session import TorchSession
from mlrun.engines.torch.torch_optimizer import TorchOptimization
from mlrun.engines.torch.updating import GraphUpdate
from mlrun.graph import State, UpdateProgram
from mlrun.tasks.torch.module import UserModule
from mlrun.training.engine import Step


class ModuleSession(TorchSession):
    def __init__(
        self, engine: TorchEngine, program: UpdateProgram, module: UserModule, state: State, device: torch.device
    ) -> None:
        self._module = module
        super().__init__(engine, program, module, state, device)

    def attributes(self) -> Any:
        return self._module.attributes.changes()

    def _restore_attributes(self, changes: Any) -> None:
        self._module.attributes.restore(changes, self.device)

    def _load_weights(self, state: State) -> None:
        super()._load_weights(state)
        self._module.place(self.device, self.engine.compile)

    def _own_optimization(self) -> TorchOptimization | None:
        parts = self._module.own
        return TorchOptimization(parts, self._trained) if parts.optimizer or parts.scheduler else None

    def _used(self) -> list[bool]:
        return [each.grad is not None for each in self._trained.values()]

    def _apply_graph(self, step: Step, weights: Tensors, inputs: Tensors, used: Sequence[bool]) -> Tensors:
        if not self._missed.any(used):
            return super()._apply_graph(step, weights, inputs, used)
        each = self._missed.inputs(step, used, self._program.dtype)
        inputs |= {name: to_tensor(array, self.device) for name, array in each.items()}
        return self._uneven_update.apply(weights, self._slots, inputs)

    @functools.cached_property
    def _uneven_update(self) -> GraphUpdate:
        """Traced when a parameter first goes unused, since it is the slower."""
        assert self._module.own.update is not None
        update = dataclasses.replace(self._module.own.update, uneven=True)
        state = {name: to_numpy(tensor) for name, tensor in (self.network.tensors() | self._slots).items()}
        return GraphUpdate(update.graph(dict(sorted(state.items())), self._program.dtype), self.device)
