"""mlrun's optimizer for a torch.nn.Module, which unlike a Graph may leave parameters unused in a step."""

import dataclasses
import functools

from mlrun.engines.torch.arrays import stand_in
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.optimizer import Optimizer
from mlrun.engines.torch.update.graph_update import GraphUpdate
from mlrun.graph import State, UpdateProgram
from mlrun.optim.update import Update
from mlrun.training.engine import Step
from mlrun.training.unused import MissedUpdates, without_missed


class ModuleOptimizer(Optimizer):
    def __init__(self, program: UpdateProgram, network: Network, state: State, plan: Update) -> None:
        super().__init__(program, network, without_missed(state))
        self._plan, self._missed = plan, MissedUpdates(program.trainable, state)

    def count_step(self) -> None:
        if self.torch_optimizer is None:
            self._missed.record(self._used())

    def entries(self) -> State:
        return super().entries() | self._missed.state()

    def _apply(self, step: Step, state: Tensors, inputs: Tensors) -> Tensors:
        used = self._used()
        if not self._missed.any(used):
            return super()._apply(step, state, inputs)
        return self._uneven_update.apply(state, {**step.hyper, **self._missed.inputs(step, used, "float64"), **inputs})

    def _used(self) -> list[bool]:
        return [each.grad is not None for each in self.parameters.values()]

    @functools.cached_property
    def _uneven_update(self) -> GraphUpdate:
        """The update that can leave parameters out. It is the slower, so it is traced when one first goes unused."""
        update = dataclasses.replace(self._plan, uneven=True)
        tensors = sorted((self._network.tensors() | self.slots).items())
        return self._lowered(update.graph({name: stand_in(each) for name, each in tensors}, self._program.dtype))
