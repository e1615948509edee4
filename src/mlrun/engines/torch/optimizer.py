"""mlrun's optimizer on live tensors: its state, and the update of a step."""

import functools
import threading
from typing import Any

import torch

from mlrun.engines.torch.arrays import live_entry, read_entry
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.shard_group import group_of, local
from mlrun.engines.torch.spilling import spilled
from mlrun.engines.torch.update.graph_update import GraphUpdate
from mlrun.graph import Graph, State, UpdateProgram
from mlrun.optim.update import EMA
from mlrun.training.engine import ENGINE_STATE, Step


class Optimizer:
    """It serves a Graph, which uses the same parameters in every step. A torch module has a subclass."""

    queues = True  # False if a scheduler must see each step before the next is given to the device
    torch_optimizer: torch.optim.Optimizer | None = None  # the user's, if it makes the updates

    def __init__(self, program: UpdateProgram, network: Network, state: State) -> None:
        self._program, self._network = program, network
        tensors = network.tensors()
        self.parameters = {name: tensors[name] for name in program.trainable}
        self.lock = threading.Lock()  # held by whoever changes the slots, or reads them from another thread
        self._unread = {name: each for name, each in state.items() if not name.startswith(("model/", ENGINE_STATE))}
        self.slots: Tensors = {}  # moments and averaged weights, by State name. A slot is sharded as its weight is
        self._read([name for name in self._unread if name.startswith(EMA)])

    def restore(self) -> None:
        """Reads the rest of the state. That waits until it is needed, since scoring takes only the weights."""
        self._read(list(self._unread))

    @torch.no_grad()
    def step(self, step: Step, inputs: Tensors) -> Tensors:
        """Updates the weights and buffers by each parameter's `.grad`, and returns the update's reports."""
        self.restore()
        grads = {f"grad/{name}": dense_gradient(parameter) for name, parameter in self.parameters.items()}
        with self.lock:
            return self._apply(step, self._state(), inputs | grads)

    def count_step(self) -> None:
        """Called once for a step, however often a loss scale has had it taken."""

    def scheduled(self, step: Step) -> Step:
        """The step with the rate that a torch scheduler gives it."""
        return step

    def step_scheduler(self, interval: str, monitored: float | None = None) -> None:
        """Tells a torch scheduler that a step, an epoch or a validation has ended."""

    def averaged_weights(self) -> Tensors:
        return {f"model/{name.removeprefix(EMA)}": each for name, each in self.slots.items() if name.startswith(EMA)}

    def entries(self) -> State:
        """Its part of the State."""
        self.restore()
        return {name: live_entry(tensor, self.lock) for name, tensor in self.slots.items()}

    def state_dict(self) -> dict[str, Any] | None:
        """The state of a torch optimizer and scheduler."""

    @functools.cached_property
    def _update(self) -> GraphUpdate:
        return self._lowered(self._program.update)

    def _apply(self, step: Step, state: Tensors, inputs: Tensors) -> Tensors:
        return self._update.apply(state, {**step.hyper, **inputs})

    def _state(self) -> Tensors:
        """This rank's part of the weights and the slots."""
        return {name: local(each) for name, each in (self._network.tensors() | self.slots).items()}

    def _lowered(self, graph: Graph) -> GraphUpdate:
        groups = {name: group for name, each in (self.parameters | self.slots).items() if (group := group_of(each))}
        return GraphUpdate(graph, self._state(), self._network.device, next(iter(groups.values()), None), groups)

    def _read(self, names: list[str]) -> None:
        tensors = self._network.tensors() if names else {}
        for name in names:
            weight = tensors[f"model/{name.split('/', 2)[2]}"]
            slot = read_like(self._unread.pop(name), weight, weight.dtype if weight.is_complex() else None)
            self.slots[name] = spilled(slot) if self._network.offloaded else slot


def read_like(entry: Any, weight: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A new tensor beside the weight. It is sharded if the weight is, and has its shape."""
    sharded = group_of(weight) and tuple(entry.shape) == weight.shape
    value = read_entry(entry, weight if sharded else None)
    # In the order that a checkpoint restores, since the order of a sum follows memory.
    own = value.to(weight.device, dtype or value.dtype, copy=True, memory_format=torch.contiguous_format)
    if not sharded:
        return own
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(own, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


def dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """Of this rank's rows."""
    return torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad).to_dense()
