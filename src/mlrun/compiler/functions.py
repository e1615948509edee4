"""Elementary functions as polynomials, which run on whole vectors where the C library takes one number at a time.

Each is within a few roundings of the true value. A result that would be subnormal is 0.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrun.compiler.values import Value, apply, fill, where

# Each first part has few enough bits that its product with an exponent is exact.
_LOG_2 = 0.693145751953125, 1.4286068203094173e-06
_PI = math.pi, 1.2246467991473532e-16
_ERFC_REACH = 10.0


def maximum(x: Value, y: Any) -> Value:
    """NaN if either is, as in NumPy."""
    larger = where(x < y, y, x)
    return where(y.equals(y), larger, y) if isinstance(y, Value) and y.dtype.startswith("float") else larger


def first_hit(hits: Value, positions: Value, axes: Sequence[int]) -> Value:
    """The lowest of the `positions` along these axes at which `hits` is true."""
    return -where(hits, -positions, -math.prod(hits.shape[axis] for axis in axes)).max(axes)


def _clamp(x: Value, low: float, high: float) -> Value:
    return where(x < low, low, where(x > high, high, x))


def _fma(x: Any, y: Any, z: Any) -> Value:
    return apply("fma", x, y, z)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    *rest, highest = coefficients
    return functools.reduce(lambda total, each: _fma(total, x, each), reversed(rest), fill(x.shape, x.dtype, highest))


def _terms(x: Value, single: int, double: int) -> range:
    return range(single if x.dtype == "float32" else double)


def _whole_type(x: Value) -> str:
    return x.dtype.replace("float", "int")


def _exp(x: Value) -> Value:
    """As 2^n e^r, with r near 0."""
    info = np.finfo(x.dtype)
    low, high = (info.minexp + 1) * math.log(2), (info.maxexp + 0.4) * math.log(2)
    inside = _clamp(x, low, high)
    # Adding this rounds to a whole number, and leaves the exponent of 2^(n - 1) in the lowest bits.
    shift = 1.5 * 2**info.nmant + info.maxexp - 2
    shifted = _fma(inside, 1 / math.log(2), shift)
    n = shifted - shift
    r = _fma(n, -_LOG_2[1], _fma(n, -_LOG_2[0], inside))
    power = apply("shift_left", apply("bits", shifted, dtype=_whole_type(x)), info.nmant)
    twice = _polynomial(r, [2 / math.factorial(k) for k in _terms(x, 8, 14)])
    return where(x < low, 0, twice * apply("bits", power, dtype=x.dtype))


def _log_ratio(s: Value, terms: range) -> Value:
    """log((1 + s) / (1 - s))."""
    return s * _polynomial(s * s, [2 / (2 * k + 1) for k in terms])


def _log(x: Value) -> Value:
    """From x = 2^n m, with m near 1."""
    info = np.finfo(x.dtype)
    subnormal = x < float(info.smallest_normal)
    bits = apply("bits", where(subnormal, x * 2.0**info.nmant, x), dtype=_whole_type(x))
    exponent = apply("shift_right", bits - np.array(math.sqrt(0.5), x.dtype).view(bits.dtype), info.nmant)
    m = apply("bits", bits - apply("shift_left", exponent, info.nmant), dtype=x.dtype)
    n = where(subnormal, exponent - info.nmant, exponent).to(x.dtype)
    usual = _fma(n, _LOG_2[0], _fma(n, _LOG_2[1], _log_ratio((m - 1) / (m + 1), _terms(x, 5, 11))))
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), usual, special)


def _tanh(x: Value) -> Value:
    y = abs(x) * -2
    near_zero = y * _polynomial(y, [1 / math.factorial(k + 1) for k in _terms(x, 7, 14)])
    expm1 = where(y > -0.35, near_zero, _exp(y) - 1)
    return where(x < 0, expm1, -expm1) / (expm1 + 2)


def _sigmoid(x: Value) -> Value:
    small = _exp(-abs(x))
    return where(x < 0, small, 1) / (small + 1)


def _softplus(x: Value) -> Value:
    small = _exp(-abs(x))
    return maximum(x, 0) + _log_ratio(small / (small + 2), _terms(x, 8, 17))


def _wave(x: Value, name: str) -> Value:
    """A sine or cosine, from the sine of the distance to its nearest zero. That distance needs the wider type."""
    if x.dtype == "float64":
        return apply(f"c_{name}", x)
    wide, phase = x.to("float64"), 0.5 if name == "cos" else 0.0
    n = apply("rint", _fma(wide, 1 / math.pi, phase))
    r = _clamp(_fma(n - phase, -_PI[1], _fma(n - phase, -_PI[0], wide)).to(x.dtype), -1.6, 1.6)
    sine = r * _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    return where(apply("rint", n * 0.5).equals(n * 0.5), sine, -sine)


def _normal_cdf(x: Value) -> Value:
    """By erfc(z) = exp(-z^2) t P(t), where t = 2 / (2 + z) makes P smooth."""
    lowest = 2 / (2 + _ERFC_REACH)
    t = maximum(2 / _fma(abs(x), math.sqrt(0.5), 2), lowest)
    u = _fma(t, 2 / (1 - lowest), (lowest + 1) / (lowest - 1))
    tail = _exp(x * x * -0.5) * t * _polynomial(u, _erfc_coefficients(lowest, len(_terms(x, 9, 22))))
    return where(x < 0, tail, 1 - tail)


@functools.cache
def _erfc_coefficients(lowest: float, count: int) -> list[float]:
    """Of P / 2, in the u that runs from -1 to 1 as t runs from `lowest` to 1."""
    from numpy.polynomial.chebyshev import cheb2poly

    # Chebyshev's interpolation, written out because NumPy's would round as this machine's BLAS does.
    angles = [math.pi * (k + 0.5) / count for k in range(count)]
    points = [lowest + (math.cos(angle) + 1) / 2 * (1 - lowest) for angle in angles]
    values = [math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2) / t / count for t in points]
    series = [math.fsum(v * math.cos(k * angle) for v, angle in zip(values, angles, strict=True)) for k in range(count)]
    return cheb2poly([series[0] / 2, *series[1:]]).tolist()


# Ops that stay whole while loops are fused, and are written out inside a kernel.
FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "sin": functools.partial(_wave, name="sin"),
    "cos": functools.partial(_wave, name="cos"),
    "normal_cdf": _normal_cdf,
}
