"""Functions of one floating-point tensor, each beside its derivative. A trailing underscore works in place."""

from __future__ import annotations

import math
from typing import Callable

import numpy as np

from ..building import Kernel, elementwise, named, require_floats, update
from ..graph import OUTPUT, Vjp
from ..tensor import Tensor

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _function(name: str, kernel: Kernel, vjp: Vjp) -> Callable[..., Tensor]:
    def op(t: Tensor) -> Tensor:
        require_floats(name, t)
        return elementwise(name, kernel, [t], [vjp])

    return named(name, op)


def _both_forms(name: str, kernel: Kernel, vjp: Vjp) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def in_place(t: Tensor) -> Tensor:
        require_floats(f"{name}_", t)
        return update(f"{name}_", kernel, [t])

    return _function(name, kernel, vjp), named(f"{name}_", in_place)


def _gelu_gate(x: np.ndarray) -> np.ndarray:
    """The tanh approximation."""
    return 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _gelu_vjp(dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    gate = _gelu_gate(x)
    return dy * (gate + 2 * x * gate * (1 - gate) * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x))


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + _erf(x.astype(np.float64) / math.sqrt(2)))


def _geluerf_vjp(dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    return dy * (_normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _swish_vjp(dy: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return dy * (y + _sigmoid(x) * (1 - y))


floor = _function("floor", np.floor, Vjp(np.zeros_like))
ceil = _function("ceil", np.ceil, Vjp(np.zeros_like))
log = _function("log", np.log, Vjp(np.divide, 0))
log2 = _function("log2", np.log2, Vjp(lambda dy, x: dy / (x * math.log(2)), 0))
sqrt = _function("sqrt", np.sqrt, Vjp(lambda dy, y: dy / (y + y), OUTPUT))
sin = _function("sin", np.sin, Vjp(lambda dy, x: dy * np.cos(x), 0))
cos = _function("cos", np.cos, Vjp(lambda dy, x: -dy * np.sin(x), 0))
tanh = _function("tanh", np.tanh, Vjp(lambda dy, y: dy * (1 - y * y), OUTPUT))
exp, exp_ = _both_forms("exp", np.exp, Vjp(np.multiply, OUTPUT))
relu, relu_ = _both_forms("relu", lambda x: np.fmax(x, 0), Vjp(lambda dy, y: dy * (y > 0), OUTPUT))  # NaN becomes 0
gelu, gelu_ = _both_forms("gelu", lambda x: x * _gelu_gate(x), Vjp(_gelu_vjp, 0))
geluerf, geluerf_ = _both_forms("geluerf", lambda x: x * _normal_cdf(x), Vjp(_geluerf_vjp, 0))
swish, swish_ = _both_forms("swish", lambda x: x * _sigmoid(x), Vjp(_swish_vjp, 0, OUTPUT))
