"""Optimizer arithmetic. A factor is either a host number, which is compiled in, or a scalar Tensor."""

from __future__ import annotations

from typing import Optional, Union

import numpy as np

from ..building import (
    Kernel,
    add_output_like,
    common_sharding,
    elementwise,
    record,
    require_floats,
    require_in_graph,
    require_same_dtype,
    update,
)
from ..dtypes import float32
from ..errors import PopartError
from ..graph import Op
from ..plan import Value
from ..sources import constant
from ..tensor import Tensor

Factor = Union[float, Tensor]
OptionalFactor = Optional[Factor]
_ONE = np.float32(1)


def _factor(name: str, factor: Factor) -> Tensor:
    if not isinstance(factor, Tensor):
        return constant(float(factor), float32)
    require_in_graph(name, factor)
    if factor.nelms != 1:
        raise PopartError(f"{name} needs a scalar factor, not {factor}.")
    return factor


def _is_constant_zero(factor: OptionalFactor) -> bool:
    return not isinstance(factor, Tensor) and not factor


def _require_matching(name: str, t: Tensor, *others: Tensor) -> None:
    """Types may mix in an update, but nothing broadcasts."""
    require_in_graph(name, t, *others)
    for other in others:
        if other.shape != t.shape:
            raise PopartError(f"{name} needs tensors of one shape, not {t} and {other}.")


def _with_scalars(rule: Kernel, tensors: int) -> Kernel:
    return lambda *arrays: rule(*arrays[:tensors], *(array.reshape(()) for array in arrays[tensors:]))


def _accumulate(name: str, rule: Kernel, t: Tensor, X: Tensor, f: Factor, zero_compiles: bool = True) -> Tensor:
    _require_matching(name, t, X)
    error = "its constant factor is 0." if _is_constant_zero(f) and not zero_compiles else None
    return update(name, _with_scalars(rule, 2), [t, X, _factor(name, f)], compile_error=error)


def accumulate_(t: Tensor, X: Tensor, f: OptionalFactor = None) -> Tensor:
    if f is None:
        _require_matching("accumulate_", t, X)
        return update("accumulate_", np.add, [t, X])
    return _accumulate("accumulate_", lambda t, x, f: t + f * x, t, X, f, zero_compiles=False)


def accumulate_square_(t: Tensor, X: Tensor, f: Factor = 1.0) -> Tensor:
    return _accumulate("accumulate_square_", lambda t, x, f: t + f * x * x, t, X, f, zero_compiles=False)


def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    def rule(t: np.ndarray, x: np.ndarray, step: np.ndarray) -> np.ndarray:
        share = _ONE / (step.astype(np.float32) + _ONE)
        return (_ONE - share) * t + share * x

    return _accumulate("accumulate_mean_", rule, t, X, step)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    return _accumulate("accumulate_moving_average_", lambda t, x, f: f * t + (_ONE - f) * x, t, X, f)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    return _accumulate("accumulate_moving_average_square_", lambda t, x, f: f * t + (_ONE - f) * x * x, t, X, f)


def accumulator_scale_(t: Tensor, f: Factor) -> Tensor:
    if _is_constant_zero(f):
        return accumulator_zero_(t)
    return update("accumulator_scale_", _with_scalars(np.multiply, 1), [t, _factor("accumulator_scale_", f)])


def accumulator_zero_(t: Tensor) -> Tensor:
    return update("accumulator_zero_", np.zeros_like, [t])


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    require_same_dtype("copy_var_update_", t, X)
    _require_matching("copy_var_update_", t, X)
    return update("copy_var_update_", lambda _, x: x, [t, X])


def _scaled_add(name: str, build: Kernel, X: Tensor, Y: Tensor, a: Factor, b: Factor) -> Tensor:
    _require_matching(name, X, Y)
    a_varies, b_varies = isinstance(a, Tensor), isinstance(b, Tensor)
    compiles = a_varies == b_varies or (b_varies and a == 1)
    error = None if compiles else "a and b must both be floats, or both Tensors, or b a Tensor with a = 1."
    kernel = _with_scalars(lambda x, y, a, b: a * x + b * y, 2)
    return build(name, kernel, [X, Y, _factor(name, a), _factor(name, b)], compile_error=error)


