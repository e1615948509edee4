"""A NumPy array that remembers the primitive that made it. Axes go by NumPy's names or by torch's."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from mlrun.autograd import indexing
from mlrun.autograd.context import FLOAT, GRAD_ENABLED, TRACER
from mlrun.autograd.primitives import PRIMITIVES, Primitive
from mlrun.autograd.tape import Call, leaf_gradients

Axes = int | Sequence[int] | None

_UNARY_UFUNCS = {name: name for name in ("exp", "log", "sqrt", "sin", "cos", "tanh", "square", "isfinite")}
_UNARY_UFUNCS |= {"absolute": "abs", "negative": "__neg__"}
_BINARY_UFUNCS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "matmul": operator.matmul,
    "power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "maximum": lambda x, y: maximum(x, y),
    "minimum": lambda x, y: minimum(x, y),
}


def _sizes(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Takes `f(2, 3)` and `f((2, 3))` alike."""
    sizes = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments
    return tuple(operator.index(size) for size in sizes)


class Tensor:
    """An array with autograd. Arrays keep their dtype; Python floats become float32, or the run's dtype."""

    __slots__ = ("__weakref__", "_call", "_data", "grad", "requires_grad")
    __hash__ = object.__hash__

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
    def shape(self) -> tuple[int, ...]:
        return self._data.shape

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def dtype(self) -> np.dtype:
        return self._data.dtype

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

    def _unchanged(self) -> Tensor:
        """The result of an op that had nothing to do. Under no_grad it still carries no gradient."""
        return self.detach() if self.requires_grad and not GRAD_ENABLED.get() else self

    @staticmethod
    def _wrap(value: Any) -> Tensor:
        """For indexing.py, which cannot import this file."""
        return as_tensor(value)

    def to(self, dtype: Any) -> Tensor:
        return self if self.dtype == dtype else self._op("cast", dtype=np.dtype(dtype).name)

    astype = to

    def to_float(self) -> Tensor:
        """Whole numbers and booleans as float32, or as the run's dtype."""
        return self if self.dtype.kind == "f" else self.to(FLOAT.get())

    def detach(self) -> Tensor:
        return self._op("detach")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Makes `array - tensor` and `np.exp(tensor)` differentiable."""
        name = ufunc.__name__ if method == "__call__" and not options else ""
        if name in _UNARY_UFUNCS:
            return getattr(self, _UNARY_UFUNCS[name])()
        if name == "power" and inputs[0] is self:
            return self ** inputs[1]
        if name in _BINARY_UFUNCS:
            return _BINARY_UFUNCS[name](*common(self, *inputs)[1:])
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options)

    # Elementwise

    def _binary(self, name: str, other: Any, swap: bool = False) -> Tensor:
        x, y = common(self, other)
        if x.dtype.kind == "b" and name in ("add", "sub"):
            x, y = x.to(np.int64), y.to(np.int64)
        return y._op(name, x) if swap else x._op(name, y)

    def __add__(self, other: Any) -> Tensor:
        return self._binary("add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self._binary("sub", other)

    def __rsub__(self, other: Any) -> Tensor:
        return self._binary("sub", other, swap=True)

    def __mul__(self, other: Any) -> Tensor:
        return self._binary("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> Tensor:
        x, y = common(self, other)
        return x.to_float()._op("div", y.to_float())

    def __rtruediv__(self, other: Any) -> Tensor:
        x, y = common(self, other)
        return y / x

    def __pow__(self, exponent: Any) -> Tensor:
        if isinstance(exponent, Tensor) or np.ndim(exponent):
            return _power(*common(self.to_float(), exponent))
        return self.to_float()._op("pow", exponent=float(exponent))

    def __rpow__(self, base: float) -> Tensor:
        return (self * math.log(base)).exp() if base > 0 else _power(*common(base, self.to_float()))

    def __neg__(self) -> Tensor:
        return self._op("neg")

    def _mirrored(self) -> Tensor:
        """Reverses the order of values. Plain negation would wrap unsigned numbers around."""
        return -(self if self.dtype.kind == "f" else self.to(np.int64))

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self._binary("equal", other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else ~(self == other)

    def __lt__(self, other: Any) -> Tensor:
        return self._binary("less", other)

    def __le__(self, other: Any) -> Tensor:
        return self._binary("less_equal", other)

    def __gt__(self, other: Any) -> Tensor:
        return self._binary("less", other, swap=True)

    def __ge__(self, other: Any) -> Tensor:
        return self._binary("less_equal", other, swap=True)

    def _logical(self, name: str, *others: Any) -> Tensor:
        first, *rest = common(self, *others)
        if first.dtype.kind != "b":
            raise TypeError(f"&, | and ~ need boolean Tensors, not {first.dtype}")
        return first._op(name, *rest)

    def __invert__(self) -> Tensor:
        return self._logical("not")

    def __and__(self, other: Any) -> Tensor:
        return self._logical("and", other)

    def __or__(self, other: Any) -> Tensor:
        return self._logical("or", other)

    __rand__, __ror__ = __and__, __or__

    def abs(self) -> Tensor:
        return self._op("abs")

    __abs__ = abs

    def sign(self) -> Tensor:
        """-1, 0 or 1, as floats, with no gradient. NaN gives 0, as in torch."""
        x = self.to_float()
        return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)

    def square(self) -> Tensor:
        return self * self

    def exp(self) -> Tensor:
        return self.to_float()._op("exp")

    def log(self) -> Tensor:
        return self.to_float()._op("log")

    def sqrt(self) -> Tensor:
        return self.to_float()._op("sqrt")

    def sin(self) -> Tensor:
        return self.to_float()._op("sin")

    def cos(self) -> Tensor:
        return self.to_float()._op("cos")

    def tanh(self) -> Tensor:
        return self.to_float()._op("tanh")

    def sigmoid(self) -> Tensor:
        return self.to_float()._op("sigmoid")

    def softplus(self) -> Tensor:
        return self.to_float()._op("softplus")

    def relu(self) -> Tensor:
        return self.to_float()._op("relu")

    def gelu(self) -> Tensor:
        return self.to_float()._op("gelu")

    def isfinite(self) -> Tensor:
        return self._op("isfinite")

    def masked_fill(self, mask: Any, value: Any) -> Tensor:
        return where(mask, value, self)

    def clip(self, min: Any = None, max: Any = None) -> Tensor:
        """A value exactly on a bound keeps its gradient, as in torch."""
        raised = self._unchanged() if min is None else self.masked_fill(self < min, min)
        return raised if max is None else raised.masked_fill(raised > max, max)

    clamp = clip

    def __matmul__(self, other: Any) -> Tensor:
        a, b = common(self, other)
        if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-min(2, b.ndim)]:
            raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
        out = (a.unsqueeze(0) if a.ndim == 1 else a)._op("matmul", b.unsqueeze(1) if b.ndim == 1 else b)
        out = out.squeeze(-2) if a.ndim == 1 else out
        return out.squeeze(-1) if b.ndim == 1 else out

    def __rmatmul__(self, other: Any) -> Tensor:
        b, a = common(self, other)
        return a @ b

    # Reductions

    def _axis(self, axis: int) -> int:
        return normalize_axis_index(axis, self.ndim)

    def _axes(self, axis: Axes, dim: Axes = None) -> tuple[int, ...]:
        axis = axis if dim is None else dim
        return tuple(range(self.ndim) if axis is None else sorted(normalize_axis_tuple(axis, self.ndim)))

    def _count(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def _reduce(self, name: str, axes: tuple[int, ...], keep: bool) -> Tensor:
        if not axes and name != "variance":  # torch would take no axes to mean all
            return self._unchanged()
        out = self._op(name, axes=axes)
        return out if keep else out.squeeze(axes)

    def sum(self, axis: Axes = None, keepdims: bool = False, *, dim: Axes = None, keepdim: bool = False) -> Tensor:
        x = self if self.dtype.kind == "f" else self.to(np.int64)
        return x._reduce("sum", self._axes(axis, dim), keepdims or keepdim)

    def mean(self, axis: Axes = None, keepdims: bool = False, *, dim: Axes = None, keepdim: bool = False) -> Tensor:
        x, axes = self.to_float(), self._axes(axis, dim)
        return x.sum(axes, keepdims or keepdim) / self._count(axes) if axes else x._unchanged()

    def max(self, axis: Axes = None, keepdims: bool = False, *, dim: Axes = None, keepdim: bool = False) -> Tensor:
        """The largest values only, as in NumPy. Ties share the gradient evenly."""
        return self._reduce("max", self._axes(axis, dim), keepdims or keepdim)

    def min(self, axis: Axes = None, keepdims: bool = False, *, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return (-self._mirrored().max(axis, keepdims, dim=dim, keepdim=keepdim)).to(self.dtype)

    def var(
        self, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0, dim: Axes = None, keepdim: bool = False
    ) -> Tensor:
        """Divides by n - ddof. The default is NumPy's; torch's is ddof=1."""
        axes = self._axes(axis, dim)
        if ddof and ddof >= self._count(axes):
            raise ValueError(f"ddof={ddof} needs more than {ddof} values, but there are {self._count(axes)}")
        out = self.to_float()._reduce("variance", axes, keepdims or keepdim)
        return out * (self._count(axes) / (self._count(axes) - ddof)) if ddof else out

    def std(
        self, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0, dim: Axes = None, keepdim: bool = False
    ) -> Tensor:
        """Where the values are all equal the gradient is 0, as in torch."""
        variance = self.var(axis, keepdims, ddof=ddof, dim=dim, keepdim=keepdim)
        flat = variance == 0
        return variance.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)

    def logsumexp(
        self, axis: Axes = None, keepdims: bool = False, *, dim: Axes = None, keepdim: bool = False
    ) -> Tensor:
        axes = self._axes(axis, dim)
        top = self.detach().to_float().max(axes, keepdims=True)
        top = top.masked_fill(~top.isfinite(), 0)
        out = (self - top).exp().sum(axes, keepdims=True).log() + top
        return out if keepdims or keepdim else out.squeeze(axes)

    def argmax(self, axis: int | None = None, *, dim: int | None = None) -> Tensor:
        axis = axis if dim is None else dim
        return self.reshape(-1).argmax(0) if axis is None else self._op("argmax", axis=self._axis(axis)).squeeze(axis)

    def log_softmax(self, axis: int = -1, *, dim: int | None = None) -> Tensor:
        return self.to_float()._op("log_softmax", axis=self._axis(axis if dim is None else dim))

    def softmax(self, axis: int = -1, *, dim: int | None = None) -> Tensor:
        return self.log_softmax(axis, dim=dim).exp()

    # Shapes

    def reshape(self, *shape: Any) -> Tensor:
        resolved = np.broadcast_to(False, self.shape).reshape(_sizes(shape)).shape
        return self._unchanged() if resolved == self.shape else self._op("reshape", shape=resolved)

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        if self.ndim == 0:
            return self.reshape(1)
        start, end = self._axis(start_dim), self._axis(end_dim) + 1
        if start >= end:
            raise ValueError(f"cannot flatten shape {self.shape} from axis {start_dim} to axis {end_dim}")
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:end]), *self.shape[end:])

    def squeeze(self, axis: Axes = None, *, dim: Axes = None) -> Tensor:
        axes = self._axes(axis, dim)
        return self.reshape([size for index, size in enumerate(self.shape) if size != 1 or index not in axes])

    def unsqueeze(self, axis: int) -> Tensor:
        axis = normalize_axis_index(axis, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def permute(self, *axes: Any) -> Tensor:
        order = normalize_axis_tuple(_sizes(axes), self.ndim)
        return self._unchanged() if order == tuple(range(self.ndim)) else self._op("transpose", axes=order)

    def transpose(self, *axes: Any) -> Tensor:
        """Two separate axes are swapped, as in torch. Otherwise as in NumPy: a whole order, or none to reverse."""
        if len(axes) == 2:
            return self.swapaxes(*axes)
        return self.permute(*axes) if axes else self.permute(range(self.ndim)[::-1])

    def swapaxes(self, first: int, second: int) -> Tensor:
        order, first, second = list(range(self.ndim)), self._axis(first), self._axis(second)
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def broadcast_to(self, *shape: Any) -> Tensor:
        return self._op("broadcast", shape=_sizes(shape))

    def chunk(self, chunks: int, axis: int = 0, *, dim: int | None = None) -> list[Tensor]:
        """Parts of equal size, the last perhaps smaller."""
        axis = self._axis(axis if dim is None else dim)
        if chunks < 1 or not self.shape[axis]:
            raise ValueError(f"cannot cut an axis of {self.shape[axis]} into {chunks} chunks")
        size, before = math.ceil(self.shape[axis] / chunks), (slice(None),) * axis
        return [self[*before, start : start + size] for start in range(0, self.shape[axis], size)]

    def gather(self, axis: int, index: Any) -> Tensor:
        """Picks along one axis by an index whose other axes equal this Tensor's."""
        axis, index = self._axis(axis), as_tensor(index)
        if index.ndim != self.ndim or any(index.shape[i] != self.shape[i] for i in range(self.ndim) if i != axis):
            raise ValueError(f"cannot gather along axis {axis} of shape {self.shape} by an index of {index.shape}")
        return self._op("gather", index._as_index(self.shape[axis]), axis=axis)

    def _as_index(self, size: int, lowest: int = 0) -> Tensor:
        if self.dtype.kind not in "iu":
            raise IndexError(f"an index must hold whole numbers, not {self.dtype}")
        if self.size and (self._data.min() < lowest or self._data.max() >= size):
            raise IndexError(f"indices from {self._data.min()} to {self._data.max()} do not fit an axis of {size}")
        return self.to(np.int64)


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    if not isinstance(value, Tensor):
        return Tensor(value, dtype=dtype)
    return value if dtype is None else value.to(dtype)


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
    return [as_tensor(each, dtype) for each in operands]


