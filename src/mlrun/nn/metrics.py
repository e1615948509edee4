"""Metrics over a whole split. Predictions are the model's raw outputs: logits, for classes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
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

    def about(self, positive: int) -> "Metric":
        """Of a built-in metric: for this one of two classes, if it is about one."""
        return (
            replace(self, score=functools.partial(self.score, positive=positive)) if self.name in OF_POSITIVE else self
        )


def _one_of_many(logits: Array, y: Array) -> bool:
    """Otherwise each logit answers a yes-or-no question of its own."""
    return logits.ndim > y.ndim and logits.shape[-1] > 1


def _decide(logits: Array, y: Array) -> Array:
    return logits.argmax(-1) if _one_of_many(logits, y) else logits.reshape(y.shape) > 0


def log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _surprise(logits: Array, y: Array) -> Array:
    if not _one_of_many(logits, y):
        return np.logaddexp(0, logits.reshape(y.shape).astype(np.float64) * (1 - 2.0 * y))
    return -np.take_along_axis(log_probabilities(logits), y[..., None], -1)


def _miss(predictions: Array, y: Array) -> Array:
    return predictions.reshape(y.shape).astype(np.float64) - y


def _tallies(logits: Array, y: Array, w: Array | None, positive: int) -> tuple[Array, Array, Array]:
    """The weight of the hits, the predictions and the targets of each class that occurs or is predicted.

    Of two classes, only the `positive` one counts.
    """
    decided, weights = _decide(logits, y), _weights(w, y)
    if _one_of_many(logits, y):
        classes, right = logits.shape[-1], decided == y
        counted = ((y[right], weights[right]), (decided.ravel(), weights.ravel()), (y.ravel(), weights.ravel()))
        tallies = np.array([np.bincount(numbers, each, classes) for numbers, each in counted])
        tallies = tallies[:, [positive]] if classes == 2 else tallies
    else:
        decided, truth, weights = (each.reshape(len(y), -1) for each in (decided, y > 0.5, weights))
        decided, truth = (decided, truth) if positive else (~decided, ~truth)
        tallies = np.array([(weights * each).sum(0) for each in (decided & truth, decided, truth)])
    hits, predicted, actual = tallies[:, tallies.any(0)]
    return hits, predicted, actual


def _mean_share(parts: Array, wholes: Array) -> float:
    """A share of nothing counts as 0."""
    return float(np.mean(parts / np.where(wholes > 0, wholes, 1))) if len(parts) else 0.0


def f1(logits: Array, y: Array, w: Array | None = None, positive: int = 1) -> float:
    """Of the `positive` class where there are two; otherwise the mean over classes that occur or are predicted."""
    hits, predicted, actual = _tallies(logits, y, w, positive)
    return _mean_share(2 * hits, predicted + actual)


def precision(logits: Array, y: Array, w: Array | None = None, positive: int = 1) -> float:
    """The share of a class's predictions that are right, over the same classes as `f1`."""
    hits, predicted, _ = _tallies(logits, y, w, positive)
    return _mean_share(hits, predicted)


def recall(logits: Array, y: Array, w: Array | None = None, positive: int = 1) -> float:
    """The share of a class's targets that are found, over the same classes as `f1`."""
    hits, _, actual = _tallies(logits, y, w, positive)
    return _mean_share(hits, actual)


def _against_the_rest(logits: Array, y: Array, w: Array | None, positive: int = 1) -> tuple[Array, Array, Array]:
    """A row for each class of the targets' scores and of whether they are of it, and the targets' weights."""
    if _one_of_many(logits, y) and logits.shape[-1] == 2:
        # By the margin, because confident probabilities round to 1 and would tie.
        scores, truth = np.diff(logits.reshape(-1, 2).astype(np.float64)), y.reshape(-1, 1) == 1
    elif _one_of_many(logits, y):
        scores = log_probabilities(logits.reshape(-1, logits.shape[-1]))
        truth = y.reshape(-1, 1) == np.arange(logits.shape[-1])
    else:
        scores, truth = logits.reshape(len(y), -1), y.reshape(len(y), -1) > 0.5
    scores, truth = (scores, truth) if positive else (-scores, ~truth)
    return scores.T, truth.T, _weights(w, y).reshape(len(scores), -1)[:, 0]


def auroc(logits: Array, y: Array, w: Array | None = None) -> float:
    """The mean over classes of one against the rest, leaving out classes that the split lacks."""
    scores, truth, weights = _against_the_rest(logits, y, w)
    areas = [
        _area(score, hit, weights)
        for score, hit in zip(scores, truth, strict=True)
        if weights[hit].any() and weights[~hit].any()
    ]
    return float(np.mean(areas)) if areas and not np.isnan(scores).any() else math.nan


def average_precision(logits: Array, y: Array, w: Array | None = None, positive: int = 1) -> float:
    """The precision at each threshold, weighted by the recall that it adds.

    Of the `positive` class where there are two; otherwise the mean over the classes that the split has.
    """
    scores, truth, weights = _against_the_rest(logits, y, w, positive)
    areas = []
    for score, hit in zip(scores, truth, strict=True):
        if weights[hit].any():
            found, mistaken = counts_by_threshold(score, hit, weights)
            areas.append((np.diff(found, prepend=0) * found / (found + mistaken)).sum() / found[-1])
    return float(np.mean(areas)) if areas and not np.isnan(scores).any() else math.nan


def counts_by_threshold(scores: Array, positive: Array, weights: Array) -> tuple[Array, Array]:
    """The weight of the true and of the false positives as the threshold falls through each distinct score."""
    counted = np.flatnonzero(weights > 0)
    order = counted[np.argsort(-scores[counted])]
    last_of_tie = np.append(scores[order][1:] != scores[order][:-1], True)
    found, mistaken = (np.cumsum((weights * each)[order])[last_of_tie] for each in (positive, ~positive))
    return found, mistaken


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
        Metric("precision", precision, None, "max", "classification"),
        Metric("recall", recall, None, "max", "classification"),
        Metric("average_precision", average_precision, None, "max", "classification"),
        Metric("auroc", auroc, None, "max", "classification"),
        Metric("perplexity", np.exp, _surprise, "min", "classification"),
        Metric("mae", float, lambda predictions, y: np.abs(_miss(predictions, y)), "min", "regression"),
        Metric("rmse", np.sqrt, lambda predictions, y: _miss(predictions, y) ** 2, "min", "regression"),
        Metric("r2", r2, None, "max", "regression"),
    )
}
OF_POSITIVE = ("f1", "precision", "recall", "average_precision")  # with two classes, these are about one of them
OF_DECISIONS = ("accuracy", "f1", "precision", "recall")  # these read only which class is predicted
