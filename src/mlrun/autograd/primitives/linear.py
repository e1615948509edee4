"""Matrix products. Operands of matmul have two axes or more; the leading ones broadcast."""

from collections.abc import Sequence

import numpy as np

from mlrun.autograd.primitives.primitive import Array, Gradients, define, register


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    out = x.reshape(-1, x.shape[-1]) @ weight.T
    if bias is not None:
        out += bias
    return out.reshape(*x.shape[:-1], len(weight))


def _linear_backward(
    grad: Array, needs: Sequence[bool], out: Array, x: Array, weight: Array, *bias: Array, room: Array | None = None
) -> Gradients:
    """The weight's gradient is written to `room`, if there is one."""
    rows = grad.reshape(-1, len(weight))
    return [
        (rows @ weight).reshape(x.shape) if needs[0] else None,
        np.matmul(rows.T, x.reshape(-1, x.shape[-1]), out=room) if needs[1] else None,
        np.add.reduce(rows, 0) if bias and needs[2] else None,
    ]


define("matmul", np.matmul, lambda g, out, a, b: g @ b.swapaxes(-1, -2), lambda g, out, a, b: a.swapaxes(-1, -2) @ g)
# x @ weight.T + bias. As one primitive, the weight's gradient comes out in the weight's own memory order.
register("linear", _linear, _linear_backward)
