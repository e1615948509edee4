"""Where State and the running sums live: on chip or in remote buffers, whole or as shards."""

from __future__ import annotations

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
        data, options = self.to_host(array), {"name": label(name)}
        if self.sharded:
            options["replica_grouping"] = replicas.each_alone
        if layout.remote and array.ndim:
            self.buffer = popxl.remote_buffer(data.shape[1:] if self.sharded else data.shape, self.dtype, 1)
            self.handle = popxl.remote_variable(data, self.buffer, 0, **options)
        else:
            self.handle = self.on_chip = popxl.variable(data, **options)

    def to_host(self, array: np.ndarray) -> np.ndarray:
        """A whole array in the form that popxl keeps on the host."""
        return self._replicas.deal(array) if self.sharded else array

    def from_host(self, data: np.ndarray) -> np.ndarray:
        return self._replicas.join(data, self.shape) if self.sharded else np.asarray(data).reshape(self.shape)


class Variables:
    def __init__(self, arrays: Arrays, layout: Layout, replicas: Replicas) -> None:
        self.by_name = {name: Variable(name, array, layout, replicas) for name, array in arrays.items()}
        self.on_chip = {name: each.on_chip for name, each in self.by_name.items() if each.on_chip is not None}


class Access:
    """The variables as the current subgraph sees them. Those on chip become its next inputs, by reference."""

    def __init__(self, variables: Variables, replicas: Replicas) -> None:
        self.variables, self._replicas = variables.by_name, replicas
        self._held = {
            name: popxl.graph_input(t.shape, t.dtype, label(name), by_ref=True) for name, t in variables.on_chip.items()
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
