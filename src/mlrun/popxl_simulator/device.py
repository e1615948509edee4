"""The simulated device: each replica's variables and remote memory, and the streams of the run in progress."""

from __future__ import annotations

from collections import Counter
from typing import Mapping

import numpy as np

from .cache import compiled_constants
from .dtypes import garbage
from .errors import PopartError
from .ir import Ir
from .memory import total_bytes
from .plan import Plan, Value
from .remote import RemoteBuffer
from .streams import Stream
from .tensor import Variable


def split_into_shards(array: np.ndarray, count: int) -> np.ndarray:
    """One row per shard, the last ones padded with zeros."""
    flat = array.reshape(-1)
    if flat.size % count:
        flat = np.concatenate([flat, np.zeros(-flat.size % count, flat.dtype)])
    return flat.reshape(count, -1)


class Device:
    def __init__(self, ir: Ir) -> None:
        self._ir, self.replicas = ir, ir.replication_factor
        constants = compiled_constants(ir)
        self.plans = {graph: Plan(graph, self, self.replicas, constants) for graph in ir.main_graph._reachable()}
        self._main = self.plans[ir.main_graph]
        used = {t for op in ir.main_graph._ops for t in op.inputs}
        # The SDK deletes an on-chip variable that no op uses.
        self.variables = [variable for variable in ir.main_graph.variables if variable._remote or variable in used]
        self._remote: dict[tuple[RemoteBuffer, int, int], np.ndarray] = {}
        self._rows: Mapping[Stream, np.ndarray] = {}
        self._transfers: Counter[Stream] = Counter()

    def variable_bytes(self) -> int:
        on_chip = [variable for variable in self.variables if not variable._remote]
        return total_bytes([*on_chip, *self._ir._resident_shards])

    def remote_bytes(self) -> int:
        return sum(
            buffer.entries * int(np.prod(buffer.tensor_shape)) * buffer.tensor_dtype._numpy.itemsize
            for buffer in self._ir._buffers
        )

    def run(self, rows: Mapping[Stream, np.ndarray]) -> None:
        """`rows` holds, for each stream, an array of shape (transfers, replicas, *stream.shape)."""
        self._rows, self._transfers = rows, Counter()
        with np.errstate(all="ignore"):
            self._main.run(())

    def next_row(self, stream: Stream) -> np.ndarray:
        rows, done = self._rows[stream], self._transfers[stream]
        self._transfers[stream] += 1
        return rows[done % len(rows)]

    def load(self, buffer: RemoteBuffer, replica: int, offset: int) -> np.ndarray:
        stored = self._remote.get(self._entry(buffer, replica, offset))
        return garbage(buffer.tensor_shape, buffer.tensor_dtype.as_numpy()) if stored is None else stored

    def store(self, buffer: RemoteBuffer, replica: int, offset: int, array: np.ndarray) -> None:
        self._remote[self._entry(buffer, replica, offset)] = array

    def _entry(self, buffer: RemoteBuffer, replica: int, offset: int) -> tuple[RemoteBuffer, int, int]:
        if not 0 <= offset < buffer.entries:
            raise PopartError(f"Offset {offset} is outside {buffer}.")
        return buffer, replica, offset

    def detach(self) -> None:
        self._remote.clear()

    def upload(self) -> None:
        for variable in self.variables:
            value = host_copy_per_replica(variable)
            if not variable._remote:
                self._main.write(variable, value)
                continue
            if variable._sharded:
                for peers in _sharing_one_copy(variable):
                    for replica, shard in zip(peers, split_into_shards(value[peers[0]], len(peers))):
                        value[replica] = shard
            buffer, offset = variable._remote
            for replica, array in enumerate(value):
                self.store(buffer, replica, offset, array.reshape(buffer.tensor_shape))
        for resident, buffer in self._ir._resident_shards.items():
            self._main.write(resident, [self.load(buffer, replica, 0) for replica in range(self.replicas)])

    def download(self) -> dict[Variable, Value]:
        """Every variable, whole, as each replica has it."""
        for resident, buffer in self._ir._resident_shards.items():
            for replica, array in enumerate(self._main.read(resident)):
                self.store(buffer, replica, 0, array)
        return {variable: self._whole(variable) for variable in self.variables}

    def _whole(self, variable: Variable) -> Value:
        if not variable._remote:
            return self._main.read(variable)
        buffer, offset = variable._remote
        value = [self.load(buffer, replica, offset) for replica in range(self.replicas)]
        if variable._sharded:
            for peers in _sharing_one_copy(variable):
                whole = np.concatenate([value[replica] for replica in peers])[: variable.nelms]
                for replica in peers:
                    value[replica] = whole
        return [array.reshape(variable.shape) for array in value]


def host_copy_per_replica(variable: Variable) -> Value:
    grouping = variable.replica_grouping
    per_group = variable._data.reshape(grouping.num_groups, *variable.shape).copy()
    return [per_group[group, ...] for group in grouping.assignment]


def _sharing_one_copy(variable: Variable) -> list[list[int]]:
    assert variable._remote
    count = variable._remote[0]._shard_count(variable.replica_grouping)
    assert count
    groups = variable.replica_grouping._members
    return [members[start : start + count] for members in groups for start in range(0, len(members), count)]