def scaled_add(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    return _scaled_add("scaled_add", elementwise, X, Y, a, b)


def scaled_add_(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    return _scaled_add("scaled_add_", update, X, Y, a, b)


def _updater(
    name: str,
    moments: tuple[Tensor, Tensor],
    weight: Tensor | None,
    time_step: Tensor | None,
    weight_decay: OptionalFactor,
    betas: tuple[OptionalFactor, OptionalFactor],
    epsilon: Factor,
    root: Kernel = np.sqrt,
) -> Tensor:
    """Increments `time_step` in place and returns the step's direction. The moments and the weight are only read."""
    decayed = [] if _is_constant_zero(weight_decay) else [weight]
    if None in decayed:
        raise ValueError(f"{name}: weight decay needs the weight.")
    if time_step is not None and None in betas:
        raise ValueError(f"{name}: bias correction needs both betas.")
    tensors = [*moments, *(t for t in decayed if t is not None)]
    _require_matching(name, *tensors)
    require_floats(name, tensors[0])
    common_sharding(name, tensors)
    like = tensors[2] if decayed else tensors[0]
    factors = [_factor(name, 0.0 if f is None else f) for f in (*betas, epsilon, weight_decay)]
    counter = [] if time_step is None else [_factor(name, time_step)]

    def direction(*arrays: np.ndarray) -> np.ndarray:
        m, v, *w = arrays[: len(tensors)]
        beta1, beta2, eps, decay, *step = (array.reshape(()).astype(np.float32) for array in arrays[len(tensors) :])
        if step:
            m, v = m / (_ONE - beta1 ** step[0]), v / (_ONE - beta2 ** step[0])
        result = m / (root(v) + eps)
        return np.asarray(result + decay * w[0] if w else result, like.dtype.as_numpy())

    def run(_: object, *values: Value) -> list[Value]:
        if not counter:
            return [list(map(direction, *values))]
        steps = [np.asarray(step + 1, step.dtype) for step in values[-1]]
        return [list(map(direction, *values[:-1], steps)), steps]

    inputs = [*tensors, *factors, *counter]
    return add_output_like(record(Op(name, inputs, run=run, modifies=[len(inputs) - 1] if counter else [])), like)


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: OptionalFactor = None,
    beta1: OptionalFactor = None,
    beta2: OptionalFactor = None,
    epsilon: Factor = 1e-07,
) -> Tensor:
    moments = (acc_first_order, acc_second_order)
    return _updater("adam_updater", moments, weight, time_step, weight_decay, (beta1, beta2), epsilon)


# LAMB differs from Adam only in the trust ratio, which adam_var_update applies.
lamb_updater = adam_updater


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: OptionalFactor = None,
    beta1: Factor = 0.9,
    epsilon: Factor = 1e-07,
) -> Tensor:
    if time_step is None:
        raise ValueError("adamax_updater needs a time_step.")
    moments = (acc_first_order, acc_second_order)
    return _updater("adamax_updater", moments, weight, time_step, weight_decay, (beta1, 0.0), epsilon, np.asarray)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: OptionalFactor = None,
    max_weight_norm: OptionalFactor = None,
) -> Tensor:
    """The LAMB step, in place. `r1` and `r2` are the squared norms of `t` and `x`."""
    name = "adam_var_update"
    _require_matching(name, t, x)
    require_in_graph(name, r1, r2)
    unusable = learning_rate is None or _is_constant_zero(max_weight_norm)

    def rule(w: np.ndarray, direction: np.ndarray, *scalars: np.ndarray) -> np.ndarray:
        weight_square, direction_square, rate, limit = scalars
        if weight_square and direction_square and limit:
            rate = rate * np.minimum(np.sqrt(weight_square), limit) / np.sqrt(direction_square)
        return w - rate * direction

    scalars = [_factor(name, 0.0 if f is None else f) for f in (r1, r2, learning_rate, max_weight_norm)]
    error = "it needs a learning_rate, and a max_weight_norm that is not a constant 0." if unusable else None
    return update(name, _with_scalars(rule, 2), [t, x, *scalars], compile_error=error)
