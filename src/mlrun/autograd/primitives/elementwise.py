"""Primitives that act on each element, with NumPy's broadcasting. At a kink each takes torch's choice."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from mlrun.autograd.primitives.primitive import Array, Gradients, define, masked, register


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))  # never overflows
    return np.where(x >= 0, 1, small) / (1 + small)


def _share(grad: Array, x: Array, y: Array) -> Array:
    """The part of `maximum`'s gradient that goes to x: a tie is split evenly."""
    return np.where(x == y, grad / 2, masked(grad, x > y))


def _where(condition: Array, x: Array, y: Array) -> Array:
    # The update picks whole tensors by one flag, which needs no copy.
    if condition.ndim == 0 and x.shape == y.shape:
        return x if condition else y
    return np.where(condition, x, y)


_GRID, _REACH = 128, 9


@functools.cache
def _normal_cdf_table(dtype: np.dtype) -> Array:
    """Taylor coefficients of the normal CDF at each grid point, highest power first. NumPy has no erf."""
    points = np.arange(-_REACH * _GRID, _REACH * _GRID + 1) / _GRID
    density = np.exp(-(points**2) / 2) / math.sqrt(2 * math.pi)
    rows = [np.array([math.erfc(-point / math.sqrt(2)) / 2 for point in points])]
    # The n-th derivative of the density is (-1)^n He_n(x) times the density.
    before, hermite = np.zeros_like(points), np.ones_like(points)
    for n in range(6 if dtype == np.float64 else 2):
        rows.append((-1) ** n * hermite * density / math.factorial(n + 1))
        before, hermite = hermite, points * hermite - n * before
    return np.array(rows[::-1], dtype)


def _gelu(x: Array) -> tuple[Array, Array]:
    clipped = np.clip(x, -_REACH, _REACH)
    nearest = np.rint(clipped * _GRID)
    offset = clipped - nearest / _GRID
    with np.errstate(invalid="ignore"):  # NaN has no index, and comes back through the offset
        index = nearest.astype(np.intp) + _REACH * _GRID
    highest, *rest = _normal_cdf_table(x.dtype)
    cdf = highest.take(index, mode="clip")
    for row in rest:
        cdf = cdf * offset + row.take(index, mode="clip")
    # Below the table the CDF stays at 1e-19, which a large enough x would magnify.
    return np.maximum(x, -_REACH) * cdf, cdf


def _gelu_backward(grad: Array, needs: Sequence[bool], cdf: Array, x: Array) -> Gradients:
    return [grad * (cdf + x * np.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))]


define("neg", np.negative, lambda g, out, x: -g)
define("exp", np.exp, lambda g, out, x: g * out)
define("log", np.log, lambda g, out, x: g / x)
define("sqrt", np.sqrt, lambda g, out, x: g / (2 * out))
define("sin", np.sin, lambda g, out, x: g * np.cos(x))
define("cos", np.cos, lambda g, out, x: -g * np.sin(x))
define("tanh", np.tanh, lambda g, out, x: g * (1 - out * out))
define("sigmoid", _sigmoid, lambda g, out, x: g * out * (1 - out))
define("softplus", lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))), lambda g, out, x: g * _sigmoid(x))
define("abs", np.abs, lambda g, out, x: g * np.sign(x))  # 0 at 0
# np.maximum(x, 0) is four times slower, since it has no vector loop for a scalar.
define("relu", lambda x: x.clip(0, np.inf), lambda g, out, x: masked(g, out > 0))  # 0 at 0
register("gelu", _gelu, _gelu_backward, saves=True)
define(
    "pow",
    lambda x, exponent: x**exponent,
    lambda g, out, x, exponent: g * (exponent * x ** (exponent - 1) if exponent else 0),
)
define("cast", lambda x, dtype: x.astype(dtype), lambda g, out, x, dtype: g.astype(x.dtype))
define("detach", lambda x: x)

define("add", np.add, lambda g, out, x, y: g, lambda g, out, x, y: g)
define("sub", np.subtract, lambda g, out, x, y: g, lambda g, out, x, y: -g)
define("mul", np.multiply, lambda g, out, x, y: g * y, lambda g, out, x, y: g * x)
define("div", np.divide, lambda g, out, x, y: g / y, lambda g, out, x, y: -g * out / y)
define("maximum", np.maximum, lambda g, out, x, y: _share(g, x, y), lambda g, out, x, y: _share(g, y, x))
define("where", _where, None, lambda g, out, c, x, y: np.where(c, g, 0), lambda g, out, c, x, y: np.where(c, 0, g))

define("equal", np.equal)
define("less", np.less)
define("less_equal", np.less_equal)
define("isfinite", np.isfinite)
define("not", np.logical_not)
define("and", np.logical_and)
define("or", np.logical_or)
