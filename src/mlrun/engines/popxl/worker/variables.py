"""Where State and the running sums live: on chip or in remote buffers, whole or as shards."""

from __future__ import annotations

from typing import Mapping

import numpy as np
import popxl
import popxl.ops as ops

from mlrun.engines.popxl.rounds import Layout
from mlrun.engines.popxl.worker.replicas import Replicas
from mlrun.engines.popxl.worker.tensors import Tensor, label, stored_type


class Variable:
    """Made in the main graph. It has a tensor `on_chip` or else a remote `buffer`; the host uses `handle`."""

    def __init__(self, name: str, array: np.ndarray, layout: Layout, replicas: Replicas) -> None:
        self.shape, self.dtype, self._replicas = array.shape, stored_type(array.dtype.name), replicas
        self.sharded = layout.shards(array.shape, array.dtype.name)
        self.on_chip = self.buffer = None
        data, options = self.to_host(array), {"name": label(name)}
        if self.sharded:
            options["replica_grouping"] = replicas.each_alone
        if layout.offloads(array.shape):
            self.buffer = popxl.remote_buffer(data.shape[1:] if self.sharded else data.shape, self.dtype, 1)
            self.handle = popxl.remote_variable(data, self.buffer, 0, **options)
        else:
            self.handle = self.on_chip = popxl.variable(data, **options)

    def to_host(self, array: np.ndarray) -> np.ndarray:
        """A whole array in the form that popxl keeps on the host."""
        return self._replicas.deal(array) if self.sharded else array

    def from_host(self, data: np.ndarray) -> np.ndarray:
        return self._replicas.join(data, self.shape) if self.sharded else np.asarray(data).reshape(self.shape)


class Access:
    """The variables as the current subgraph sees them. Those on chip become its next inputs, by reference."""

    def __init__(self, variables: Mapping[str, Variable], replicas: Replicas) -> None:
        self._variables, self._replicas = variables, replicas
        self._on_chip = {
            name: popxl.graph_input(each.on_chip.shape, each.dtype, label(name), by_ref=True)
            for name, each in variables.items()
            if each.on_chip is not None
        }

    def read(self, name: str) -> Tensor:
        """This replica's shard, if it is sharded. A remote value is loaded anew, so that it need not stay on chip."""
        if name in self._on_chip:
            return self._on_chip[name]
        with popxl.in_sequence():
            return ops.remote_load(self._variables[name].buffer, 0)

    def whole(self, name: str) -> Tensor:
        variable = self._variables[name]
        return self._replicas.gather(self.read(name), variable.shape) if variable.sharded else self.read(name)

    def write(self, name: str, value: Tensor) -> Tensor:
        """Overwrites it after all that has been built so far, and returns a tensor that holds the new value."""
        with popxl.in_sequence():
            if name not in self._on_chip:
                ops.remote_store(self._variables[name].buffer, 0, value)
                return value
            self._on_chip[name] = ops.var_updates.copy_var_update_(self._on_chip[name], value)
        return self._on_chip[name]
