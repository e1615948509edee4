"""What the Session needs of a model, and how a portable one provides it."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch

from mlrun.data.source import Microbatch
from mlrun.engines.torch.devices import to_tensor
from mlrun.engines.torch.lowering import Lowered, Tensors
from mlrun.graph import Program, State


class Network(Protocol):
    module: torch.nn.Module  # what callbacks see

    def tensors(self) -> Tensors:
        """The live parameters and buffers, by State name."""

    def run(self, mode: str, batch: Microbatch, instead: Mapping[str, torch.Tensor]) -> Tensors:
        """The outputs that graph/program.py names, with some weights replaced for the call. Changes no buffer."""


class GraphNetwork:
    """A portable model: its Graphs as torch calls, over tensors of its weights."""

    def __init__(self, program: Program, state: State, device: torch.device, compiled: bool) -> None:
        self._device = device
        weights = [name for name in state if name.startswith("model/")]
        self._tensors = {name: torch.tensor(state[name], device=device).contiguous() for name in weights}
        self._tensors |= {name: torch.nn.Parameter(self._tensors[name]) for name in program.trainable}
        self.module: torch.nn.Module = torch.nn.ParameterDict(
            {name.replace(".", "/"): self._tensors[name] for name in program.trainable}
        )
        self._graphs = {
            (mode, rows): Lowered(graph, device)
            for mode in ("train", "eval", "predict")
            for rows, graph in getattr(program, mode).items()
        }
        self._calls: dict[tuple[str, int], Callable[[Tensors], Tensors]] = {
            key: torch.compile(graph, dynamic=False) if compiled else graph for key, graph in self._graphs.items()
        }

    def tensors(self) -> Tensors:
        return self._tensors

    def run(self, mode: str, batch: Microbatch, instead: Mapping[str, torch.Tensor]) -> Tensors:
        graph = self._graphs[mode, batch.rows]
        graph.require_shapes(batch.arrays)
        fed = {name: to_tensor(array, self._device) for name, array in batch.arrays.items() if name in graph.inputs}
        return self._calls[mode, batch.rows]({**self._tensors, **instead, **fed})
