"""Loops and branches."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

from ..building import add_output_like, record, require_in_graph
from ..device import Device
from ..dtypes import boolean
from ..errors import PopartError
from ..graph import Graph, Op
from ..plan import Value
from ..sources import graph_output, input_like
from ..tensor import Tensor
from .calls import CallSiteInfo, bind_inputs, call


class _LoopSiteInfo(CallSiteInfo):
    def parent_input(self, idx: int) -> Tensor:
        if idx < 2:
            raise PopartError("A loop's inputs start at index 2, after its trip count and its condition.")
        return super().parent_input(idx - 2)


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    """The N outputs feed the first N inputs of the next iteration. As in the SDK, the loop calls a wrapper graph."""
    carried = len(graph.outputs)
    if repeat_count < 0:
        raise ValueError(f"repeat_count must not be negative: {repeat_count}.")
    if carried > len(graph.inputs):
        raise ValueError(f"{graph} cannot be repeated: it has {carried} outputs but {len(graph.inputs)} inputs.")
    for inner, output in zip(graph.inputs, graph.outputs):
        if (inner.shape, inner.dtype) != (output.shape, output.dtype):
            raise PopartError(f"{graph} cannot be repeated: its output {output} does not match its input {inner}.")
    bound = bind_inputs(graph, inputs, inputs_dict)
    if len(set(bound)) < len(bound):
        raise PopartError("repeat cannot take one tensor twice: the SDK names the loop's inputs after the caller's.")
    with graph.ir.create_empty_graph(f"{graph.name}__loop_wrapper") as body:
        for output in call(graph, [input_like(t) for t in bound]):
            graph_output(output)

    def run(device: Device, *values: Value) -> list[Value]:
        plan, arguments, finals = device.plans[body], list(values), list(values)
        for _ in range(repeat_count):
            outputs = plan.run(arguments)
            finals = [plan.final_input(index) for index in range(len(values))]
            arguments = outputs + finals[carried:]
        return arguments[:carried] + [finals[index] for index in op.modifies]

    op = record(Op("repeat", bound, run=run, callees=(body,)), crosses_ipus=True)
    op.modifies = [graph.inputs.index(inner) for inner in graph._by_ref]
    for output in body.outputs:
        add_output_like(op, output, output.name)
    return _LoopSiteInfo(op)


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None
) -> tuple[Tensor, ...]:
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Any] | None = None,
    else_inputs_dict: Mapping[Tensor, Any] | None = None,
) -> tuple[Tensor, ...]:
    require_in_graph("conditional", cond)
    branches = (then_branch, else_branch)
    first = bind_inputs(then_branch, then_inputs or (), then_inputs_dict)
    second = bind_inputs(else_branch, else_inputs or (), else_inputs_dict)
    if cond.dtype is not boolean or cond.nelms != 1:
        raise PopartError(f"conditional needs one boolean, not {cond}.")
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise ValueError("Both branches must have the same number of outputs.")
    if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(then_branch.outputs, else_branch.outputs)):
        raise PopartError("Both branches must have outputs of the same shapes and types.")
    if then_branch._by_ref or else_branch._by_ref:
        raise NotImplementedError("A branch of a conditional cannot take inputs by reference.")
    communicates = any(_communicates(branch) for branch in branches)

    def run(device: Device, chosen: Value, *values: Value) -> Sequence[Value]:
        def take(first_branch: bool) -> list[Value]:
            arguments = values[: len(first)] if first_branch else values[len(first) :]
            return device.plans[branches[not first_branch]].run(arguments)

        choices = [bool(choice.item()) for choice in chosen]
        if len(set(choices)) == 1:
            return take(choices[0])
        if communicates:
            raise PopartError("Replicas took different branches of a conditional that has transfers or collectives.")
        both = zip(take(True), take(False))
        return [[a[replica] if choice else b[replica] for replica, choice in enumerate(choices)] for a, b in both]

    op = record(Op("conditional", [cond, *first, *second], run=run, refuses_gradient=True, callees=branches))
    return tuple(add_output_like(op, output) for output in then_branch.outputs)


def _communicates(graph: Graph) -> bool:
    return any(op.access or op.name.startswith("replica") for each in graph._reachable() for op in each._ops)
