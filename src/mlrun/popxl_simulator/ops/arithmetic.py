"""Elementwise arithmetic, each op beside its derivative."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from .. import dtypes
from ..building import Kernel, elementwise, refuse_shards, require_floats, require_in_graph, require_same_dtype, update
from ..errors import PopartError
from ..graph import OUTPUT, Vjp
from ..sources import constant
from ..tensor import Tensor

PASS = Vjp(lambda dy: dy)
_NEGATED = Vjp(np.negative)


def _numeric(name: str, kernel: Kernel, inputs: list[Tensor], *vjps: Vjp | None) -> Tensor:
    require_same_dtype(name, *inputs)
    if inputs[0].dtype is dtypes.boolean:
        raise PopartError(f"{name} does not take booleans. Cast them first.")
    return elementwise(name, kernel, inputs, vjps)


def _binary(*rules: Kernel) -> list[Vjp]:
    """As in the SDK, each gradient takes both operands and the result, so all three are kept as activations."""
    return [Vjp(lambda dy, a, b, _, rule=rule: rule(dy, a, b), 0, 1, OUTPUT) for rule in rules]


def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _numeric("add", np.add, [lhs, rhs], PASS, PASS)


def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    require_same_dtype("add_", lhs, rhs)
    return update("add_", np.add, [lhs, rhs])


def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _numeric("sub", np.subtract, [lhs, rhs], PASS, _NEGATED)


def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _numeric("mul", np.multiply, [lhs, rhs], *_binary(lambda dy, a, b: dy * b, lambda dy, a, b: dy * a))


def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Integers round towards zero, as in C."""
    require_in_graph("div", lhs)
    kernel: Kernel = (lambda a, b: (a - np.fmod(a, b)) // b) if lhs.dtype.is_int else np.divide
    return _numeric("div", kernel, [lhs, rhs], *_binary(lambda dy, a, b: dy / b, lambda dy, a, b: -dy * a / (b * b)))


def fmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _numeric("fmod", np.fmod, [lhs, rhs], PASS)


def pow(t: Tensor, e: Any) -> Tensor:
    """A host exponent keeps its own type, so a float tensor needs a float exponent."""
    e = e if isinstance(e, Tensor) else constant(e)
    require_floats("pow", t, e)
    of_base = Vjp(lambda dy, x, p: np.where(p == 0, 0, dy * p * x ** (p - np.ones_like(p))), 0, 1)
    of_exponent = Vjp(lambda dy, x, p, y: np.where((x == 0) & (p >= 0), 0, dy * y * np.log(x)), 0, 1, OUTPUT)
    return elementwise("pow", np.power, [t, e], [of_base, of_exponent])


def maximum(*ts: Tensor) -> Tensor:
    """It drops NaN, and every tied input receives the whole gradient."""
    refuse_shards("maximum", *ts)
    if len({t.shape for t in ts}) > 1:
        raise PopartError(f"maximum does not broadcast, so it cannot take shapes {[t.shape for t in ts]}.")
    vjps = [Vjp(lambda dy, x, y: dy * (x == y), index, OUTPUT) for index in range(len(ts))]
    return _numeric("maximum", lambda *arrays: functools.reduce(np.fmax, arrays), list(ts), *vjps)


def negate(t: Tensor) -> Tensor:
    return _numeric("negate", np.negative, [t], _NEGATED)


def abs(t: Tensor) -> Tensor:
    return _numeric("abs", np.abs, [t], Vjp(lambda dy, x: dy * np.sign(x), 0))


def sign(t: Tensor) -> Tensor:
    return _numeric("sign", np.sign, [t], Vjp(np.zeros_like))


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    """An element that lies exactly on a bound gets no gradient, where torch gives it one."""
    low, high = np.float32(min), np.float32(max)
    inside = Vjp(lambda dy, y: dy * ((y != y.dtype.type(low)) & (y != y.dtype.type(high))), OUTPUT)
    return _numeric("clip", lambda x: np.clip(x, low, high), [t], inside)


clamp = clip


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    return _numeric("increment_mod", lambda x: (x + increment) % modulus, [t])


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    return update("increment_mod_", lambda x: (x + increment) % modulus, [t])


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    require_in_graph("cast", t)
    # A gradient is let through to booleans so that an undetached comparison behind them refuses it.
    return elementwise("cast", np.asarray, [t], [None if t.dtype.is_int else PASS], dtype=data_type)
