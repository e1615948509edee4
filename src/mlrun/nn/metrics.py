"""Metrics over a whole split. Predictions are the model's raw outputs: logits, for classes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Array = np.ndarray


@dataclass(frozen=True)
class Metric:
    """Either `score` needs all predictions at once, or it is a function of the mean of `each`, which streams.

    A built-in `score` of all predictions also takes `w`, a weight for each row.
    """

    name: str
    score: Callable[..., Any]
    each: Callable[[Array, Array], Array] | None = None
    mode: Literal["min", "max"] | None = None  # which way is better, where that is known
    task: str | None = None  # None for a user's own, which gets the model's whole output
    weighted: bool = True
    of_loss: bool = False  # `score` is a function of the mean loss


def _one_of_many(logits: Array, y: Array) -> bool:
    """Otherwise each logit answers a yes-or-no question of its own."""
    return logits.ndim > y.ndim and logits.shape[-1] > 1


def _decide(logits: Array, y: Array) -> Array:
    return logits.argmax(-1) if _one_of_many(logits, y) else logits.reshape(y.shape) > 0


def _log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _surprise(logits: Array, y: Array) -> Array:
    if not _one_of_many(logits, y):
        return np.logaddexp(0, logits.reshape(y.shape).astype(np.float64) * (1 - 2.0 * y))
    return -np.take_along_axis(_log_probabilities(logits), y[..., None], -1)


def _miss(predictions: Array, y: Array) -> Array:
    return predictions.reshape(y.shape).astype(np.float64) - y


def f1(logits: Array, y: Array, w: Array | None = None, positive: int = 1) -> float:
    """Of the `positive` class where there are two; otherwise the mean over classes that occur or are predicted."""
    decided, weights = _decide(logits, y), _weights(w, y)
    if _one_of_many(logits, y):
        classes, right = logits.shape[-1], decided == y
        hits = np.bincount(y[right], weights[right], classes)
        both = np.bincount(np.append(decided, y), np.append(weights, weights), classes)
        hits, both = (hits[[positive]], both[[positive]]) if classes == 2 else (hits, both)
    else:
        decided, truth, weights = (each.reshape(len(y), -1) for each in (decided, y > 0.5, weights))
        decided, truth = (decided, truth) if positive else (~decided, ~truth)
        hits, both = (weights * (decided & truth)).sum(0), (weights * decided + weights * truth).sum(0)
    return float(np.mean(2 * hits[both > 0] / both[both > 0])) if both.any() else 0.0


def auroc(logits: Array, y: Array, w: Array | None = None) -> float:
    """The mean over classes of one against the rest, leaving out classes that the split lacks."""
    if _one_of_many(logits, y) and logits.shape[-1] == 2:
        # By the margin, because confident probabilities round to 1 and would tie.
        scores, truth = np.diff(logits.reshape(-1, 2).astype(np.float64)), y.reshape(-1, 1) == 1
    elif _one_of_many(logits, y):
        scores = _log_probabilities(logits.reshape(-1, logits.shape[-1]))
        truth = y.reshape(-1, 1) == np.arange(logits.shape[-1])
    else:
        scores, truth = logits.reshape(len(y), -1), y.reshape(len(y), -1) > 0.5
    weights = _weights(w, y).reshape(len(scores), -1)[:, 0]
    areas = [
        _area(score, hit, weights)
        for score, hit in zip(scores.T, truth.T, strict=True)
        if weights[hit].any() and weights[~hit].any()
    ]
    return float(np.mean(areas)) if areas and not np.isnan(scores).any() else math.nan


def _area(scores: Array, positive: Array, weights: Array) -> float:
    """The chance that a positive outscores a negative, a tie counting half."""
    order = np.argsort(scores[~positive])
    negatives, below = scores[~positive][order], np.append(0, np.cumsum(weights[~positive][order]))
    beaten = sum(below[np.searchsorted(negatives, scores[positive], side)] for side in ("left", "right"))
    return (beaten * weights[positive]).sum() / (2 * weights[positive].sum() * below[-1])


def r2(predictions: Array, y: Array, w: Array | None = None) -> float:
    """The mean over outputs. It is undefined where the targets do not vary."""
    columns = y.reshape(len(y), -1)
    counted = columns if w is None else columns[w > 0]
    # Compared, because the variance of equal values can round to just above 0.
    if not len(counted) or (counted == counted[0]).all(0).any():
        return math.nan
    unexplained = np.average((_miss(predictions, y) ** 2).reshape(len(y), -1), 0, w)
    centred = columns - np.average(columns.astype(np.float64), 0, w)
    return float(np.mean(1 - unexplained / np.average(centred**2, 0, w)))


def _weights(w: Array | None, y: Array) -> Array:
    """One for each target."""
    return np.ones(y.shape) if w is None else per_target(w.astype(np.float64), y)


def per_target(w: Array, y: Array) -> Array:
    return np.broadcast_to(w.reshape(-1, *[1] * (y.ndim - 1)), y.shape)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("accuracy", float, lambda logits, y: _decide(logits, y) == y, "max", "classification"),
        Metric("f1", f1, None, "max", "classification"),
        Metric("auroc", auroc, None, "max", "classification"),
        Metric("perplexity", np.exp, _surprise, "min", "classification"),
        Metric("mae", float, lambda predictions, y: np.abs(_miss(predictions, y)), "min", "regression"),
        Metric("rmse", np.sqrt, lambda predictions, y: _miss(predictions, y) ** 2, "min", "regression"),
        Metric("r2", r2, None, "max", "regression"),
    )
}
