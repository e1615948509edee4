"""Elementwise ops, each beside its derivative."""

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
_ZERO = Vjp(np.zeros_like)
_erf = np.vectorize(math.erf, otypes=[np.float64])


def _numeric(name: str, kernel: Kernel, inputs: list[Tensor], *vjps: Vjp | None) -> Tensor:
    require_same_dtype(name, *inputs)
    if inputs[0].dtype is dtypes.boolean:
        raise PopartError(f"{name} does not take booleans. Cast them first.")
    return elementwise(name, kernel, inputs, vjps)


def _floating(name: str, kernel: Kernel, t: Tensor, vjp: Vjp) -> Tensor:
    require_floats(name, t)
    return elementwise(name, kernel, [t], [vjp])


def _floating_in_place(name: str, kernel: Kernel, t: Tensor) -> Tensor:
    require_floats(name, t)
    return update(name, kernel, [t])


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
    return _numeric("sign", np.sign, [t], _ZERO)


def floor(t: Tensor) -> Tensor:
    return _floating("floor", np.floor, t, _ZERO)


def ceil(t: Tensor) -> Tensor:
    return _floating("ceil", np.ceil, t, _ZERO)


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    """An element that lies exactly on a bound gets no gradient, where torch gives it one."""
    low, high = np.float32(min), np.float32(max)
    inside = Vjp(lambda dy, y: dy * ((y != y.dtype.type(low)) & (y != y.dtype.type(high))), OUTPUT)
    return _numeric("clip", lambda x: np.clip(x, low, high), [t], inside)


clamp = clip


def exp(t: Tensor) -> Tensor:
    return _floating("exp", np.exp, t, Vjp(np.multiply, OUTPUT))


def exp_(t: Tensor) -> Tensor:
    return _floating_in_place("exp_", np.exp, t)


def log(t: Tensor) -> Tensor:
    return _floating("log", np.log, t, Vjp(np.divide, 0))


def log2(t: Tensor) -> Tensor:
    return _floating("log2", np.log2, t, Vjp(lambda dy, x: dy / (x * math.log(2)), 0))


def sqrt(t: Tensor) -> Tensor:
    return _floating("sqrt", np.sqrt, t, Vjp(lambda dy, y: dy / (y + y), OUTPUT))


def sin(t: Tensor) -> Tensor:
    return _floating("sin", np.sin, t, Vjp(lambda dy, x: dy * np.cos(x), 0))


def cos(t: Tensor) -> Tensor:
    return _floating("cos", np.cos, t, Vjp(lambda dy, x: -dy * np.sin(x), 0))


def tanh(t: Tensor) -> Tensor:
    return _floating("tanh", np.tanh, t, Vjp(lambda dy, y: dy * (1 - y * y), OUTPUT))


def _relu(x: np.ndarray) -> np.ndarray:
    return np.fmax(x, 0)  # NaN becomes 0


def relu(t: Tensor) -> Tensor:
    return _floating("relu", _relu, t, Vjp(lambda dy, y: dy * (y > 0), OUTPUT))


def relu_(t: Tensor) -> Tensor:
    return _floating_in_place("relu_", _relu, t)


def _gelu_gate(x: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _gelu_vjp(dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    gate = _gelu_gate(x)
    return dy * (gate + 2 * x * gate * (1 - gate) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x))


def gelu(t: Tensor) -> Tensor:
    """The tanh approximation."""
    return _floating("gelu", lambda x: x * _gelu_gate(x), t, Vjp(_gelu_vjp, 0))


def gelu_(t: Tensor) -> Tensor:
    return _floating_in_place("gelu_", lambda x: x * _gelu_gate(x), t)


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + _erf(x.astype(np.float64) / math.sqrt(2)))


def geluerf(t: Tensor) -> Tensor:
    vjp = Vjp(lambda dy, x: dy * (_normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)), 0)
    return _floating("geluerf", lambda x: x * _normal_cdf(x), t, vjp)


def geluerf_(t: Tensor) -> Tensor:
    return _floating_in_place("geluerf_", lambda x: x * _normal_cdf(x), t)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def swish(t: Tensor) -> Tensor:
    vjp = Vjp(lambda dy, x, y: dy * (y + _sigmoid(x) * (1 - y)), 0, OUTPUT)
    return _floating("swish", lambda x: x * _sigmoid(x), t, vjp)


def swish_(t: Tensor) -> Tensor:
    return _floating_in_place("swish_", lambda x: x * _sigmoid(x), t)


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    return _numeric("increment_mod", lambda x: (x + increment) % modulus, [t])


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    return update("increment_mod_", lambda x: (x + increment) % modulus, [t])


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    require_in_graph("cast", t)
    # A gradient is let through to booleans so that an undetached comparison behind them refuses it.
    return elementwise("cast", np.asarray, [t], [None if t.dtype.is_int else PASS], dtype=data_type)
