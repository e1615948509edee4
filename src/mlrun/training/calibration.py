"""Corrections that make a model's probabilities and quantiles mean what they say, and fitting them on held-out rows.

A Calibration is plain JSON. Logits become `logits * scale + shift`, and each quantile's distance from the median
`distance * stretch + margin`. An empty one changes nothing.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlrun.nn.metrics import log_probabilities

Array = np.ndarray
Calibration = Mapping[str, Any]

# The fit is drawn towards the exact correction, as by a normal prior of these deviations, so a few rows move it little.
_SCALE_DEVIATION, _SHIFT_DEVIATION = 0.5, 1.0
_LEAST_SCALE = 0.05  # a negative one would reverse the model's ranking
_MOST_STRETCH = 100.0
_BLENDS = (0, 0.3, 1, 10)  # how much of the mean distance from the median is added to each row's own


def as_logits(output: Array, shape: Sequence[int], classes: int) -> Array | None:
    """With a last axis of classes, where a lone logit z is (0, z). `shape` is that of one row's targets.

    None for an output that is neither, which a loss of the user's own reads in a way of its own.
    """
    if has_lone_logits(output, shape, classes):
        lone = output.reshape(len(output), *shape).astype(np.float64)
        return np.stack([np.zeros_like(lone), lone], -1)
    return output[..., :classes].astype(np.float64) if output.ndim > 1 and 0 < classes <= output.shape[-1] else None


def has_lone_logits(output: Array, shape: Sequence[int], classes: int) -> bool:
    return classes in (0, 2) and output.size == len(output) * math.prod(shape)


def calibrated_logits(logits: Array, calibration: Calibration) -> Array:
    return logits * calibration["scale"] + np.array(calibration["shift"]) if calibration else logits


def undoing_weights(class_weights: Array) -> Calibration:
    """A weighted loss is least where each class's odds are multiplied by its weight, so this divides them again."""
    return {"scale": 1.0, "shift": (-np.log(np.where(class_weights > 0, class_weights, 1))).tolist()}


def fit_logits(logits: Array, y: Array, w: Array, prior: Calibration) -> Calibration:
    """Refines `prior` by a temperature and a bias for each class, since no model is at its loss's minimum."""
    start, (rows, classes) = calibrated_logits(logits, prior), logits.shape
    centred = start - start.mean(1, keepdims=True)
    w, usual = w / w.mean(), np.append(1.0, np.zeros(classes))
    stiffness = np.append(_SCALE_DEVIATION, np.full(classes, _SHIFT_DEVIATION)) ** -2.0

    def cost(fit: Array) -> float:
        surprise = -log_probabilities(centred * fit[0] + fit[1:])[np.arange(rows), y]
        return float(w @ surprise + stiffness @ (fit - usual) ** 2 / 2)

    def newton_step(fit: Array) -> Array:
        p = np.exp(log_probabilities(centred * fit[0] + fit[1:]))
        weighted, spread = p * w[:, None], centred - (p * centred).sum(1, keepdims=True)
        slope = np.append(-w @ spread[np.arange(rows), y], weighted.sum(0) - np.bincount(y, w, classes))
        curvature = np.empty((classes + 1, classes + 1))
        curvature[0] = curvature[:, 0] = np.append((weighted * spread**2).sum(), (weighted * spread).sum(0))
        curvature[1:, 1:] = np.diag(weighted.sum(0)) - weighted.T @ p
        return np.linalg.solve(curvature + np.diag(stiffness), slope + stiffness * (fit - usual))

    fit = usual
    for _ in range(50):
        step, before = newton_step(fit), cost(fit)
        tries = (fit - step / 2**halvings for halvings in range(20))
        better = next((each for each in tries if each[0] >= _LEAST_SCALE and cost(each) < before - 1e-9), None)
        if better is None:
            break
        fit = better
    return {"scale": float(fit[0]), "shift": (fit[0] * np.array(prior["shift"]) + fit[1:]).tolist()}


def ordered(output: Array, levels: Sequence[float]) -> Array:
    """A quantile model's output as (rows, levels, targets). Sorting keeps it from crossing, and never adds loss."""
    return np.sort(output.reshape(len(output), len(levels), -1), 1)


def median(output: Array, levels: Sequence[float]) -> Array:
    return ordered(output, levels)[:, levels.index(0.5)]


def calibrated_quantiles(output: Array, levels: Sequence[float], calibration: Calibration) -> Array:
    """As (rows, levels, targets). The median stays where it is."""
    quantiles = ordered(output.astype(np.float64), levels)
    if not calibration:
        return quantiles
    middle = quantiles[:, [levels.index(0.5)]]
    return np.sort(
        middle + (quantiles - middle) * np.array(calibration["stretch"]) + np.array(calibration["margin"]), 1
    )


def fit_quantiles(output: Array, y: Array, w: Array, levels: Sequence[float]) -> Calibration:
    """Moves each quantile until its level's share of these targets lies below it, as in conformal prediction."""
    quantiles, centre = calibrated_quantiles(output, levels, {}), levels.index(0.5)
    misses = y.reshape(len(y), -1) - quantiles[:, centre]
    stretch, margin = np.ones(quantiles.shape[1:]), np.zeros(quantiles.shape[1:])
    for place, target in np.ndindex(stretch.shape):
        if place != centre:
            side, level = (1, levels[place]) if place > centre else (-1, 1 - levels[place])
            distances = np.abs(quantiles[:, place, target] - quantiles[:, centre, target])
            stretch[place, target], added = _fit_distances(distances, side * misses[:, target], w, level)
            margin[place, target] = side * added
    return {"stretch": stretch.tolist(), "margin": margin.tolist()}


def _fit_distances(distances: Array, misses: Array, w: Array, level: float) -> tuple[float, float]:
    """The factor and the margin with which `level` of the misses lie within their distances.

    A factor alone keeps narrow the intervals of rows that the model is sure of, but magnifies mere noise where it
    has overfitted. So of several blends, this takes the one with the least pinball loss.
    """
    fits = []
    for added in np.multiply(_BLENDS, distances.mean()):
        needed = quantile(misses / np.maximum(distances + added, 1e-30), np.array(level), w)
        factor = float(np.clip(needed, 0, _MOST_STRETCH))
        beyond = misses - factor * (distances + added)
        fits.append((w @ np.maximum(level * beyond, (level - 1) * beyond), factor, factor * float(added)))
    return min(fits)[1:]


def quantile(values: Array, levels: Array, w: Array | None) -> Array:
    """The k-th of n values is at level k / (n + 1): the chance that a new value falls below it."""
    values, w = (values, np.ones(len(values))) if w is None else (values[w > 0], w[w > 0])
    order = np.argsort(values)
    places = (np.cumsum(w[order]) + (w.mean() - w[order]) / 2) / (w.sum() + w.mean())
    return np.interp(levels, places, values[order])


def covered(output: Array, y: Array, quantiles: Sequence[float], levels: Sequence[float], fit: Calibration) -> Array:
    """For each row, the share of its targets that lie between the lowest and the highest of `quantiles`."""
    found, y = calibrated_quantiles(output, levels, fit), y.reshape(len(y), -1)
    low, high = (found[:, levels.index(end(quantiles))] for end in (min, max))
    return ((low <= y) & (y <= high)).mean(1)
