"""ROC, precision-recall and calibration curves, as the points that a report draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrun.nn.metrics import auroc, average_precision, counts_by_threshold, log_probabilities

Array = np.ndarray
_MOST_CLASSES, _MOST_POINTS, _BINS = 10, 300, 10


def class_curves(
    labels: Sequence[Any], positive: int, logits: Array, probabilities: Array, y: Array, w: Array
) -> list[dict[str, Any]]:
    """For the positive class of two, or else for each of the largest against the rest."""
    counted = (w > 0) & (y >= 0) & (y < len(labels))
    logits, probabilities, y, w = (each[counted] for each in (logits, probabilities, y, w))
    sizes = np.bincount(y, minlength=len(labels))
    if len(labels) == 2:  # by the margin, as the metrics are
        scores = {positive: logits[:, positive] - logits[:, 1 - positive]}
    else:
        logs = log_probabilities(logits)
        scores = {number: logs[:, number] for number in sorted(np.argsort(-sizes, kind="stable")[:_MOST_CLASSES])}
    return [
        {"label": str(labels[number]), **_curves(score, probabilities[:, number], y == number, w)}
        for number, score in scores.items()
        if 0 < sizes[number] < len(y)
    ]


def _curves(scores: Array, probabilities: Array, truth: Array, w: Array) -> dict[str, Any]:
    found, mistaken = counts_by_threshold(scores, truth, w)
    recall, fallout, precision = found / found[-1], mistaken / mistaken[-1], found / (found + mistaken)
    thresholds = probabilities[np.unique(-scores, return_index=True)[1]]
    # Evenly along the ROC curve, whose length from corner to corner is 2.
    points = np.unique(np.searchsorted(recall + fallout, np.linspace(0, 2, _MOST_POINTS)).clip(max=len(found) - 1))
    points = np.arange(len(found)) if len(found) <= _MOST_POINTS else points
    along = {"recall": recall, "fallout": fallout, "precision": precision, "threshold": thresholds}
    return {
        "auroc": auroc(scores, truth, w),
        "average_precision": average_precision(scores, truth, w),
        "share": float(np.average(truth, weights=w)),
        **{name: values[points].round(5).tolist() for name, values in along.items()},
        **_reliability(probabilities, truth, w),
    }


def _reliability(probabilities: Array, truth: Array, w: Array) -> dict[str, list[float]]:
    """In bins with equal numbers of rows, since most probabilities of a rare class are near 0."""
    edges = np.quantile(probabilities, np.linspace(0, 1, min(_BINS, max(2, len(truth) // 10)) + 1)[1:-1])
    bins = np.unique(np.searchsorted(edges, probabilities), return_inverse=True)[1]
    stated, observed = (np.bincount(bins, w * each) / np.bincount(bins, w) for each in (probabilities, truth))
    return {
        "stated": stated.round(5).tolist(),
        "observed": observed.round(5).tolist(),
        "sizes": np.bincount(bins).tolist(),
    }
