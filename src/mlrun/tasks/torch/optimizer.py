"""mlrun's optimizer for a torch.nn.Module, which unlike a Graph may leave parameters unused in a step."""

import dataclasses
import functools

import torch

from mlrun.engines.torch.arrays import to_numpy
from mlrun.engines.torch.devices import to_tensor
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.optimizer import Optimizer
from mlrun.engines.torch.updating import GraphUpdate
from mlrun.graph import State, UpdateProgram
from mlrun.optim.update import Update
from mlrun.training.engine import Step
from mlrun.training.unused import MissedUpdates, without_missed


class ModuleOptimizer(Optimizer):
    def __init__(
        self, program: UpdateProgram, network: Network, state: State, device: torch.device, plan: Update
    ) -> None:
        super().__init__(program, network, without_missed(state), device)
        self._plan, self._missed = plan, MissedUpdates(program.trainable, state)

    def count_step(self) -> None:
        if self.torch_optimizer is None:
            self._missed.record(self._used())

    def arrays(self) -> State:
        return super().arrays() | self._missed.state()

    def _apply(self, step: Step, weights: Tensors, inputs: Tensors) -> Tensors:
        used = self._used()
        if not self._missed.any(used):
            return super()._apply(step, weights, inputs)
        if self.fused:
            hypers = self._missed.hyperparameters(step, used)
            return self.fused.apply(weights, self.slots, inputs, hypers, bool(step.hyper.get("active", True)))
        each = self._missed.inputs(step, used, self._program.dtype)
        inputs |= {name: to_tensor(array, self._device) for name, array in each.items()}
        return self._uneven_update.apply(weights, self.slots, inputs)

    def _used(self) -> list[bool]:
        return [each.grad is not None for each in self.parameters.values()]

    @functools.cached_property
    def _uneven_update(self) -> GraphUpdate:
        """The update that can leave parameters out. It is the slower, so it is traced when one first goes unused."""
        update = dataclasses.replace(self._plan, uneven=True)
        state = {name: to_numpy(tensor) for name, tensor in (self._network.tensors() | self.slots).items()}
        return GraphUpdate(update.graph(dict(sorted(state.items())), self._program.dtype), self._device)
