"""Turns a graph, once, into a list of steps over numbered slots.

A slot holds one array per replica. Arrays are never written to: an in-place op puts new arrays in its target's slot.
That is why calls can pass their inputs by value without copying them. Arrays are also always in C order, because
NumPy rounds a sum differently for each layout, and a variable must give the same bits after a trip to the host.
"""

from __future__ import annotations

from typing import Any, Callable, List, Mapping, Sequence

import numpy as np

from .graph import Graph, Op
from .tensor import Tensor

Value = List[np.ndarray]


class Plan:
    def __init__(self, graph: Graph, device: Any, replicas: int, constants: Mapping[Any, np.ndarray]) -> None:
        self._device, self._replicas = device, replicas
        self._slot = {t: number for number, t in enumerate(t for t in graph.tensors if t._root is t)}
        self._values: list[Any] = [None] * len(self._slot)
        for constant in graph.constants:
            self.write(constant, [constants[constant]] * replicas)
        self._inputs = [self._slot[t] for t in graph.inputs]
        self._outputs = [self._reader(t) for t in graph.outputs]
        self._steps = [self._step(op) for op in graph._ops if op.kernel or op.run]

    def run(self, arguments: Sequence[Value]) -> list[Value]:
        for slot, argument in zip(self._inputs, arguments):
            self._values[slot] = argument
        for step in self._steps:
            step()
        return [read() for read in self._outputs]

    def final_input(self, index: int) -> Value:
        """An input as the last run left it, for a caller that passed it by reference."""
        return self._values[self._inputs[index]]

    def read(self, t: Tensor) -> Value:
        return self._reader(t)()

    def write(self, t: Tensor, value: Value) -> None:
        self._writer(t)(value)

    def _reader(self, t: Tensor) -> Callable[[], Value]:
        values, slot, region = self._values, self._slot[t._root], t._region
        if region is None:
            return lambda: values[slot]
        return lambda: [np.asarray(array.take(region)) for array in values[slot]]

    def _writer(self, t: Tensor) -> Callable[[Value], None]:
        values, slot, region = self._values, self._slot[t._root], t._region

        def write_whole(value: Value) -> None:
            values[slot] = value

        def write_region(value: Value) -> None:
            values[slot] = [array.copy() for array in values[slot]]
            for array, part in zip(values[slot], value):
                array.flat[region] = part

        return write_whole if region is None else write_region

    def _step(self, op: Op) -> Callable[[], None]:
        targets = [t for t in op.outputs if t._root is t] + [op.inputs[index] for index in op.modifies]
        readers, writers = [self._reader(t) for t in op.inputs], [self._writer(t) for t in targets]
        kernel, run, device, replicas = op.kernel, op.run, self._device, self._replicas
        if run is not None:

            def run_across_replicas() -> None:
                for write, value in zip(writers, run(device, *[read() for read in readers])):
                    write(value)

            return run_across_replicas

        assert kernel is not None
        (write,), dtype, asarray = writers, targets[0].dtype._numpy, np.asarray
        if not readers:
            fixed = [asarray(kernel(), dtype)] * replicas
            return lambda: write(fixed)
        return lambda: write([asarray(result, dtype, "C") for result in map(kernel, *[read() for read in readers])])
