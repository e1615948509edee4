"""Metrics over a whole split. Predictions are the model's raw outputs: logits, for classes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Array = np.ndarray


@dataclass(frozen=True)
class Metric:
    """Either `score` needs all predictions at once, or it is a function of the mean of `each`, which streams."""

    name: str
    score: Callable[..., Any]
    each: Callable[[Array, Array], Array] | None = None
    mode: Literal["min", "max"] | None = None  # which way is better, where that is known
    task: str | None = None  # None for a user's own, which gets the model's whole output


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


def f1(logits: Array, y: Array) -> float:
    """Of class 1 where there are two classes; otherwise the mean over classes that occur or are predicted."""
    decided = _decide(logits, y)
    if _one_of_many(logits, y):
        classes = logits.shape[-1]
        hits, both = (np.bincount(each, minlength=classes) for each in (y[decided == y], np.append(decided, y)))
        hits, both = (hits[1:], both[1:]) if classes == 2 else (hits, both)
    else:
        decided, truth = decided.reshape(len(y), -1), y.reshape(len(y), -1) > 0.5
        hits, both = (decided & truth).sum(0), decided.sum(0) + truth.sum(0)
    return float(np.mean(2 * hits[both > 0] / both[both > 0])) if both.any() else 0.0


def auroc(logits: Array, y: Array) -> float:
    """The mean over classes of one against the rest, leaving out classes that the split lacks."""
    if _one_of_many(logits, y) and logits.shape[-1] == 2:
        # By the margin, because confident probabilities round to 1 and would tie.
        scores, truth = np.diff(logits.reshape(-1, 2).astype(np.float64)), y.reshape(-1, 1) == 1
    elif _one_of_many(logits, y):
        scores = _log_probabilities(logits.reshape(-1, logits.shape[-1]))
        truth = y.reshape(-1, 1) == np.arange(logits.shape[-1])
    else:
        scores, truth = logits.reshape(len(y), -1), y.reshape(len(y), -1) > 0.5
    areas = [_area(score, hit) for score, hit in zip(scores.T, truth.T, strict=True) if hit.any() and not hit.all()]
    return float(np.mean(areas)) if areas and not np.isnan(scores).any() else math.nan


def _area(scores: Array, positive: Array) -> float:
    """The chance that a positive outscores a negative, a tie counting half."""
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return beaten.sum() / (2 * len(positives) * len(negatives))


def r2(predictions: Array, y: Array) -> float:
    """The mean over outputs. It is undefined where the targets do not vary."""
    unexplained = (_miss(predictions, y) ** 2).reshape(len(y), -1).mean(0)
    columns = y.reshape(len(y), -1)
    # Compared, because the variance of equal values can round to just above 0.
    if (columns == columns[0]).all(0).any():
        return math.nan
    return float(np.mean(1 - unexplained / columns.var(0, dtype=np.float64)))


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
