"""A portable model on torch: its Graphs as torch calls, over tensors of its weights."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch.utils.checkpoint import checkpoint

from mlrun.data.source import Microbatch
from mlrun.engines.torch.arrays import load_weights, read_entry, to_torch
from mlrun.engines.torch.attributes import Attributes
from mlrun.engines.torch.blocks import checkpointed_blocks, default_blocks, is_within
from mlrun.engines.torch.devices import to_tensor
from mlrun.engines.torch.lowering import Lowered, Part, Tensors
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.settings import TorchSettings
from mlrun.graph import Graph, Program, State

_MODES = ("train", "eval", "predict")


class GraphNetwork(Network):
    def __init__(self, program: Program, state: State, device: torch.device, engine: TorchSettings) -> None:
        self.device, self._dtype = device, getattr(torch, program.dtype)
        changing = {name for name, _ in program.update.outputs}
        self._constant = [name for name in state if name.startswith("model/") and name not in changing]
        self._tensors = {
            name: to_torch(state[name]).to(device) for name in state if name in changing and name.startswith("model/")
        }
        self._keys = {name: name.replace(".", "/") for name in program.trainable}
        self.module: torch.nn.Module = torch.nn.ParameterDict(
            {key: torch.nn.Parameter(self._tensors[name]) for name, key in self._keys.items()}
        )
        self.find_tensors()
        self.load(state)
        graphs = {(mode, rows): graph for mode in _MODES for rows, graph in program.graphs(mode).items()}
        self.blocks = {path: _Block(bool(engine.activation_checkpointing)) for path in blocks_of(program, engine)}
        self.attributes = Attributes({})
        self._users: dict[str, set[str]] = {}
        self._graphs = {key: Lowered(graph, device) for key, graph in graphs.items()}
        self._calls = {key: self._call_of(graph, self._graphs[key], engine.compile) for key, graph in graphs.items()}

    def tensors(self) -> Tensors:
        return self._tensors

    def find_tensors(self) -> None:
        self._tensors |= {name: self.module._parameters[key] for name, key in self._keys.items()}  # type: ignore[misc]

    def load(self, state: State) -> None:
        """On a CPU, a weight that never changes shares the State's memory."""
        self._tensors |= {name: read_entry(state[name]).to(self.device).contiguous() for name in self._constant}
        changing = self._tensors.keys() - set(self._constant)
        load_weights({name: self._tensors[name] for name in changing}, state, self._dtype)

    def units(self) -> Mapping[str, Collection[str]]:
        return {path: [name for name in self._keys if self._users.get(name) == {path}] for path in self.blocks}

    def run(self, mode: str, batch: Microbatch, instead: Mapping[str, torch.Tensor]) -> Tensors:
        graph = self._graphs[mode, batch.rows]
        graph.require_shapes(batch.arrays)
        fed = {name: to_tensor(array, self.device) for name, array in batch.arrays.items() if name in graph.inputs}
        return self._calls[mode, batch.rows]({**self._tensors, **instead, **fed})

    def _call_of(self, graph: Graph, lowered: Lowered, compiled: bool) -> Callable[[Tensors], Tensors]:
        prepare = functools.partial(torch.compile, dynamic=False) if compiled else lambda call: call
        if not self.blocks:
            return prepare(lowered)
        ops = [index for index, node in enumerate(graph.nodes) if node.op not in ("input", "constant")]
        runs = itertools.groupby(ops, lambda index: self._block_of(graph.nodes[index].module))
        parts = [(path, lowered.part(list(nodes))) for path, nodes in runs]
        trained = {index: name for name, index in graph.inputs.items() if name in self._keys}
        for path, reads in [*((path, part.reads) for path, part in parts), ("", dict(graph.outputs).values())]:
            for index in trained.keys() & reads:
                self._users.setdefault(trained[index], set()).add(path)
        calls = [(path, part, prepare(part)) for path, part in parts]
        return functools.partial(self._run_in_blocks, lowered, calls, trained)

    def _run_in_blocks(
        self, lowered: Lowered, calls: Sequence[tuple[str, Part, Any]], trained: Mapping[int, str], inputs: Tensors
    ) -> Tensors:
        # A sharded parameter is whole only within its block, so it is looked up there.
        live = {index: self._keys[name] for index, name in trained.items() if inputs[name] is self._tensors[name]}
        values, parameters = lowered.start(inputs), cast(Tensors, self.module._parameters)

        def run_part(function: Any, reads: list[int], *given: torch.Tensor) -> Any:
            others = iter(given)
            return function(*(parameters[live[index]] if index in live else next(others) for index in reads))

        for path, part, function in calls:
            run = functools.partial(run_part, function, part.reads)
            given = [values[index] for index in part.reads if index not in live]
            results = self.blocks[path](run, *given) if path else run(*given)
            for index in part.frees:
                values[index] = None
            for index, result in zip(part.writes, results, strict=True):
                values[index] = result
        return {name: parameters[live[index]] if index in live else values[index] for name, index in lowered.outputs}

    def _block_of(self, module: str) -> str:
        return next((path for path in self.blocks if is_within(module, path)), "")


class _Block(torch.nn.Module):
    """Stands for one of the model's modules, and runs the part of a Graph that it made."""

    def __init__(self, recomputed: bool) -> None:
        super().__init__()
        self._recomputed = recomputed

    def forward(self, run: Callable[..., Any], *given: torch.Tensor) -> Any:
        """A Graph draws nothing and changes nothing, so it can simply run again."""
        if self._recomputed:
            return checkpoint(run, *given, use_reentrant=False, preserve_rng_state=False)
        return run(*given)


def blocks_of(program: Program, engine: TorchSettings) -> list[str]:
    """Those that are checkpointed, or else those that are sharded."""
    if not engine.uses_blocks:
        return []
    graph = next(iter(program.train.values()))
    modules = [node.module.split(".") for node in graph.nodes if node.module]
    paths = list(dict.fromkeys(".".join(parts[: depth + 1]) for parts in modules for depth in range(len(parts))))
    sizes = {name.removeprefix("model/"): graph.nodes[graph.inputs[name]].size for name in program.trainable}
    listed = [path for path in paths if re.search(r"(^|\.)\d+$", path)]
    default = default_blocks(listed, sizes) or default_blocks([path for path in paths if "." not in path], sizes)
    return checkpointed_blocks(engine.checkpointed, paths, default) or default
