"""Tensors that no op produces: variables, constants and a graph's inputs."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from . import dtypes
from .building import require_in_graph
from .context import get_current_graph
from .errors import PopartError
from .grouping import ReplicaGrouping
from .tensor import Constant, Tensor, Variable


def _refuse_float8_options(*options: object) -> None:
    if any(option is not None for option in options):
        raise RuntimeError("log2_scale and nan_on_overflow apply only to float8 types.")


def variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    graph = get_current_graph()
    if graph is not graph.main_graph:
        raise ValueError("A variable can be created only in the main graph. Pass it in through a graph input.")
    if retrieval_mode not in (None, "one_per_group", "all_replicas"):
        raise ValueError(f"retrieval_mode must be 'one_per_group' or 'all_replicas', not {retrieval_mode!r}.")
    _refuse_float8_options(log2_scale, nan_on_overflow)
    array = np.array(dtypes.to_numpy(data, dtype, downcast), order="C")
    grouping = replica_grouping or graph.ir.replica_grouping()
    shape = array.shape
    if grouping.num_groups > 1:
        if shape[:1] != (grouping.num_groups,):
            raise PopartError(f"Data of shape {shape} needs a first axis of {grouping.num_groups}, one row per group.")
        shape = shape[1:]
    made = Variable._create(graph, name, shape, dtypes.dtype.as_dtype(array))
    made.replica_grouping, made.retrieval_mode = grouping, retrieval_mode or "one_per_group"
    made._data, made.shape_on_host, made.shape_on_replica = array, array.shape, shape
    return made


def constant(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    _refuse_float8_options(log2_scale, nan_on_overflow)
    array = np.array(dtypes.to_numpy(data, dtype, downcast), order="C")
    made = Constant._create(get_current_graph(), name, array.shape, dtypes.dtype.as_dtype(array))
    made._data, made._uniform = array, bool(array.size == 0 or np.all(array == array.flat[0]))
    return made


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    graph = get_current_graph()
    made = Tensor._create(graph, name, shape, dtype, meta_shape or ())
    graph._inputs.append(made)
    if by_ref:
        graph._by_ref.append(made)
    return made


def input_like(t: Tensor, name: str | None = None) -> Tensor:
    return graph_input(t.shape, t.dtype, name or t.name, meta_shape=t.meta_shape)


def graph_output(t: Tensor) -> None:
    require_in_graph("graph_output", t)
    get_current_graph()._outputs.append(t)
