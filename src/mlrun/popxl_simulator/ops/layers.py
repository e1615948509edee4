"""Softmax, normalisation and the negative log-likelihood losses."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..building import add_output, compute, normalise_axis, record, require_floats, require_in_graph, require_integers
from ..dtypes import float32
from ..errors import PopartError
from ..graph import OUTPUT, Op, Vjp
from ..sources import constant
from ..tensor import Shape, Tensor

_SMALLEST_PROBABILITY = np.float32(1e-7)


def softmax(t: Tensor, axis: int) -> Tensor:
    """Normalises over all the axes from `axis` onward, together."""
    require_floats("softmax", t)
    axes = tuple(range(normalise_axis("softmax", axis, t.rank), t.rank))

    def normalise(x: np.ndarray) -> np.ndarray:
        weights = np.exp(x - x.max(axes, keepdims=True))
        return weights / weights.sum(axes, keepdims=True)

    return compute("softmax", normalise, [t], [Vjp(lambda dy, y: y * (dy - (dy * y).sum(axes, keepdims=True)), OUTPUT)])


def _channel_shape(name: str, t: Tensor, *per_channel: Tensor) -> Shape:
    require_floats(name, t, *per_channel)
    if t.rank < 2 or any(each.shape != (t.shape[1],) for each in per_channel):
        raise PopartError(f"{name} needs one weight and bias for each position along axis 1 of {t}.")
    return (t.shape[1],) + (1,) * (t.rank - 2)


def group_norm(t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-05) -> Tensor:
    channel = _channel_shape("group_norm", t, weight, bias)
    if num_groups < 1 or t.shape[1] % num_groups:
        raise PopartError(f"group_norm: {num_groups} groups do not divide the channels of {t}.")
    grouped, others = (t.shape[0], num_groups, -1), (0, *range(2, t.rank))

    def whiten(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = x.reshape(grouped).astype(np.float32)
        mean = x.mean(2, keepdims=True)
        # One pass, as in the SDK, which loses precision when the mean dwarfs the spread.
        scale = 1 / np.sqrt(np.maximum((x * x).mean(2, keepdims=True) - mean * mean, 0) + eps)
        return (x - mean) * scale, scale

    def of_input(dy: np.ndarray, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        white, scale = whiten(x)
        g = (dy * w.reshape(channel)).reshape(grouped)
        return (scale * (g - g.mean(2, keepdims=True) - white * (g * white).mean(2, keepdims=True))).reshape(t.shape)

    def normalise(x: np.ndarray, w: np.ndarray, b: np.ndarray) -> np.ndarray:
        return whiten(x)[0].reshape(t.shape) * w.reshape(channel) + b.reshape(channel)

    of_weight = Vjp(lambda dy, x: (dy * whiten(x)[0].reshape(t.shape)).sum(others), 0)
    vjps = [Vjp(of_input, 0, 1), of_weight, Vjp(lambda dy: dy.sum(others))]
    return compute("group_norm", normalise, [t, weight, bias], vjps)


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-05) -> Tensor:
    return group_norm(t, weight, bias, 1, eps)


def batch_norm_inference(
    t: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float = 1e-05, momentum: float = 0.9
) -> Tensor:
    channel = _channel_shape("batch_norm_inference", t, scale, bias, mean, var)

    def normalise(x: np.ndarray, *statistics: np.ndarray) -> np.ndarray:
        w, b, centre, variance = (each.reshape(channel) for each in statistics)
        return (x - centre) / np.sqrt(variance + epsilon) * w + b

    return compute("batch_norm_inference", normalise, [t, scale, bias, mean, var], refuses_gradient=True)


class _Labels:
    """How the rows of a loss are picked, ignored and reduced."""

    def __init__(self, name: str, probs: Tensor, labels: Tensor, ignore_index: int | None, reduction: str) -> None:
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
        require_floats(name, probs)
        require_integers(name, labels)
        if probs.rank == 0 or labels.shape != probs.shape[:-1]:
            raise PopartError(f"{name}: {labels} must have the shape of {probs} without its last axis, the classes.")
        self._classes, self._ignored, self._reduction = np.arange(probs.shape[-1]), ignore_index, reduction
        self.loss_shape = labels.shape if reduction == "none" else ()

    def hot(self, labels: np.ndarray) -> np.ndarray:
        return labels[..., None] == self._classes

    def picked(self, probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A label that is out of range and not ignored picks garbage."""
        hot = self.hot(labels)
        return np.where(hot.any(-1), np.where(hot, probs, 0).sum(-1), np.float32("nan"))

    def weigh(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        counted = np.full(labels.shape, True) if self._ignored is None else labels != self._ignored
        rows = np.where(counted, rows, 0)
        return rows / max(int(counted.sum()), 1) if self._reduction == "mean" else rows

    def reduce(self, losses: np.ndarray, labels: np.ndarray) -> np.ndarray:
        weighed = self.weigh(losses, labels)
        return weighed if self._reduction == "none" else weighed.sum()


def nll_loss(
    probs: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: str = "mean", log_prob: bool = False
) -> Tensor:
    rows = _Labels("nll_loss", probs, labels, ignore_index, reduction)

    def clamped(p: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.maximum(rows.picked(p, y), _SMALLEST_PROBABILITY)

    def loss(p: np.ndarray, y: np.ndarray) -> np.ndarray:
        return rows.reduce(-rows.picked(p, y) if log_prob else -np.log(clamped(p, y)), y)

    def vjp(dy: np.ndarray, p: np.ndarray, y: np.ndarray) -> np.ndarray:
        return rows.hot(y) * rows.weigh(-dy if log_prob else -dy / clamped(p, y), y)[..., None]

    return compute("nll_loss", loss, [probs, labels], [Vjp(vjp, 0, 1)])


def nll_loss_with_softmax_grad(
    probs: Tensor, labels: Tensor, loss_grad: Any = 1, ignore_index: int | None = None, reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient with respect to the logits behind `probs`."""
    name = "nll_loss_with_softmax_grad"
    rows = _Labels(name, probs, labels, ignore_index, reduction)
    loss_grad = loss_grad if isinstance(loss_grad, Tensor) else constant(loss_grad, float32)
    require_in_graph(name, loss_grad)
    if loss_grad.shape not in ((), rows.loss_shape):
        raise PopartError(f"{name}: {loss_grad} must be a scalar or have the loss's shape.")

    def both(p: np.ndarray, y: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        loss = rows.reduce(-np.log(rows.picked(p, y) + _SMALLEST_PROBABILITY), y)
        return np.asarray(loss, p.dtype), np.asarray((p - rows.hot(y)) * rows.weigh(scale, y)[..., None], p.dtype)

    op = record(Op(name, [probs, labels, loss_grad], run=lambda _, *values: [*map(list, zip(*map(both, *values)))]))
    return add_output(op, rows.loss_shape, probs.dtype, "loss"), add_output(op, probs.shape, probs.dtype, "dx")
