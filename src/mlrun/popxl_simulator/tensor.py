"""Symbolic tensors and their operators."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, NewType, Sequence, Tuple

import numpy as np

from . import dtypes
from .read_only import ReadOnly

if TYPE_CHECKING:
    from .graph import Graph, Op
    from .grouping import ReplicaGrouping
    from .ir import Ir
    from .remote import RemoteBuffer

Shape = Tuple[int, ...]


def _op(name: str) -> Callable[..., Tensor]:
    from ._install import OPS  # the ops are built on Tensor

    return OPS[name]


def _operators(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """A binary op as a method and as its reflection. A host operand takes the tensor's type."""
    return (
        lambda self, other: _op(name)(self, self._ensure_tensor(other)),
        lambda self, other: _op(name)(self._ensure_tensor(other), self),
    )


def _constant(data: Any, dtype: dtypes.dtype | None = None) -> Tensor:
    from .sources import constant

    return constant(data, dtype)


class TensorSpec(Mapping[str, Any]):
    def __init__(self, shape: Shape, dtype: dtypes.dtype, meta_shape: Shape = ()) -> None:
        self.shape, self.dtype, self.meta_shape = shape, dtype, meta_shape

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_tuple(self) -> tuple[Shape, dtypes.dtype, Shape]:
        return self.shape, self.dtype, self.meta_shape

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __hash__(self) -> int:
        return hash(self.to_tuple())

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, meta_shape={self.meta_shape})"


class Tensor(ReadOnly):
    ir: Ir
    scope: str
    name: str
    id: str
    shape: Shape
    rank: int
    nelms: int
    dtype: dtypes.dtype
    _graph: Graph
    _meta_shape: Shape
    # The full shape of the tensor that this is a shard of. Unlike meta_shape, comparisons and reshapes keep it.
    _shard_of: Shape
    # An alias lives in the storage of `_root`: all of it, or the flat positions in `_region`.
    _root: Tensor
    _region: np.ndarray | None = None
    _producer: Op | None = None
    # All elements are equal, so it can meet a shard whatever order the compiler picks.
    _uniform = False

    def __init__(self) -> None:
        raise RuntimeError("A popxl.Tensor cannot be constructed. Use an op, popxl.variable or popxl.constant.")

    @classmethod
    def _create(
        cls, graph: Graph, name: str | None, shape: Iterable[int], dtype: dtypes.dtype, meta_shape: Iterable[int] = ()
    ) -> Any:
        if not isinstance(dtype, dtypes.dtype):
            raise TypeError(f"Expected a popxl dtype such as popxl.float32, not {dtype!r}.")
        tensor = object.__new__(cls)
        tensor.shape, tensor.dtype, tensor._root = tuple(map(int, shape)), dtype, tensor
        tensor.rank, tensor.nelms = len(tensor.shape), math.prod(tensor.shape)
        tensor._meta_shape = tensor._shard_of = tuple(map(int, meta_shape))
        graph._register(tensor, name)
        return tensor

    def _ensure_tensor(self, value: Any, dtype: dtypes.dtype | None = None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        made = _constant(value, dtype or self.dtype)
        if made.nelms == 0:
            raise ValueError(f"The operand {value!r} has no elements.")
        return made

    @property
    def meta_shape(self) -> Shape:
        return self._meta_shape

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype, self._meta_shape)

    def strides(self, shape: Sequence[int] | None = None) -> tuple[int, ...]:
        """In bytes."""
        sizes = self.shape if shape is None else shape
        return tuple(math.prod(sizes[axis + 1 :]) * self.dtype._numpy.itemsize for axis in range(len(sizes)))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def T_(self) -> Tensor:
        return self.transpose_()

    def transpose(self, permutation: Sequence[int] | None = None) -> Tensor:
        return _op("transpose")(self, permutation)

    def transpose_(self, permutation: Sequence[int] | None = None) -> Tensor:
        return _op("transpose_")(self, permutation)

    def reshape(self, shape: Sequence[int]) -> Tensor:
        return _op("reshape")(self, shape)

    def reshape_(self, shape: Sequence[int]) -> Tensor:
        return _op("reshape_")(self, shape)

    def flatten(self) -> Tensor:
        return _op("flatten")(self)

    def flatten_(self) -> Tensor:
        return _op("flatten_")(self)

    def diag(self) -> Tensor:
        if self.rank != 2:
            raise ValueError(f"diag needs a matrix, not {self}.")
        return self.flatten()[:: self.shape[1] + 1]

    def detach(self) -> Tensor:
        return _op("detach")(self)

    def detach_(self) -> Tensor:
        return _op("detach_")(self)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __mod__, __rmod__ = _operators("fmod")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("logical_and")
    __or__, __ror__ = _operators("logical_or")

    def __iadd__(self, other: Any) -> Tensor:
        _op("add_")(self, self._ensure_tensor(other))
        return self

    def __pow__(self, other: Any) -> Tensor:
        return _op("pow")(self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return _op("pow")(_constant(other), self)

    def __neg__(self) -> Tensor:
        return _op("negate")(self)

    def __invert__(self) -> Tensor:
        return _op("logical_not")(self)

    def __getitem__(self, key: Any) -> Tensor:
        keys = key if isinstance(key, tuple) else (key,)
        if not isinstance(key, bool) and all(isinstance(part, (int, slice)) for part in keys):
            return self._sliced(keys)
        if not isinstance(key, (str, tuple)) and isinstance(key, (Tensor, Iterable)):
            index = key if isinstance(key, Tensor) else _constant(key)
            if index.dtype.is_int:
                return _op("gather")(self, index)
            if index.dtype is dtypes.boolean:
                return _op("where")(index, self, _constant(0, self.dtype))
        raise TypeError(f"An index must be ints and slices, or one integer or boolean tensor, not {key!r}.")

    def _sliced(self, keys: Sequence[int | slice]) -> Tensor:
        # Index -1 becomes the empty slice -1:0, as it does in the SDK.
        ranges = [part if isinstance(part, slice) else slice(part, part + 1) for part in keys]
        steps = [1 if part.step is None else part.step for part in ranges]
        starts, stops = [part.start for part in ranges], [part.stop for part in ranges]
        result = _op("slice")(self, starts, stops, [int(np.sign(step)) for step in steps])
        if any(abs(step) > 1 for step in steps):
            result = _op("subsample")(result, [abs(step) for step in steps])
        dropped = [axis for axis, part in enumerate(keys) if isinstance(part, int)]
        return _op("squeeze")(result, dropped) if dropped else result

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError("A scalar tensor has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype} {self.shape}]"

    __iter__ = None
    __contains__ = None
    __array_ufunc__ = None


class Constant(Tensor):
    _data: np.ndarray


class Variable(Tensor):
    replica_grouping: ReplicaGrouping
    retrieval_mode: str
    shape_on_host: Shape
    shape_on_replica: Shape
    # The host's copy, in shape_on_host.
    _data: np.ndarray
    _remote: tuple[RemoteBuffer, int] | None = None
    _sharded = False


TensorByRef = NewType("TensorByRef", Tensor)
