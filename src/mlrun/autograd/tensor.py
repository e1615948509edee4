"""A NumPy array that remembers the primitive that made it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlrun.autograd import indexing
from mlrun.autograd.context import FLOAT, GRAD_ENABLED, TRACER
from mlrun.autograd.methods import Methods
from mlrun.autograd.primitives import PRIMITIVES, Primitive
from mlrun.autograd.tape import Call, leaf_gradients


class Tensor(Methods):
    """An array with autograd. Arrays keep their dtype; Python floats become float32, or the run's dtype."""

    __slots__ = ("__weakref__", "_call", "_data", "grad", "requires_grad")

    def __init__(self, data: Any, requires_grad: bool = False, dtype: Any = None) -> None:
        array = np.asarray(data.data if isinstance(data, Tensor) else data, dtype)
        if dtype is None and array.dtype.kind == "f" and not isinstance(data, np.ndarray | np.generic | Tensor):
            array = array.astype(FLOAT.get())
        if array.dtype.kind not in "fiub" or array.itemsize > 8:
            raise TypeError(f"a Tensor holds real numbers of up to 64 bits or booleans, not {array.dtype}")
        if not array.dtype.isnative:
            array = array.astype(array.dtype.name)
        if requires_grad and array.dtype.kind != "f":
            raise TypeError(f"only a float Tensor can require a gradient, and this one is {array.dtype}")
        self._data: np.ndarray = array
        self._call: Call | None = None
        self.requires_grad = requires_grad
        self.grad: np.ndarray | None = None

    @property
    def data(self) -> np.ndarray:
        """The values, as an array. They cannot be read or replaced while the model is being traced."""
        self._refuse_if_traced()
        return self._data

    @data.setter
    def data(self, values: Any) -> None:
        self._refuse_if_traced()
        self._data = values if isinstance(values, np.ndarray) else np.asarray(values, self.dtype)

    def _refuse_if_traced(self) -> None:
        tracer = TRACER.get()
        if tracer is not None:
            tracer.refuse_read(self)

    def numpy(self) -> np.ndarray:
        return self.data

    def item(self) -> Any:
        return self.data.item()

    def tolist(self) -> Any:
        return self.data.tolist()

    def __bool__(self) -> bool:
        return bool(self.data)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = self.data
        if self.requires_grad and GRAD_ENABLED.get():
            raise TypeError("NumPy would drop this Tensor's gradient. Use the Tensor's own methods, or its .data.")
        return np.array(values, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Tensor:
        return indexing.select(self, index)

    def __repr__(self) -> str:
        values = np.array2string(self._data, separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype}{', requires_grad=True' * self.requires_grad})"

    def backward(self, grad: Any = None) -> None:
        """Adds this Tensor's gradient to the `.grad` of each leaf that requires one."""
        self._refuse_if_traced()
        if not self.requires_grad:
            raise RuntimeError("backward() needs a result that depends on a Tensor with requires_grad=True")
        if grad is None and self.size != 1:
            raise RuntimeError(f"backward() needs a single number, or a gradient of shape {self.shape}")
        seed = np.ones_like(self._data) if grad is None else np.asarray(grad, self.dtype)
        if seed.shape != self.shape:
            raise ValueError(f"the gradient has shape {seed.shape}, but the Tensor has {self.shape}")
        for leaf, each in leaf_gradients(self, seed):
            leaf.grad = np.array(each, order="C") if leaf.grad is None else np.asarray(leaf.grad + each)

    def _op(self, name: str, *others: Any, **attrs: Any) -> Tensor:
        return apply(PRIMITIVES[name], self, *others, **attrs)

    def _like(self, *others: Any) -> list[Tensor]:
        return common(self, *others)

    def _unchanged(self) -> Tensor:
        return self.detach() if self.requires_grad and not GRAD_ENABLED.get() else self

    @staticmethod
    def _wrap(value: Any) -> Tensor:
        return as_tensor(value)


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value)


def apply(primitive: Primitive, /, *inputs: Tensor, **attrs: Any) -> Tensor:
    """Runs a primitive, and records the call for backward and for the trace in progress."""
    arrays, tracer = [each._data for each in inputs], TRACER.get()
    values, kept = primitive.run(arrays, attrs) if tracer is None else tracer.run(primitive, inputs, attrs)
    out = Tensor.__new__(Tensor)
    out._data, out.grad = np.asarray(values), None
    varies = primitive.backward is not None and out.dtype.kind == "f" and any(each.requires_grad for each in inputs)
    out.requires_grad = varies and GRAD_ENABLED.get()
    out._call = Call(primitive, inputs, arrays, attrs, kept) if out.requires_grad else None
    if tracer is not None:
        tracer.record(primitive, inputs, attrs, out, detached=varies and not out.requires_grad)
    return out


def common(*operands: Any) -> list[Tensor]:
    """The operands as Tensors of one dtype. Only Tensors decide a float's width: scalars and arrays never promote it.

    Whole numbers do widen, so that `pixels - 128` does not wrap around.
    """
    if not operands:
        raise ValueError("at least one Tensor is needed")
    if any(each is None for each in operands):  # NumPy would make it NaN
        raise TypeError("a Tensor cannot be combined with None")
    tensors = [each.dtype for each in operands if isinstance(each, Tensor)]
    plain = [np.asarray(each).dtype for each in operands if not isinstance(each, Tensor)]
    floats = [dtype for dtype in tensors if dtype.kind == "f"]
    if floats:
        dtype = max(floats, key=lambda dtype: dtype.itemsize)
    elif any(dtype.kind == "f" for dtype in plain):
        dtype = FLOAT.get()
    else:
        dtype = np.result_type(*tensors, *plain)
    return [each.to(dtype) if isinstance(each, Tensor) else Tensor(each, dtype=dtype) for each in operands]


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """x where the condition holds, y elsewhere."""
    return as_tensor(condition).to(bool)._op("where", *common(x, y))


def maximum(x: Any, y: Any) -> Tensor:
    """The larger of each pair. A tie splits the gradient evenly."""
    return apply(PRIMITIVES["maximum"], *common(x, y))


def minimum(x: Any, y: Any) -> Tensor:
    """The smaller of each pair. A tie splits the gradient evenly."""
    first, second = common(x, y)
    return first._smaller(second)


def concat(tensors: Sequence[Any], axis: int = 0, *, dim: int | None = None) -> Tensor:
    first, *rest = common(*tensors)
    return first._op("concat", *rest, axis=first._axis(axis if dim is None else dim))


def stack(tensors: Sequence[Any], axis: int = 0, *, dim: int | None = None) -> Tensor:
    axis = axis if dim is None else dim
    return concat([each.unsqueeze(axis) for each in common(*tensors)], axis)
