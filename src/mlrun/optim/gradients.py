"""Norms and clipping of gradients, as Tensor arithmetic."""

from collections.abc import Iterable, Sequence
from typing import Any

from mlrun.autograd import Tensor, stack


def squared_norm(grads: Iterable[Tensor]) -> Tensor:
    first, *rest = ((grad * grad).sum() for grad in grads)
    return sum(rest, first)


def p_norms(grads: Sequence[Tensor], p: float) -> tuple[list[Tensor], Tensor]:
    """The norm of each gradient, and of all together."""
    norms = [_p_norm(grad, p) for grad in grads]
    return norms, _p_norm(stack(norms), p)


def _p_norm(x: Tensor, p: float) -> Tensor:
    if p == float("inf"):
        return x.abs().max()
    return (x * x).sum().sqrt() if p == 2 else (x.abs() ** p).sum() ** (1 / p)


def clip_by_norm(grads: Sequence[Tensor], limit: Any) -> list[Tensor]:
    """Scales all gradients alike. The 1e-6 is torch's."""
    scale = (limit / (squared_norm(grads).sqrt() + 1e-6)).clip(max=1)
    return [grad * scale for grad in grads]


def clip_by_value(grads: Sequence[Tensor], limit: Any) -> list[Tensor]:
    return [grad.clip(-limit, limit) for grad in grads]
