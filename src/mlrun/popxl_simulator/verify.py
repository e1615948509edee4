"""What the SDK finds only when a Session compiles the program."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import PopartError
from .graph import Access, Graph, Op
from .tensor import Constant, Tensor, Variable

if TYPE_CHECKING:
    from .ir import Ir

# The ops that the SDK computes while compiling, if all their inputs are constants.
_FOLDABLE = (
    *("add", "sub", "mul", "div", "fmod", "floor", "prod", "cast", "identity", "detach"),
    *("slice", "slice_", "reshape", "reshape_", "transpose", "concat", "gather"),
)


def verify(ir: Ir) -> None:
    if ir.main_graph.inputs:
        raise PopartError("The main graph cannot have graph inputs. Use a stream or a variable.")
    accesses: dict[Graph, set[Access]] = {}
    for graph in ir.main_graph._reachable():
        for op in graph._ops:
            _verify_op(op)
            if op.name == "conditional":
                _verify_conditional(graph)
        order = _Order(graph)
        _verify_inplacing(graph, order)
        accesses[graph] = _verify_transfers(graph, order, accesses)
    entries: set[Any] = set()
    for variable in ir.main_graph.variables:
        _verify_variable(variable)
        if variable._remote and variable._remote in entries:
            raise PopartError(f"{variable} shares its remote buffer entry with another variable.")
        entries.add(variable._remote)


def _verify_width(t: Tensor) -> None:
    if t.dtype._numpy.itemsize == 8:
        raise PopartError(f"{t} cannot be compiled: the IPU has no 64-bit types.")


def _verify_op(op: Op) -> None:
    if op.compile_error:
        raise PopartError(f"{op.name} cannot be compiled: {op.compile_error}")
    if op.name == "call" and len(op.inputs) != len(op.callees[0].inputs):
        raise PopartError(f"{op.callees[0]} gained an input after it was called.")
    for t in (*op.inputs, *op.outputs):
        _verify_width(t)
    for index in op.modifies:
        if isinstance(op.inputs[index]._root, Constant):
            raise PopartError(f"{op.name} modifies the constant {op.inputs[index]}. Use ops.init or a variable.")


def _verify_conditional(graph: Graph) -> None:
    if graph is not graph.main_graph:
        raise PopartError(
            f"{graph} has a conditional and is called or repeated, which crashes the SDK's subgraph partitioner."
        )
    if graph.ir._options.aliasZeroCopy:
        raise PopartError(
            "The SDK's aliasZeroCopy pass, which popxl turns on, removes the ops of a conditional's then-branch."
        )


def _verify_variable(variable: Variable) -> None:
    if len(variable.replica_grouping.assignment) != variable.ir.replication_factor:
        raise PopartError(f"{variable} was made before the replication factor was set.")
    if not variable._remote:
        return
    _verify_width(variable)
    buffer, offset = variable._remote
    if variable._sharded:
        fits = buffer._shard_count(variable.replica_grouping) is not None
    else:
        fits = math.prod(buffer.tensor_shape) == variable.nelms
    if not fits or buffer.tensor_dtype is not variable.dtype or not 0 <= offset < buffer.entries:
        raise PopartError(f"{variable} does not fit entry {offset} of {buffer}.")


class _Order:
    """Which ops must run before which, through data dependencies and in_sequence.

    in_sequence ties each op only to the one before it, so the chain breaks where constant folding removes an op.
    """

    def __init__(self, graph: Graph) -> None:
        self._bit = {op: 1 << position for position, op in enumerate(graph._ops)}
        self._ancestors: dict[Op, int] = {}
        constants: set[Tensor] = set(graph.constants)
        for op in graph._ops:
            if op.name in _FOLDABLE and constants.issuperset(op.inputs):
                constants.update(op.outputs)
                self._ancestors[op] = 0
                continue
            ancestors = self._bit[op]
            for earlier in (*op.after, *(t._producer for t in op.inputs)):
                if earlier is not None:
                    ancestors |= self._ancestors[earlier]
            self._ancestors[op] = ancestors

    def is_fixed(self, a: Op, b: Op) -> bool:
        return bool(self._ancestors[a] & self._bit[b] or self._ancestors[b] & self._bit[a])


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a._region is None or b._region is None or bool(np.isin(a._region, b._region).any())


def _verify_inplacing(graph: Graph, order: _Order) -> None:
    readers = defaultdict(list)
    for op in graph._ops:
        if op.kernel or op.run:
            for t in op.inputs:
                readers[t._root].append((op, t))
    for op in graph._ops:
        for modified in (op.inputs[index] for index in op.modifies):
            for reader, read in readers[modified._root]:
                if not order.is_fixed(op, reader) and _overlap(modified, read):
                    raise PopartError(
                        f"Inplacing ambiguity detected. In {graph}, {op.name} modifies {modified} and {reader.name} "
                        "uses it, in no fixed order. Build them under popxl.in_sequence()."
                    )


def _verify_transfers(graph: Graph, order: _Order, callee_accesses: dict[Graph, set[Access]]) -> set[Access]:
    """The SDK runs unordered transfers in whatever order it likes. Running them as written would hide that."""
    seen: dict[Any, list[tuple[Op, Access]]] = defaultdict(list)
    for op in graph._ops:
        accesses = {op.access} if op.access else set().union(*(callee_accesses[callee] for callee in op.callees))
        for access in accesses:
            for earlier, other in seen[access.resource]:
                same_entry = None in (access.entry, other.entry) or access.entry == other.entry
                if same_entry and (access.writes or other.writes) and not order.is_fixed(op, earlier):
                    raise PopartError(
                        f"In {graph}, {earlier.name} and {op.name} use {access.resource} in no fixed order. "
                        "Build them under popxl.in_sequence()."
                    )
            seen[access.resource].append((op, access))
    return {access for uses in seen.values() for _, access in uses}
