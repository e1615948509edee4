"""Builds the gradient graph of a subgraph."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

import numpy as np

from .building import add_output_like, record
from .context import ipu
from .dtypes import boolean
from .errors import PopartError
from .graph import OUTPUT, Graph, Op, Vjp
from .read_only import ReadOnly
from .sources import graph_output, input_like
from .tensor import Shape, Tensor

if TYPE_CHECKING:
    from .ops.calls import CallSiteInfo


class ExpectedConnectionType(enum.Enum):
    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection(ReadOnly):
    fwd_tensor: Tensor
    connection_type: ExpectedConnectionType

    def __init__(self) -> None:
        raise TypeError("An ExpectedConnection cannot be constructed. It comes from autodiff.")

    @classmethod
    def _each(cls, tensors: Iterable[Tensor], kind: ExpectedConnectionType) -> tuple[ExpectedConnection, ...]:
        connections = []
        for t in tensors:
            connections.append(object.__new__(cls))
            connections[-1].fwd_tensor, connections[-1].connection_type = t, kind
        return tuple(connections)


class GradGraphInfo(ReadOnly):
    forward_graph: Graph
    graph: Graph
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    _provided: tuple[Tensor, ...]
    _activations: tuple[Tensor, ...]

    def __init__(self) -> None:
        raise TypeError("A GradGraphInfo cannot be constructed. It comes from autodiff.")

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        gradients = ExpectedConnection._each(self._provided, ExpectedConnectionType.FwdGrad)
        return gradients + ExpectedConnection._each(self._activations, ExpectedConnectionType.Fwd)

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        return ExpectedConnection._each(self.outputs, ExpectedConnectionType.FwdGrad)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        if fwd_call_info.called_graph is not self.forward_graph:
            raise TypeError(f"This is the gradient of {self.forward_graph}, not of {fwd_call_info.called_graph}.")
        inputs = self.graph.inputs[len(self._provided) :]
        return {t: fwd_call_info.graph_to_parent(activation) for t, activation in zip(inputs, self._activations)}

    def fwd_graph_ins_to_grad_parent_outs(self, grad_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        return {t: grad_call_info.graph_to_parent(grad) for t, grad in zip(self.outputs, self.graph.outputs)}

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {fwd_call_info.graph_to_parent(t): grad for t, grad in gradients.items()}


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> Any:
    if graph is graph.main_graph:
        raise PopartError("autodiff takes a subgraph, not the main graph.")
    provided = graph.outputs if grads_provided is None else tuple(grads_provided)
    required = graph.inputs if grads_required is None else tuple(grads_required)
    for t in (*provided, *required):
        if t not in graph:
            raise PopartError(f"autodiff: {t} is not in {graph}.")
    infos = dict(called_graphs_grad_info or {})
    for callee in graph._reachable()[:-1]:
        if callee not in infos:
            infos[callee] = Backward(callee, infos).build(callee.outputs, None)
    if graph not in infos:
        infos[graph] = Backward(graph, infos).build(provided, required)
    return infos if return_all_grad_graphs else infos[graph]


class Backward:
    """One walk from outputs to inputs. An op with its own `backward` rule is handed this object."""

    def __init__(self, forward: Graph, infos: Mapping[Graph, GradGraphInfo]) -> None:
        self.infos = infos
        self._forward = forward
        self._activations: dict[Tensor, Tensor] = {}
        self._gradients: dict[Tensor, Tensor] = {}

    def activation(self, t: Tensor) -> Tensor:
        """A forward tensor's value, as an input of the gradient graph."""
        if t not in self._activations:
            self._activations[t] = input_like(t)
        return self._activations[t]

    def zeros_like(self, t: Tensor) -> Tensor:
        return add_output_like(record(Op("zeros", [], lambda: np.zeros(t.shape))), t)

    def build(self, provided: Sequence[Tensor], required: Sequence[Tensor] | None) -> GradGraphInfo:
        """With `required` None, give the gradient of every input that has one."""
        forward = self._forward
        self._verify(provided)
        wanted = set(forward.inputs if required is None else required)
        for op in forward._ops:
            if wanted.intersection(op.inputs):
                wanted.update(op.outputs)
        with forward.ir.create_empty_graph(f"{forward.name}_bwd") as graph:
            for t, gradient in [(t, input_like(t, f"Gradient___{t.name}")) for t in provided]:
                self._accumulate(t, gradient)
            for op in reversed(forward._ops):
                with ipu(op.ipu):
                    self._propagate(op, wanted)
            gradients = {t: gradient for t, gradient in self._gradients.items() if t.dtype is not boolean}
            if required is None:
                required = [t for t in forward.inputs if t in gradients]
            for t in required:
                if t not in gradients:
                    raise PopartError(f"autodiff: no gradient reaches {t}. Leave it out of grads_required.")
                # A copy, because two inputs may share one gradient and each needs an output of its own.
                copy = record(Op("gradient", [gradients[t]], np.asarray), crosses_ipus=True)
                graph_output(add_output_like(copy, t, f"Gradient___{t.name}"))
        self._expose_activations()
        info = object.__new__(GradGraphInfo)
        info.forward_graph, info.graph = forward, graph
        info._provided, info._activations = tuple(provided), tuple(self._activations)
        info.inputs, info.outputs = info._provided + info._activations, tuple(required)
        return info

    def _verify(self, provided: Sequence[Tensor]) -> None:
        """The SDK grows every gradient before it prunes, so even a path to nothing required can fail."""
        reached = set(provided)
        for op in reversed(self._forward._ops):
            if op.modifies:
                raise PopartError(f"autodiff: {self._forward} contains the modifying op {op.name}.")
            if reached.intersection(op.outputs):
                if op.refuses_gradient:
                    raise PopartError(f"autodiff: a gradient reaches {op.name}, which has none. Detach its result.")
                reached.update(self._differentiable_inputs(op))

    def _differentiable_inputs(self, op: Op) -> Iterable[Tensor]:
        if op.name == "call":
            (callee,) = op.callees
            return [t for t, inner in zip(op.inputs, callee.inputs) if inner in self.infos[callee].outputs]
        if op.backward:
            return op.inputs
        return [t for t, vjp in zip(op.inputs, op.vjps) if vjp]

    def _propagate(self, op: Op, wanted: set[Tensor]) -> None:
        upstream = [self._gradients.get(t) for t in op.outputs]
        if all(gradient is None for gradient in upstream) or not wanted.intersection(op.inputs):
            return
        if op.backward:
            for t, gradient in zip(op.inputs, op.backward(self, op, upstream)):
                if gradient is not None:
                    self._accumulate(t, gradient)
        for t, vjp in zip(op.inputs, op.vjps):
            if vjp and t in wanted:
                self._accumulate(t, self._apply(op, vjp, t))

    def _apply(self, op: Op, vjp: Vjp, t: Tensor) -> Tensor:
        used = [self.activation(op.outputs[0] if index == OUTPUT else op.inputs[index]) for index in vjp.uses]
        kernel, shape = vjp.kernel, t.shape
        gradient = Op(
            f"{op.name}_grad",
            [self._gradients[op.outputs[0]], *used],
            lambda *arrays: _unbroadcast(kernel(*arrays), shape),
            refuses_gradient=True,
        )
        return add_output_like(record(gradient), t)

    def _accumulate(self, t: Tensor, gradient: Tensor) -> None:
        if t in self._gradients:
            gradient = add_output_like(record(Op("gradient_sum", [self._gradients[t], gradient], np.add)), t)
        self._gradients[t] = gradient

    def _expose_activations(self) -> None:
        """Activations become further outputs of the forward graph, and of the calls to it that already exist."""
        forward = self._forward
        for t in self._activations:
            if t not in forward._inputs and t not in forward._outputs:
                forward._outputs.append(t)
                for caller, call in forward._call_sites:
                    with caller:
                        add_output_like(call, t, "autodiff_output")


def _unbroadcast(gradient: np.ndarray, shape: Shape) -> np.ndarray:
    if gradient.shape == shape:
        return gradient
    aligned = (1,) * (gradient.ndim - len(shape)) + shape
    return gradient.sum(tuple(axis for axis, size in enumerate(aligned) if size == 1)).reshape(shape)
