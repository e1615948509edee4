"""Inputs that the host gives in a short form, since making them would take it longer than the step takes.

bytes/<name>, scaling/<name>   uint8 values, and two numbers: the input is (value - the first) * the second
generator/<name>               for noise, the state and the increment of NumPy's PCG64, each as a low and a high uint64

Each gives the very bits that the host would.
"""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from mlrun.compiler.values import Shape, Value, apply, array, fill, where
from mlrun.graph import Constant, Node

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645  # of PCG64
_BLOCK = 256  # words that follow from one state
_LOW_HALF = 2**32 - 1

Declare = Callable[[str, Shape, str], Value]


def decoded(name: str, node: Node, given: Collection[str], declare: Declare) -> Value:
    if f"bytes/{name}" in given:
        scaling = declare(f"scaling/{name}", (2,), node.dtype)
        shift, scale = (scaling.at({}, {"": place}) for place in (0, 1))
        return (declare(f"bytes/{name}", node.shape, "uint8").to(node.dtype) - shift) * scale
    if f"generator/{name}" in given:
        draws = _draws(declare(f"generator/{name}", (4,), "uint64"), node.size).reshape(*node.shape)
        return apply("shift_right", draws, 8).to("int32").to(node.dtype) * 2.0**-24
    return declare(name, node.shape, node.dtype)


class _Wide(NamedTuple):
    """Whole numbers modulo 2^128."""

    low: Value
    high: Value

    def plus(self, other: "_Wide") -> "_Wide":
        low = self.low + other.low
        return _Wide(low, where(low < other.low, self.high + other.high + 1, self.high + other.high))

    def times(self, other: "_Wide") -> "_Wide":
        (a, b), (c, d) = (_halves(each.low) for each in (self, other))
        first = b * c + _halves(a * c)[1]
        second = a * d + _halves(first)[0]
        carried = b * d + _halves(first)[1] + _halves(second)[1]
        return _Wide(self.low * other.low, carried + self.low * other.high + self.high * other.low)


def _halves(x: Value) -> tuple[Value, Value]:
    return x & _LOW_HALF, apply("shift_right", x, 32)


def _draws(generator: Value, count: int) -> Value:
    """The next uint32 draws, all at once: n steps from a state s lead to s + (1 + a + ... + a^(n-1)) (s' - s)."""
    parts = [generator.at({}, {"": place}) for place in range(4)]
    state, increment, blocks = _Wide(*parts[:2]), _Wide(*parts[2:]), -(-count // (2 * _BLOCK))
    factor = _Wide(*(fill((), "uint64", part) for part in reversed(divmod(_MULTIPLIER - 1, 2**64))))
    starts = state.plus(_table(blocks, _BLOCK, 0, (blocks, 1)).times(state.times(factor).plus(increment)))
    states = starts.plus(_table(_BLOCK, 1, 1, (1, _BLOCK)).times(starts.times(factor).plus(increment)))
    mixed, turn = apply("xor", *states), apply("shift_right", states.high, 58)
    words = apply("shift_right", mixed, turn) | apply("shift_left", mixed, -turn & 63)
    return words.reinterpreted("uint32", count)


def _table(count: int, apart: int, first: int, shape: Shape) -> _Wide:
    return _Wide(*(array(each, (count,), "uint64").reshape(*shape) for each in _sums_of_powers(count, apart, first)))


@functools.lru_cache(64)
def _sums_of_powers(count: int, apart: int, first: int) -> list[Constant]:
    """1 + a + ... + a^(n-1) for n = first, first + apart, ..., as the low and the high halves. `first` is 0 or 1."""
    modulus = 2**128
    leap, power = sum(pow(_MULTIPLIER, k, modulus) for k in range(apart)), pow(_MULTIPLIER, apart, modulus)
    sums = list(
        itertools.accumulate(range(count - 1), lambda total, _: (total * power + leap) % modulus, initial=first)
    )
    return [Constant.of(np.array([each >> shift & (2**64 - 1) for each in sums], np.uint64)) for shift in (0, 64)]
