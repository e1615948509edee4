"""The compiler's own small language: arrays that are described but not computed.

Every primitive comes down to arithmetic on elements, affine views, sums and maxima, and reads and writes by index.
Equal descriptions are one Value, so a derivative that repeats a part of its forward pass costs nothing.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Shape = tuple[int, ...]
# For each axis of a source: the first index, and then how far a step along each axis of the view moves it.
Affine = tuple[tuple[int, ...], ...]

COMPARISONS = ("equal", "less", "less_equal")
# A longer sum is taken in parts, which rounds less, stays in the cache and gives each thread a share.
_LONG_SUM, _PART, _PARTIAL_RESULTS = 1024, 256, 2**17

_serials = itertools.count()
_made: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()


@dataclass(eq=False, repr=False)
class Value:
    """`op` acts on each element of `args`, which have this shape, unless it is one of these:

    array    memory that the host gives; `attr` is its name, or a Constant
    alias    the memory of args[0], from the element `attr` on
    placed   memory that is made by writing pieces of it; `attr` is a Placing
    fill     one number, `attr`, everywhere
    iota     the position along the axis `attr`
    view     args[0] at the indices that the Affine `attr` gives
    sum      over the axes `attr`, which stay with size 1; and likewise max
    lookup   the memory of args[0], moved on by args[1] times `attr` elements
    """

    op: str
    shape: Shape
    dtype: str
    args: tuple[Value, ...]
    attr: Any
    strides: Shape  # in elements: those that it has in memory, or would have if it were stored
    serial: int = field(default_factory=_serials.__next__)  # larger than those of `args`

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_memory(self) -> bool:
        return self.op in ("array", "alias", "placed")

    @property
    def order(self) -> Shape:
        """The axes, from the outermost in memory to the innermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    @property
    def repeats(self) -> bool:
        """Whether it is the same all along some axis."""
        return any(size > 1 and not stride for size, stride in zip(self.shape, self.strides, strict=True))

    def __add__(self, other: Any) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Any) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Any) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __lt__(self, other: Any) -> Value:
        return apply("less", self, other)

    def __gt__(self, other: Any) -> Value:
        return apply("less", other, self)

    def __and__(self, other: Any) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Any) -> Value:
        return apply("or", self, other)

    def __invert__(self) -> Value:
        return apply("not", self)

    def equals(self, other: Any) -> Value:
        return apply("equal", self, other)

    def to(self, dtype: str) -> Value:
        return self if dtype == self.dtype else apply("cast", self, dtype=dtype)

    def view(self, shape: Shape, affine: Affine) -> Value:
        affine = tuple(
            (first, *(step if size > 1 else 0 for step, size in zip(steps, shape, strict=True)))
            for first, *steps in affine
        )
        if shape == self.shape and affine == identity(shape):
            return self
        if self.op == "fill":
            return fill(shape, self.dtype, self.attr)
        if self.op == "view":
            return self.args[0].view(shape, compose(self.attr, affine, len(shape)))
        ((offset, *strides),) = compose(((0, *self.strides),), affine, len(shape))
        if self.in_memory:
            return self._alias(shape, offset, tuple(strides))
        return _make("view", shape, self.dtype, (self,), affine, tuple(strides))

    def at(self, sizes: Mapping[Any, int], *indices: Any) -> Value:
        """A view with the named axes `sizes`. An index is a name, or steps by name, with any start under ""."""
        return self.view(tuple(sizes.values()), affine_map(sizes, indices))

    def transpose(self, axes: Sequence[int]) -> Value:
        return self.at({axis: self.shape[axis] for axis in axes}, *range(len(axes)))

    def broadcast(self, shape: Shape) -> Value:
        if shape == self.shape:
            return self
        return self.at(dict(enumerate(shape)), *(
            axis if size > 1 else {} for axis, size in enumerate(self.shape, len(shape) - len(self.shape))
        ))  # fmt: skip

    def reshape(self, *shape: int) -> Value:
        """Splitting an axis is a view. Joining axes needs them side by side in memory."""
        indices, axes = [], list(range(len(shape)))
        for size in self.shape:
            steps = {}
            while size > 1 and size % shape[axes[0]] == 0:
                size //= shape[axes[0]]
                steps[axes.pop(0)] = size
            if size > 1:
                return self.stored(range(len(self.shape)))._alias(shape, 0, dense(shape))
            indices.append(steps)
        return self.at(dict(enumerate(shape)), *indices)

    def stored(self, order: Iterable[int] | None = None) -> Value:
        """In memory: as it lies, or densely with its axes in this order."""
        if self.op in ("fill", "iota"):
            return self.copy(dense(self.shape, order))
        strides = self.strides if order is None else dense(self.shape, order)
        if strides != self.strides:
            return self.copy(strides)
        if self.op == "view":
            return self.args[0].stored().view(self.shape, self.attr)
        return self if self.in_memory else self._alias(self.shape, 0, strides)

    def copy(self, strides: Shape) -> Value:
        return _make("copy", self.shape, self.dtype, (self,), None, strides).stored()

    def reinterpreted(self, dtype: str, size: int) -> Value:
        """The first bytes of its elements in C's order, as a vector of another type."""
        memory = self.copy(dense(self.shape))
        return _make("alias", (size,), dtype, memory.args, 0, dense((size,)))

    def sum(self, axes: Iterable[int]) -> Value:
        return self._reduce("sum", axes)

    def max(self, axes: Iterable[int]) -> Value:
        return self._reduce("max", axes)

    def mean(self, axes: Sequence[int]) -> Value:
        return self.sum(axes) / math.prod(self.shape[axis] for axis in axes)

    def _alias(self, shape: Shape, offset: int, strides: Shape) -> Value:
        root, start = (self.args[0], self.attr) if self.op == "alias" else (self, 0)
        return _make("alias", shape, self.dtype, (root,), start + offset, strides)

    def _reduce(self, op: str, axes: Iterable[int]) -> Value:
        chosen = set(axes)
        axes = tuple(axis for axis in _layout((self,)) if axis in chosen and self.shape[axis] > 1)
        if not axes:
            return self
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        length, outer = self.size // math.prod(shape), self.shape[axes[0]]
        most = min(length // _PART, _PARTIAL_RESULTS // math.prod(shape)) if length >= _LONG_SUM else 1
        parts = largest_divisor(outer, most)
        if parts == 1:
            return _make(op, shape, self.dtype, (self,), axes, dense(shape, _layout((self,))))
        sizes: dict[Any, int] = {"part": parts}
        sizes |= {**dict(enumerate(self.shape)), axes[0]: outer // parts}
        indices = ({axis: 1, "part": outer // parts} if axis == axes[0] else axis for axis in range(len(shape)))
        strides = dense((parts, *shape), (0, *(axis + 1 for axis in _layout((self,)))))
        inner = tuple(axis + 1 for axis in axes)
        partial = _make(op, (parts, *shape), self.dtype, (self.at(sizes, *indices),), inner, strides)
        return partial._reduce(op, (0,)).reshape(*shape)


@dataclass(frozen=True)
class Placing:
    """How the `args` of a placed Value are written into it."""

    places: tuple[Affine, ...]  # of each piece
    background: float | None  # what it holds before, unless the pieces cover it
    add: bool  # where pieces overlap
    indexed: int | None = None  # an axis along which the one piece moves on by args[1]


def array(name: Any, shape: Shape, dtype: str, order: Iterable[int] | None = None) -> Value:
    return Value("array", shape, dtype, (), name, dense(shape, order))


def fill(shape: Shape, dtype: str, number: Any) -> Value:
    # As bytes, since 0.0 equals -0.0 and NaN equals nothing.
    raw = number if isinstance(number, bytes) else np.array(number, dtype).tobytes()
    return _make("fill", shape, dtype, (), raw, (0,) * len(shape))


def iota(shape: Shape, axis: int) -> Value:
    return _make("iota", shape, "int64", (), axis, (0,) * len(shape))


def apply(op: str, *operands: Any, dtype: str | None = None) -> Value:
    """An op on each element, with broadcasting. Plain numbers take the dtype of the last Value."""
    values = [each for each in operands if isinstance(each, Value)]
    shapes = {each.shape for each in values}
    shape = values[0].shape if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    like = values[-1].dtype
    args = tuple(each.broadcast(shape) if isinstance(each, Value) else fill(shape, like, each) for each in operands)
    return _make(op, shape, dtype or ("bool" if op in COMPARISONS else like), args, None, dense(shape, _layout(args)))


def where(condition: Value, x: Any, y: Any) -> Value:
    return apply("where", condition, x, y)


def lookup(table: Value, index: Value, stride: int) -> Value:
    """`table` is in memory, and shows the entries that an index of 0 would pick."""
    return _make("lookup", table.shape, table.dtype, (table, index), stride, dense(table.shape))


def placed(shape: Shape, order: Iterable[int], args: Sequence[Value], placing: Placing) -> Value:
    return _make("placed", shape, args[0].dtype, tuple(args), placing, dense(shape, order))


def affine_map(sizes: Mapping[Any, int], indices: Iterable[Any]) -> Affine:
    """From named axes, as `Value.at` takes them."""
    steps = (index if isinstance(index, dict) else {index: 1} for index in indices)
    return tuple(tuple(each.get(name, 0) for name in ("", *sizes)) for each in steps)


def identity(shape: Shape) -> Affine:
    axes = range(len(shape))
    return tuple((0, *(int(axis == other and shape[axis] > 1) for other in axes)) for axis in axes)


def compose(outer: Affine, inner: Affine, axes: int) -> Affine:
    """`outer` of the indices that `inner` gives. `axes` is how many `inner` takes."""
    rows = []
    for first, *steps in outer:
        row = [first] + [0] * axes
        for step, moves in zip(steps, inner, strict=True):
            if step:
                row = [total + step * move for total, move in zip(row, moves, strict=True)]
        rows.append(tuple(row))
    return tuple(rows)


def dense(shape: Shape, order: Iterable[int] | None = None) -> Shape:
    """The strides of an array without gaps. An axis of size 1 has stride 0."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else list(order)):
        strides[axis] = step if shape[axis] > 1 else 0
        step *= shape[axis]
    return tuple(strides)


def largest_divisor(number: int, most: int) -> int:
    return next((each for each in range(min(number, most), 1, -1) if number % each == 0), 1)


def _layout(args: Sequence[Value]) -> Shape:
    """A result lies as its first whole operand does, so images stay channels-last."""
    return next((each.order for each in args if not each.repeats), tuple(range(len(args[0].shape))))


def _make(op: str, shape: Shape, dtype: str, args: tuple[Value, ...], attr: Any, strides: Shape) -> Value:
    key = op, shape, dtype, tuple(each.serial for each in args), attr, strides
    return _made.get(key) or _made.setdefault(key, Value(op, shape, dtype, args, attr, strides))
