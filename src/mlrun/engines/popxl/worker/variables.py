"""Where State and the running sums live: on chip or in remote buffers, whole or as shards."""

from __future__ import annotations

import math

import numpy as np
import popxl
import popxl.ops as ops

from mlrun.engines.popxl.rounds import Layout
from mlrun.engines.popxl.worker.replicas import Replicas
from mlrun.engines.popxl.worker.tensors import Tensor, label, stored_type
from mlrun.graph import Arrays


class Variable:
    """Made in the main graph. It has a tensor `on_chip` or else a remote `buffer`; the host uses `handle`."""

    def __init__(self, name: str, array: np.ndarray, layout: Layout, replicas: Replicas) -> None:
        self.shape, self.dtype, self._replicas = array.shape, stored_type(array.dtype.name), replicas
        self.sharded = layout.shard and array.dtype.kind == "f" and array.size > 1
        self.on_chip = self.buffer = None
        data, name, group = self.to_host(array), label(name), replicas.group
        if self.sharded and layout.remote:
            self.buffer = popxl.replica_sharded_buffer(data.shape, self.dtype, group)
            self.handle = popxl.remote_replica_sharded_variable(data, self.buffer, 0, name=name, replica_grouping=group)
        elif self.sharded:
            self.handle, self.on_chip = popxl.replica_sharded_variable(data, name=name, replica_grouping=group)
        elif layout.remote and array.ndim:
            self.buffer = popxl.remote_buffer(data.shape, self.dtype, 1)
            self.handle = popxl.remote_variable(data, self.buffer, 0, name=name)
        else:
            self.handle = self.on_chip = popxl.variable(data, name=name)

    def to_host(self, array: np.ndarray) -> np.ndarray:
        """A whole array in the form that popxl keeps on the host: if sharded, flat, padded and once for each group."""
        if not self.sharded:
            return array
        flat, groups = np.zeros(self._replicas.padded(array.size), array.dtype), self._replicas.group.num_groups
        flat[: array.size] = array.reshape(-1)
        return np.tile(flat, (groups, 1)) if groups > 1 else flat

    def from_host(self, data: np.ndarray) -> np.ndarray:
        return np.asarray(data).reshape(-1)[: math.prod(self.shape)].reshape(self.shape)


class Variables:
    def __init__(self, arrays: Arrays, layout: Layout, replicas: Replicas) -> None:
        self.by_name = {name: Variable(name, array, layout, replicas) for name, array in arrays.items()}
        self.on_chip = {name: each.on_chip for name, each in self.by_name.items() if each.on_chip is not None}


class Access:
    """The variables as the current subgraph sees them. Those on chip become its next inputs, by reference."""

    def __init__(self, variables: Variables, replicas: Replicas) -> None:
        self.variables, self._replicas = variables.by_name, replicas
        self._held = {
            name: popxl.graph_input(t.shape, t.dtype, label(name), by_ref=True, meta_shape=t.meta_shape)
            for name, t in variables.on_chip.items()
        }
        self._gathered: dict[str, Tensor] = {}
        self._overwrites: list[tuple[Tensor, Tensor]] = []

    def read(self, name: str) -> Tensor:
        """The value as the round found it: this replica's shard, if it is sharded."""
        if name not in self._held:
            self._held[name] = ops.remote_load(self.variables[name].buffer, 0)
        return self._held[name]

    def whole(self, name: str) -> Tensor:
        variable = self.variables[name]
        if variable.sharded and name not in self._gathered:
            self._gathered[name] = self._replicas.gather(self.read(name), variable.shape)
        return self._gathered[name] if variable.sharded else self.read(name)

    def write(self, name: str, value: Tensor) -> None:
        """A remote value leaves the chip at once. Others wait for `commit`, as the old value may yet be read."""
        old, buffer = self.read(name), self.variables[name].buffer
        if buffer is None:
            self._overwrites.append((old, value))
        else:
            ops.remote_store(buffer, 0, value)

    def commit(self) -> None:
        for old, value in self._overwrites:
            ops.var_updates.copy_var_update_(old, value)
