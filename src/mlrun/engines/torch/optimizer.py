"""mlrun's optimizer on live tensors: its state, and the update of a step."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from mlrun.engines.torch.arrays import to_numpy, to_torch
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.updating import FusedAdam, GraphUpdate
from mlrun.graph import State, UpdateProgram
from mlrun.optim.update import EMA
from mlrun.training.engine import ENGINE_STATE, Step


class Optimizer:
    """It serves a Graph, which uses the same parameters in every step. A torch module has a subclass."""

    queues = True  # False if a scheduler must see each step before the next is given to the device
    torch_optimizer: torch.optim.Optimizer | None = None  # the user's, if it makes the updates

    def __init__(self, program: UpdateProgram, network: Network, state: State, device: torch.device) -> None:
        self._program, self._network, self._loaded, self._device = program, network, state, device
        tensors = network.tensors()
        self.parameters = {name: tensors[name] for name in program.trainable}
        self.slots: Tensors = {}  # moments and averaged weights, by State name
        for name, array in state.items():
            if not name.startswith(("model/", ENGINE_STATE)):
                slot, weight = to_torch(array).to(device), tensors[f"model/{name.split('/', 2)[2]}"]
                self.slots[name] = slot.to(weight.dtype) if weight.is_complex() else slot

    @functools.cached_property
    def fused(self) -> FusedAdam | None:
        """Like `_update`, it is built on first use, since a State that is loaded only to be scored needs neither."""
        return FusedAdam.matching(self._program, self._loaded, self.parameters)

    @functools.cached_property
    def _update(self) -> GraphUpdate:
        return GraphUpdate(self._program.update, self._device)

    def hyperparameters(self, steps: Sequence[Step]) -> list[Tensors]:
        """Each step's, on the device. The fused kernel takes plain numbers instead."""
        return [{} for _ in steps] if self.fused else self._update.hyperparameters(steps)

    @torch.no_grad()
    def step(self, step: Step, inputs: Tensors) -> Tensors:
        """Updates the weights and buffers by each parameter's `.grad`, and returns the update's reports."""
        grads = {f"grad/{name}": dense_gradient(parameter) for name, parameter in self.parameters.items()}
        return self._apply(step, self._network.tensors(), inputs | grads)

    def count_step(self) -> None:
        """Called once for a step, however often a loss scale has had it taken."""

    def scheduled(self, step: Step) -> Step:
        """The step with the rate that a torch scheduler gives it."""
        return step

    def step_scheduler(self, interval: str, monitored: float | None = None) -> None:
        """Tells a torch scheduler that a step, an epoch or a validation has ended."""

    def averaged_weights(self) -> Tensors:
        return {f"model/{name.removeprefix(EMA)}": each for name, each in self.slots.items() if name.startswith(EMA)}

    def arrays(self) -> State:
        return {name: to_numpy(tensor) for name, tensor in self.slots.items()}

    def state_dict(self) -> dict[str, Any] | None:
        """The state of a torch optimizer and scheduler."""

    def _apply(self, step: Step, weights: Tensors, inputs: Tensors) -> Tensors:
        if self.fused:
            hypers = [step.hyper] * len(self.parameters)
            return self.fused.apply(weights, self.slots, inputs, hypers, bool(step.hyper.get("active", True)))
        return self._update.apply(weights, self.slots, inputs)


def dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
