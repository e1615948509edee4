"""The optimizer of a torch.nn.Module, which may leave parameters unused, or bring a torch optimizer or scheduler."""

import dataclasses
import functools
from typing import Any

from mlrun.engines.torch.arrays import to_numpy
from mlrun.engines.torch.devices import to_tensor
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.optimizer import Optimizer
from mlrun.engines.torch.updating import GraphUpdate
from mlrun.graph import State, UpdateProgram
from mlrun.tasks.torch.module import UserModule
from mlrun.tasks.torch.torch_optimizer import TorchOptimization
from mlrun.training.engine import Step
from mlrun.training.unused import MissedUpdates, without_missed


class ModuleOptimizer(Optimizer):
    def __init__(self, program: UpdateProgram, module: UserModule, state: State, state_dict: Any) -> None:
        super().__init__(program, module, without_missed(state), module.device)
        self._spec = module.optimizer_spec
        self._missed = MissedUpdates(program.trainable, state)
        self._torch: TorchOptimization | None = None
        if self._spec.optimizer or self._spec.scheduler:
            self._torch, self.queues = TorchOptimization(self._spec, self.parameters), False
            if state_dict:
                self._torch.load_state_dict(state_dict)
            if self._torch.descends:
                self.fused, self.torch_optimizer = None, self._torch.optimizer

    def count_step(self) -> None:
        if self.torch_optimizer is None:
            self._missed.record(self._used())

    def scheduled(self, step: Step) -> Step:
        if self._torch is None:
            return step
        return step._replace(hyper={**step.hyper, "hyper/lr": self._torch.rate(step.hyper["hyper/lr"])})

    def step_scheduler(self, interval: str, monitored: float | None = None) -> None:
        if self._torch:
            self._torch.tick(interval, monitored)

    def arrays(self) -> State:
        return super().arrays() | self._missed.state()

    def state_dict(self) -> dict[str, Any] | None:
        return self._torch.state_dict() if self._torch else None

    def _apply(self, step: Step, weights: Tensors, inputs: Tensors) -> Tensors:
        if self._torch and self._torch.descends:
            return self._torch.descend(weights | self.slots, inputs)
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
        assert self._spec.update is not None
        update = dataclasses.replace(self._spec.update, uneven=True)
        state = {name: to_numpy(tensor) for name, tensor in (self._network.tensors() | self.slots).items()}
        return GraphUpdate(update.graph(dict(sorted(state.items())), self._program.dtype), self._device)
