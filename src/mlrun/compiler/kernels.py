"""A fused loop as a Kernel: nested loops over strided memory, with no trace of shapes, views or names."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrun.compiler.functions import FUNCTIONS
from mlrun.compiler.fusion import REDUCTIONS, Loop
from mlrun.compiler.values import Affine, Shape, Value, compose, identity

STORES = ("store", "accumulate")


class Term(NamedTuple):
    """One instruction, for one element. The ops are those of Values, with load, store and accumulate for memory.

    A load with an argument, or a store with two, is moved on by that index times `attr` elements.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()  # positions of earlier Terms
    attr: Any = None
    operand: int | None = None  # which memory
    strides: Shape = ()  # along each axis, of that memory or of an iota

    @property
    def moved_by(self) -> int | None:
        return self.args[-1] if self.operand is not None and len(self.args) > (self.op in STORES) else None


class Kernel(NamedTuple):
    sizes: Shape  # of the axes, the outermost first
    kept: int  # how many of them are the result's. The others are reduced
    terms: tuple[Term, ...]

    @property
    def reduction(self) -> int | None:
        return next((place for place, term in enumerate(self.terms) if term.op in REDUCTIONS), None)

    @property
    def reduced_terms(self) -> set[int]:
        """Those that are computed inside the reduction."""
        inner = set() if self.reduction is None else set(self.terms[self.reduction].args)
        for place in reversed(range(len(self.terms))):
            inner.update(self.terms[place].args if place in inner else ())
        return inner

    @property
    def length(self) -> int:
        """Of the reduction."""
        return math.prod(self.sizes[self.kept :])

    def dependence(self) -> list[frozenset[int]]:
        """For each Term, the axes along which it varies."""
        axes: list[frozenset[int]] = []
        for term in self.terms:
            own = frozenset(axis for axis, stride in enumerate(term.strides) if stride).union(
                *(axes[each] for each in term.args)
            )
            axes.append(own.intersection(range(self.kept)) if term.op in REDUCTIONS else own)
        return axes


Operand = tuple[Value, int]  # an array or a stored Value, and an offset in bytes


def to_kernel(loop: Loop, stored: set[Value]) -> tuple[Kernel, list[Operand]]:
    builder = _Builder(loop, stored)
    return _simplified(builder.sizes, builder.kept, list(builder.terms)), list(builder.operands)


class _Builder:
    """An index is an Affine from the kernel's axes to those of a Value."""

    def __init__(self, loop: Loop, stored: set[Value]) -> None:
        shape, reduction = loop.writes[0].target.shape, loop.reduction
        self._stored, self._own = stored, {write.target for write in loop.writes if write.target is write.value}
        self.kept = len(shape)
        self.sizes = shape + (tuple(reduction.args[0].shape[axis] for axis in reduction.attr) if reduction else ())
        self.terms, self.operands = dict[Term, int](), dict[Operand, int]()
        self._known: dict[tuple[Value, Affine], int] = {}
        self._axes = identity(self.sizes)
        index = self._axes[: self.kept]
        values = [self._term(write.value, index) for write in loop.writes]
        for write, value in zip(loop.writes, values, strict=True):
            moved, step = ((self._term(write.moved[0], index),), write.moved[1]) if write.moved else ((), None)
            self._access("accumulate" if write.add else "store", write.target, index, (value, *moved), step)

    def _term(self, value: Value, index: Affine) -> int:
        if (value, index) not in self._known:
            self._known[value, index] = self._compute(value, index)
        return self._known[value, index]

    def _compute(self, value: Value, index: Affine) -> int:
        op, args = value.op, value.args
        if value.in_memory or (value in self._stored and value not in self._own):
            return self._access("load", value, index)
        if op == "view":
            return self._term(args[0], compose(value.attr, index, len(self.sizes)))
        if op == "iota":
            first, *strides = index[value.attr]
            return self._add(Term(op, value.dtype, attr=first, strides=tuple(strides)))
        if op == "lookup":
            return self._access("load", args[0], index, (self._term(args[1], index),), value.attr)
        if op in FUNCTIONS or op == "copy":
            argument = self._term(args[0], index)  # first, so that nested functions do not deepen the recursion
            return argument if op == "copy" else self._term(FUNCTIONS[op](*args), index)
        if op in REDUCTIONS:
            reduced = dict(zip(value.attr, self._axes[self.kept :], strict=True))
            index = tuple(reduced.get(axis, row) for axis, row in enumerate(index))
        sources = tuple(self._term(each, index) for each in args)
        return self._add(Term(op, value.dtype, sources, value.attr if op == "fill" else None))

    def _access(self, op: str, value: Value, index: Affine, args: tuple[int, ...] = (), step: Any = None) -> int:
        root, start = (value.args[0], value.attr) if value.op == "alias" else (value, 0)
        ((offset, *strides),) = compose(((start, *value.strides),), index, len(self.sizes))
        _require_within(root, value.dtype, offset, strides, self.sizes)
        operand = self.operands.setdefault((root, offset * np.dtype(value.dtype).itemsize), len(self.operands))
        return self._add(Term(op, value.dtype, args, step, operand, tuple(strides)))

    def _add(self, term: Term) -> int:
        return self.terms.setdefault(term, len(self.terms))


def _require_within(root: Value, dtype: str, offset: int, strides: Sequence[int], sizes: Shape) -> None:
    """Native code checks no bounds, so a mistake in a rule must end here. `rules.inside` checks indices in the data."""
    reaches = [stride * (size - 1) for stride, size in zip(strides, sizes, strict=True)]
    first, last = (offset + sum(end(0, reach) for reach in reaches) for end in (min, max))
    if first < 0 or (last + 1) * np.dtype(dtype).itemsize > root.size * np.dtype(root.dtype).itemsize:
        raise ValueError(f"a kernel would reach elements {first} to {last} of {root.shape}. Set engine.compile=false")


def _simplified(sizes: Shape, kept: int, terms: Sequence[Term]) -> Kernel:
    """With the axes in the order of the result's memory, and those that run on from one another joined."""
    strided, result = [term.strides for term in terms if term.strides], terms[-1].strides
    outer = sorted(range(kept), key=lambda axis: -(abs(result[axis]) or math.inf))
    joined: list[tuple[int, int]] = []  # a size, and the axis whose strides it has
    for axis in (axis for axis in (*outer, *range(kept, len(sizes))) if sizes[axis] > 1):
        size = sizes[axis]
        is_alike = joined and (joined[-1][1] < kept) == (axis < kept)
        if is_alike and all(strides[joined[-1][1]] == strides[axis] * size for strides in strided):
            size *= joined.pop()[0]
        joined.append((size, axis))
    terms = [
        term._replace(strides=tuple(term.strides[a] for _, a in joined)) if term.strides else term for term in terms
    ]
    return Kernel(tuple(size for size, _ in joined), sum(axis < kept for _, axis in joined), tuple(terms))
