"""Tracing on shapes alone, for a function whose values nobody needs. It takes no memory, however large the inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlrun.autograd.primitives import Primitive
from mlrun.autograd.tensor import Tensor
from mlrun.autograd.tracing import TraceError, Tracer
from mlrun.graph import ELEMENTWISE

Shape = tuple[int, ...]


def stand_in(shape: Shape, dtype: Any) -> np.ndarray:
    """An array of zeros that holds only one."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class ShapeTracer(Tracer):
    """Its inputs are stand-ins, and so is everything computed from them."""

    def run(self, primitive: Primitive, inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> tuple[np.ndarray, Any]:
        if not any(id(each) in self._traced for each in inputs):
            return super().run(primitive, inputs, attrs)  # a constant, whose values the Graph keeps
        shape = _result_shape(primitive.name, [each.shape for each in inputs], attrs)
        # Without a rule for the shape the op really runs, which for a view of a stand-in costs nothing.
        arrays = [each._data if shape is None else np.zeros((1,) * each.ndim, each.dtype) for each in inputs]
        result = np.asarray(primitive.run(arrays, attrs)[0])
        return stand_in(result.shape if shape is None else shape, result.dtype), None

    def refuse_read(self, tensor: Tensor) -> None:
        if id(tensor) in self._traced:
            raise TraceError(
                "a Tensor's value is used (by `if`, a mask, NumPy, .item() or .data), but only its shape is known "
                "while it is traced. Use the Tensor's own methods, and mlrun.autograd.where."
            )


def _result_shape(op: str, shapes: Sequence[Shape], attrs: Mapping[str, Any]) -> Shape | None:
    first = shapes[0]
    if op in ELEMENTWISE:
        return np.broadcast_shapes(*shapes)
    if op in ("sum", "max", "variance"):
        return tuple(1 if axis in attrs["axes"] else size for axis, size in enumerate(first))
    if op == "log_softmax":
        return first
    if op == "gather":
        return shapes[1]
    if op == "matmul":
        return (*np.broadcast_shapes(first[:-2], shapes[1][:-2]), first[-2], shapes[1][-1])
    return None
