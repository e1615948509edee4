"""A tiled Kernel as an LLVM function. The vectors are written out here, so LLVM has only to pick instructions.

The function takes a table, the number of a step, and a range of the shared loops' passes. For each operand the table
holds an address and how many bytes each step moves it on.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlrun.compiler.instructions import Function, Register, literal, vector
from mlrun.compiler.kernels import STORES, Kernel, Term
from mlrun.compiler.tiling import Tiling

# Rounding grows with the length of a chain of additions, so a longer one is summed in blocks that each start from 0.
_LONGEST_CHAIN, _BLOCK = 2048, 256

Counters = Mapping[int, Register]  # by axis: where the tile begins


class _Position(NamedTuple):
    """One register of a tile."""

    offsets: tuple[int, ...]  # along each axis, from the counters
    used: int  # lanes, which at the end of an axis are fewer than all


def function_body(kernel: Kernel, tiling: Tiling) -> str:
    return "\n".join(_Writer(kernel, tiling).lines)


def _whole(number: int) -> Register:
    return Register(str(number), "int64")


class _Writer(Function):
    def __init__(self, kernel: Kernel, tiling: Tiling) -> None:
        super().__init__()
        self._kernel, self._tiling, self._varies = kernel, tiling, kernel.dependence()
        self._known: dict[Any, Register] = {}  # what the present block has computed
        operands = sorted({term.operand for term in kernel.terms if term.operand is not None})
        self._operands = [self._operand(number) for number in operands]
        self.loop("%begin", "%end", lambda counter, _: self._shared_pass(counter))
        self.lines.append("ret void")

    def _operand(self, number: int) -> Register:
        places = (self.moved(Register("%table", "ptr"), "int64", _whole(2 * number + each)) for each in (0, 1))
        address, stride = (self.load(place, dtype, ()) for place, dtype in zip(places, ("ptr", "int64"), strict=True))
        return self.moved(address, "uint8", self.apply("mul", stride, Register("%step", "int64")))

    def _passes(self, axis: int) -> int:
        return -(-self._kernel.sizes[axis] // self._tiling.tile[axis])

    def _shared_pass(self, number: Register) -> list[Register]:
        order, shared, numbers = self._tiling.order, self._tiling.shared, {}
        for axis in reversed(order[1:shared]):
            numbers[axis] = self.emit(f"urem {number}, {self._passes(axis)}", "int64")
            number = self.emit(f"udiv {number}, {self._passes(axis)}", "int64")
        return self._nest(order[shared:], numbers | ({order[0]: number} if shared else {}))

    def _nest(self, axes: Sequence[int], numbers: dict[int, Register]) -> list[Register]:
        """The loops over the tiles. `numbers` says which tile it is along each axis outside them."""
        if not axes:
            self._fit(numbers, ())
        elif self._passes(axes[0]) == 1:
            self._nest(axes[1:], numbers | {axes[0]: _whole(0)})
        else:
            self.loop("0", str(self._passes(axes[0])), lambda each, _: self._nest(axes[1:], numbers | {axes[0]: each}))
        return []

    def _fit(self, numbers: dict[int, Register], extents: tuple[int, ...]) -> None:
        """Gives the shorter tile at the end of an axis code of its own."""
        axis, tile = len(extents), self._tiling.tile
        if axis == len(tile):
            self._tile({axis: self.apply("mul", each, _whole(tile[axis])) for axis, each in numbers.items()}, extents)
            return
        full, rest = divmod(self._kernel.sizes[axis], tile[axis])
        if full and rest:
            is_full = self.apply("less", numbers[axis], _whole(full))
            self.branch(is_full, *(partial(self._fit, numbers, (*extents, each)) for each in (tile[axis], rest)))
        else:
            self._fit(numbers, (*extents, rest or tile[axis]))

    def _tile(self, counters: Counters, extents: tuple[int, ...]) -> None:
        kernel, axis, lanes = self._kernel, self._tiling.axis, self._tiling.lanes
        starts = [range(0, extent, lanes if each == axis else 1) for each, extent in enumerate(extents)]
        positions = [
            _Position(offsets, 0 if axis is None or axis >= kernel.kept else min(lanes, extents[axis] - offsets[axis]))
            for offsets in itertools.product(*starts, *[[0]] * (len(kernel.sizes) - kernel.kept))
        ]
        results = {} if kernel.reduction is None else self._reduce(kernel.reduction, counters, positions)
        self._known = results
        stores = [term for term in kernel.terms if term.op in STORES]
        for position in positions:
            values = [self._value(term.args[0], counters, position) for term in stores]
            for term, value in zip(stores, values, strict=True):
                pointer, mask = self._address(term, counters, position)
                if term.op == "accumulate":
                    value = self.apply("add", self.load(pointer, term.dtype, mask), value)
                self.store(pointer, value, mask)

    def _reduce(self, place: int, counters: Counters, positions: list[_Position]) -> dict[Any, Register]:
        term, axis, lanes = self._kernel.terms[place], self._tiling.axis, self._tiling.lanes
        lowest = -math.inf if term.dtype[0] == "f" else np.iinfo(term.dtype).min if term.dtype[0] == "i" else 0
        start = self.widened(literal(0 if term.op == "sum" else lowest, term.dtype), 0 if axis is None else lanes)
        totals = self._reduce_along(self._kernel.kept, term, counters, positions, [start] * len(positions))
        if axis is not None and axis >= self._kernel.kept:
            totals = [self._across_lanes(term, total) for total in totals]
        return {self._key(place, position): total for position, total in zip(positions, totals, strict=True)}

    def _reduce_along(
        self, axis: int, term: Term, counters: Counters, positions: list[_Position], totals: list[Register]
    ) -> list[Register]:
        if axis == len(self._kernel.sizes):
            self._known = {}
            return [self._take_in(term, counters, *pair) for pair in zip(positions, totals, strict=True)]
        width = self._tiling.lanes if axis == self._tiling.axis else 1
        full, rest = divmod(self._kernel.sizes[axis], width)

        def inner(start: Register, totals: list[Register], used: int) -> list[Register]:
            each = [one._replace(used=used) for one in positions] if axis == self._tiling.axis else positions
            return self._reduce_along(axis + 1, term, {**counters, axis: start}, each, totals)

        def passes(start: str, stop: str, totals: list[Register]) -> list[Register]:
            return self.loop(start, stop, lambda n, t: inner(self.apply("mul", n, _whole(width)), t, width), totals)

        def block(number: Register, totals: list[Register]) -> list[Register]:
            start = self.apply("mul", number, _whole(span))
            stop = self.apply("add", start, _whole(span))
            stop = self.apply("where", self.apply("less", stop, _whole(full)), stop, _whole(full))
            zeros = [self.widened(literal(0, term.dtype), total.lanes) for total in totals]
            return [self.apply("add", *pair) for pair in zip(totals, passes(start.name, stop.name, zeros), strict=True)]

        each_pass = math.prod(self._kernel.sizes[axis + 1 :])
        span = max(1, max(_BLOCK, math.isqrt(full * each_pass)) // each_pass)
        if term.op == "sum" and full > 1 and full * each_pass > _LONGEST_CHAIN:
            totals = self.loop("0", str(-(-full // span)), block, totals)
        elif full * len(positions) <= 4:
            for number in range(full):
                totals = inner(_whole(number * width), totals, width)
        else:
            totals = passes("0", str(full), totals)
        return inner(_whole(full * width), totals, rest) if rest else totals

    def _take_in(self, term: Term, counters: Counters, position: _Position, total: Register) -> Register:
        source, axis = self._kernel.terms[term.args[0]], self._tiling.axis
        if term.op == "sum" and source.op == "mul" and not total.kind:
            new = self.apply("fma", *(self._value(each, counters, position) for each in source.args), total)
        else:
            new = self._combine(term, total, self._value(term.args[0], counters, position))
        if axis is not None and axis >= self._kernel.kept and position.used < total.lanes:
            return self.apply("where", vector(self._mask(position), "bool"), new, total)
        return new

    def _combine(self, term: Term, x: Register, y: Register) -> Register:
        return self.apply("add" if term.op == "sum" else "maximum", x, y)

    def _across_lanes(self, term: Term, total: Register) -> Register:
        while (half := total.lanes // 2) > 1:
            total = self._combine(term, *(self.shuffled(total, range(start, start + half)) for start in (0, half)))
        return self._combine(term, *(self.emit(f"extractelement {total}, i32 {lane}", total.dtype) for lane in (0, 1)))

    def _key(self, place: int, position: _Position) -> Any:
        return place, *(position.offsets[axis] for axis in self._varies[place])

    def _value(self, place: int, counters: Counters, position: _Position) -> Register:
        key = self._key(place, position)
        if key not in self._known:
            self._known[key] = self._compute(self._kernel.terms[place], counters, position)
        return self._known[key]

    def _compute(self, term: Term, counters: Counters, position: _Position) -> Register:
        if term.op == "fill":
            return literal(np.frombuffer(term.attr, term.dtype)[0], term.dtype)
        if term.op == "load":
            pointer, mask = self._address(term, counters, position)
            return self.load(pointer, term.dtype, mask)
        if term.op == "iota":
            first = self.apply("add", self._start(term, counters), _whole(term.attr + self._offset(term, position)))
            return self.apply("add", first, self._lane_steps(term)) if self._lane_stride(term) else first
        return self.apply(term.op, *(self._value(each, counters, position) for each in term.args), dtype=term.dtype)

    def _address(self, term: Term, counters: Counters, position: _Position) -> tuple[Register, list[bool]]:
        """A pointer, or a vector of them, and the mask to use it with."""
        assert term.operand is not None
        key = "start", term.operand, term.strides
        if key not in self._known:
            self._known[key] = self.moved(self._operands[term.operand], term.dtype, self._start(term, counters))
        pointer = self.moved(self._known[key], term.dtype, _whole(self._offset(term, position)))
        steps = None if term.moved_by is None else self._value(term.moved_by, counters, position)
        stride = self._lane_stride(term)
        if steps is not None:
            steps = self.apply("mul", steps, _whole(term.attr))
        if stride not in (0, 1) or (stride and steps is not None and steps.lanes):
            steps = self._lane_steps(term) if steps is None else self.apply("add", steps, self._lane_steps(term))
        pointer = pointer if steps is None else self.moved(pointer, term.dtype, steps)
        return pointer, self._mask(position) if stride or pointer.lanes else []

    def _start(self, term: Term, counters: Counters) -> Register:
        total = _whole(0)
        for axis, stride in enumerate(term.strides):
            if stride:
                total = self.apply("add", total, self.apply("mul", counters[axis], _whole(stride)))
        return total

    def _offset(self, term: Term, position: _Position) -> int:
        return sum(stride * offset for stride, offset in zip(term.strides, position.offsets, strict=False))

    def _lane_stride(self, term: Term) -> int:
        return 0 if self._tiling.axis is None else term.strides[self._tiling.axis]

    def _lane_steps(self, term: Term) -> Register:
        return vector([lane * self._lane_stride(term) for lane in range(self._tiling.lanes)], "int64")

    def _mask(self, position: _Position) -> list[bool]:
        return [lane < position.used for lane in range(self._tiling.lanes)]