def where(condition: Any, x: Any, y: Any) -> Tensor:
    """x where the condition holds, y elsewhere."""
    return as_tensor(condition).to(bool)._op("where", *common(x, y))


def maximum(x: Any, y: Any) -> Tensor:
    """The larger of each pair. A tie splits the gradient evenly."""
    return apply(PRIMITIVES["maximum"], *common(x, y))


def minimum(x: Any, y: Any) -> Tensor:
    """The smaller of each pair. A tie splits the gradient evenly."""
    first, second = common(x, y)
    return (-maximum(first._mirrored(), second._mirrored())).to(first.dtype)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """A logarithm serves only a positive base, so the sign and a base of zero are put in afterwards."""
    zero = base == 0
    size = (base.abs().masked_fill(zero, 1).log() * exponent).exp()
    half = exponent.detach().abs().clip(max=2**30) / 2
    rest = half - half.to(np.int64)
    of_negative = where(rest == 0.5, -size, size.masked_fill(rest != 0, math.nan))
    of_zero = where(exponent == 1, base, (exponent == 0).to(base.dtype)).masked_fill(exponent < 0, math.inf)
    return where(zero, of_zero, where(base < 0, of_negative, size))


def concat(tensors: Sequence[Any], axis: int = 0, *, dim: int | None = None) -> Tensor:
    first, *rest = common(*tensors)
    return first._op("concat", *rest, axis=first._axis(axis if dim is None else dim))


def stack(tensors: Sequence[Any], axis: int = 0, *, dim: int | None = None) -> Tensor:
    axis = axis if dim is None else dim
    return concat([each.unsqueeze(axis) for each in common(*tensors)], axis)
