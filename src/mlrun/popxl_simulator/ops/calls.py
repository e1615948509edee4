"""Calling a subgraph. Inputs are copied in, and copied back out only if passed by reference."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

from ..building import add_output_like, record, require_in_graph
from ..context import get_current_graph
from ..device import Device
from ..errors import PopartError
from ..graph import Graph, Op
from ..plan import Value
from ..read_only import ReadOnly
from ..tensor import Tensor

if TYPE_CHECKING:
    from ..autodiff import Backward


class CallSiteInfo(ReadOnly):
    called_graph: Graph
    inputs: tuple[Tensor, ...]

    def __init__(self, subgraph_op: Op) -> None:
        self._op = subgraph_op
        self.called_graph, self.inputs = subgraph_op.callees[0], tuple(subgraph_op.inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._op.outputs)

    def parent_input(self, idx: int) -> Tensor:
        return self._op.inputs[idx]

    def parent_output(self, idx: int) -> Tensor:
        return self._op.outputs[idx]

    def graph_to_parent_input_index(self, idx: int) -> int:
        return idx

    parent_to_graph_input_index = graph_to_parent_output_index = graph_to_parent_input_index
    parent_to_graph_output_index = graph_to_parent_input_index

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        graph = self.called_graph
        for inner, outer in (*zip(graph.inputs, self.inputs), *zip(graph.outputs, self.outputs)):
            if inner is graph_tensor:
                return outer
        raise ValueError(f"{graph_tensor} is not an input or output of {graph}.")

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        return self.called_graph.inputs[self._position(parent_tensor)]

    def set_parent_input_modified(self, parent_tensor: Tensor, infer_modified_regions: bool = False) -> None:
        position = self._position(parent_tensor)
        if self.inputs.count(parent_tensor) > 1:
            raise PopartError(f"{parent_tensor} is passed by reference, so it cannot be passed twice.")
        if position not in self._op.modifies and (not infer_modified_regions or self._is_written(position)):
            self._op.modifies.append(position)

    def _is_written(self, position: int) -> bool:
        graph = self.called_graph
        return any(op.inputs[index]._root is graph._inputs[position] for op in graph._ops for index in op.modifies)

    def _position(self, parent_tensor: Tensor) -> int:
        if parent_tensor not in self.inputs:
            raise ValueError(f"{parent_tensor} is not an input of this call.")
        return self.inputs.index(parent_tensor)


def bind_inputs(graph: Graph, inputs: Iterable[Any], inputs_dict: Mapping[Tensor, Any] | None) -> list[Tensor]:
    """The caller's tensor for each of the graph's inputs. Lists are flattened, and host values become constants."""
    caller = get_current_graph()
    if graph.ir is not caller.ir or graph is graph.main_graph or caller in graph._reachable():
        raise PopartError(
            f"{caller} cannot call {graph}: only a subgraph of the same Ir can be called, not recursively."
        )
    flat = [each for given in inputs for each in (given if isinstance(given, Iterable) else [given])]
    if len(flat) > len(graph.inputs):
        raise ValueError(f"Too many inputs: {graph} takes {len(graph.inputs)}, not {len(flat)}.")
    given = dict(zip(graph.inputs, flat))
    for inner, outer in (inputs_dict or {}).items():
        if inner not in graph._inputs:
            raise ValueError(f"{inner} is not an input of {graph}.")
        if inner in given:
            raise ValueError(f"{inner} is given twice, by position and in inputs_dict.")
        given[inner] = outer
    missing = [inner.name for inner in graph.inputs if inner not in given]
    if missing:
        raise ValueError(f"Not enough inputs: {graph} lacks {missing}.")
    bound = [inner._ensure_tensor(given[inner]) for inner in graph.inputs]
    require_in_graph("call", *bound)
    for inner, outer in zip(graph.inputs, bound):
        if inner.spec != outer.spec:
            raise PopartError(f"The input {inner.name} of {graph} is {inner.spec}, which does not match {outer.spec}.")
    return bound


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None, check_inputs: bool = True
) -> CallSiteInfo:
    """The SDK fails on a missing input whatever `check_inputs` says; only its message differs."""

    def run(device: Device, *values: Value) -> list[Value]:
        plan = device.plans[graph]
        return plan.run(values)[: len(op.outputs)] + [plan.final_input(index) for index in op.modifies]

    bound = bind_inputs(graph, inputs, inputs_dict)
    op = record(Op("call", bound, run=run, backward=_backward, callees=(graph,)), crosses_ipus=True)
    for output in graph.outputs:
        add_output_like(op, output, output.name)
    graph._call_sites.append((get_current_graph(), op))
    info = CallSiteInfo(op)
    for inner in graph._by_ref:
        info.set_parent_input_modified(info.graph_to_parent(inner))
    return info


def call(graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None) -> tuple[Tensor, ...]:
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def _backward(walk: Backward, op: Op, upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradient for each input of a callee, given those of its outputs."""
    site, (graph,) = CallSiteInfo(op), op.callees
    info = walk.infos[graph]
    activations = [walk.activation(site.graph_to_parent(t)) for t in info._activations]
    given = dict(enumerate(upstream))
    # Usually all the outputs are provided for, in order, and one tensor may be several of them.
    in_order = info._provided == graph.outputs[: len(info._provided)]
    found = [given.get(n if in_order else graph.outputs.index(t)) for n, t in enumerate(info._provided)]
    provided = [walk.zeros_like(t) if gradient is None else gradient for t, gradient in zip(info._provided, found)]
    gradients = dict(zip(info.outputs, call(info.graph, *provided, *activations)))
    return [gradients.get(t) for t in graph.inputs]
