"""Records ops in the current graph, with the checks that all of them share."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import numpy as np

from . import dtypes
from .context import CONTEXT, get_current_graph
from .errors import PopartError
from .graph import Op, Vjp
from .tensor import Shape, Tensor, Variable

Kernel = Callable[..., Any]


def named(name: str, op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For an op that a function makes: its name shows in errors, and in a graph that is made from it."""
    op.__name__ = op.__qualname__ = name
    return op


def require_in_graph(name: str, *tensors: Any) -> None:
    graph = get_current_graph()
    for t in tensors:
        if not isinstance(t, Tensor):
            raise TypeError(f"{name} takes Tensors, not {type(t).__name__}. Wrap host data in popxl.constant.")
        if t._graph is not graph:
            raise ValueError(f"{name}: {t} is not in the current graph, {graph}. Pass it in as a graph input.")
        if isinstance(t, Variable) and t._remote:
            raise PopartError(f"{name}: {t} is only the host's handle. Compute on the result of remote_load.")


def require_same_dtype(name: str, *tensors: Tensor) -> None:
    require_in_graph(name, *tensors)
    if len({t.dtype for t in tensors}) > 1:
        raise PopartError(f"{name} has incompatible types {[t.dtype.name for t in tensors]}; popxl never promotes.")


def require_floats(name: str, *tensors: Tensor) -> None:
    require_same_dtype(name, *tensors)
    if not tensors[0].dtype.is_floating_point:
        raise PopartError(f"{name} needs floating-point tensors, not {tensors[0]}.")


def require_integers(name: str, t: Tensor) -> None:
    require_in_graph(name, t)
    if not t.dtype.is_int:
        raise PopartError(f"{name} needs an integer tensor, not {t}.")


def normalise_axis(name: str, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise PopartError(f"{name}: axis {axis} is out of range for rank {rank}.")
    return axis % rank


def _fits_any_order(t: Tensor) -> bool:
    return t.nelms == 1 or t._uniform


def common_sharding(name: str, tensors: Iterable[Tensor]) -> Shape:
    """The compiler orders a shard's elements as it likes, so a shard lines up only with shards of the same tensor."""
    ordered = [t for t in tensors if t._shard_of or not _fits_any_order(t)]
    if len({t._shard_of for t in ordered}) > 1:
        found = ", ".join(f"{t.name}: {t._shard_of or 'not a shard'}" for t in ordered)
        raise PopartError(f"{name} combines incompatible meta shapes ({found}). See replica_sharded_slice.")
    return ordered[0]._shard_of if ordered else ()


def record(op: Op, *, crosses_ipus: bool = False) -> Op:
    require_in_graph(op.name, *op.inputs)
    graph = get_current_graph()
    graph.ir._require_open()
    op.ipu = CONTEXT.ipu
    for t in op.inputs:
        if t._producer and t._producer.ipu != op.ipu and not crosses_ipus:
            raise ValueError(f"{op.name} is on IPU {op.ipu} but {t} is on IPU {t._producer.ipu}. Use ops.ipu_copy.")
    CONTEXT.order(graph, op)
    graph._ops.append(op)
    return op


def add_output(op: Op, shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> Tensor:
    output = Tensor._create(get_current_graph(), name or f"{op.name}_out", shape, dtype)
    output._producer = op
    op.outputs.append(output)
    return output


def add_output_like(op: Op, like: Tensor, name: str | None = None) -> Tensor:
    output = add_output(op, like.shape, like.dtype, name)
    output._meta_shape, output._shard_of = like._meta_shape, like._shard_of
    return output


def add_alias(op: Op, of: Tensor) -> Tensor:
    output = add_output_like(op, of)
    output._root, output._region = of._root, of._region
    return output


def _result_shape(name: str, kernel: Kernel, inputs: Sequence[Tensor]) -> Shape:
    """A trial on zeros, which spares every op a shape rule that could disagree with its kernel."""
    try:
        with np.errstate(all="ignore"):
            return np.shape(kernel(*(np.zeros(t.shape, t.dtype.as_numpy()) for t in inputs)))
    except (ValueError, IndexError) as error:
        raise PopartError(f"{name} cannot take shapes {[t.shape for t in inputs]}: {error}") from None


def compute(
    name: str,
    kernel: Kernel,
    inputs: Sequence[Tensor],
    vjps: Sequence[Vjp | None] = (),
    *,
    dtype: dtypes.dtype | None = None,
    accepts_shards: bool = False,
    **details: Any,
) -> Tensor:
    """Record an op with one new output, by default of its first input's type. With no `vjps` it has no gradient."""
    require_in_graph(name, *inputs)
    if not accepts_shards and any(t._shard_of for t in inputs):
        raise PopartError(f"{name} depends on the order of a shard's elements, which the compiler chooses.")
    shape = _result_shape(name, kernel, inputs)
    return add_output(record(Op(name, inputs, kernel, vjps=vjps, **details)), shape, dtype or inputs[0].dtype)


def elementwise(
    name: str, kernel: Kernel, inputs: Sequence[Tensor], vjps: Sequence[Vjp | None] = (), **details: Any
) -> Tensor:
    require_in_graph(name, *inputs)
    sharding = common_sharding(name, inputs)
    output = compute(name, kernel, inputs, vjps, accepts_shards=True, **details)
    output._shard_of, output._uniform = sharding, all(map(_fits_any_order, inputs))
    output._meta_shape = next((t.meta_shape for t in inputs if t.meta_shape), ())
    return output


def refuse_shards(name: str, *tensors: Tensor) -> None:
    """For ops through which the SDK does not follow a shard, so that the result's order is lost."""
    require_in_graph(name, *tensors)
    if any(t._shard_of for t in tensors):
        raise PopartError(f"{name} does not carry replicated tensor sharding. Gather the shard first.")


def update(name: str, kernel: Kernel, inputs: Sequence[Tensor], **details: Any) -> Tensor:
    """Record an op that overwrites its first input, and return an alias of that input."""
    require_in_graph(name, *inputs)
    target = inputs[0]
    sharding = common_sharding(name, inputs)
    if target._uniform:
        target._shard_of, target._uniform = sharding, all(map(_fits_any_order, inputs))
    if _result_shape(name, kernel, inputs) != target.shape:
        raise PopartError(f"{name} cannot change the shape of {target}, which it updates in place.")
    return add_alias(record(Op(name, inputs, kernel, modifies=[0], **details)), target)


def view(name: str, rearrange: Kernel, t: Tensor, **details: Any) -> Tensor:
    """Record an alias of the elements of `t` that `rearrange` picks."""
    require_in_graph(name, t)
    shape = _result_shape(name, rearrange, [t])
    output = add_output(record(Op(name, [t], **details)), shape, t.dtype)
    positions = np.arange(t.nelms).reshape(t.shape) if t._region is None else t._region
    output._root, output._region, output._shard_of = t._root, np.asarray(rearrange(positions)), t._shard_of
    return output
