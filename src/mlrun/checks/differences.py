"""Compares a gradient with central differences, taking the step and the tolerance from an estimate of their error."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from mlrun.checks.progress import with_progress
from mlrun.data.keys import stream
from mlrun.graph import Arrays

DIRECTIONS = 2
POINTS = 6  # the given one, then nearby ones for whatever a kink left undecided
_NUDGE = 1e-3  # how far those lie from it: far beyond any step, so that they are clear of its kinks
_FILL = 0.2  # the largest value that an array of zeros is given
_SAFETY = 8  # one kink within a step can hide a third of this from the error estimate
_TIGHT, _DECISIVE = 1e-5, 3e-4  # tolerances, relative to the gradient: good enough to stop at, and to judge by
_NEGLIGIBLE = 1e-7  # of the function's own size


class Subject(Protocol):
    """A scalar function of named float64 arrays."""

    @property
    def start(self) -> Arrays: ...

    def gradient(self, point: Arrays) -> Arrays:
        """Also fixes whatever the function holds constant, for the calls of `value` that follow."""

    def value(self, point: Arrays) -> float: ...


class Slope(NamedTuple):
    value: float
    tolerance: float
    kinked: bool


@dataclass
class Finding:
    """Of one array. A probe is a random direction or, in a full check, an element."""

    pending: dict[int, int] = field(default_factory=dict)  # each undecided probe's disagreements so far
    kinks: int = 0  # probes that met one
    error: float = 0.0  # the largest, relative to the gradient's size
    wrong: tuple[float, float] | None = None  # the slope that was measured, and the one that the gradient gives
    finite: bool = True
    negligible: bool = True  # no slope was large enough to tell from zero


def compare(subject: Subject, seed: int, full: bool = False) -> dict[str, Finding]:
    """An array of zeros, such as an adapter's second matrix, hides the gradient of those before it.

    So whatever shows no gradient is tried again with small values in such arrays, and a verdict there counts.
    """
    start = subject.start
    findings = _compare_near(subject, start, list(start), seed, full)
    hidden = [name for name, each in findings.items() if each.negligible and each.finite and not each.pending]
    zeros = [name for name, array in start.items() if not array.any()]
    if hidden and zeros:
        filled = {name: np.asarray(stream(seed, "fill", name).uniform(0, _FILL, start[name].shape)) for name in zeros}
        again = _compare_near(subject, start | filled, hidden, seed, full)
        findings |= {name: each for name, each in again.items() if not each.negligible and not each.pending}
    return findings


def _compare_near(subject: Subject, start: Arrays, names: list[str], seed: int, full: bool) -> dict[str, Finding]:
    scales = {name: _typical_size(array) for name, array in start.items()}
    findings = {name: Finding(dict.fromkeys(range(start[name].size if full else DIRECTIONS), 0)) for name in names}
    with np.errstate(all="ignore"):
        for attempt in range(POINTS):
            undecided = {name: each for name, each in findings.items() if each.pending}
            if not undecided:
                break
            point = nudged(start, seed, attempt)
            grads, centre = subject.gradient(point), subject.value(point)
            sizes = {name: float(np.linalg.norm(grads[name])) * scales[name] for name in start}
            magnitude = max((each for each in (abs(centre), *sizes.values()) if math.isfinite(each)), default=0)
            for name, finding in undecided.items() if full else with_progress(undecided.items(), "Parameters"):
                if math.isfinite(sizes[name]):
                    site = _Site(subject, point, name, grads[name], scales[name], centre, magnitude)
                    site.probe(finding, seed, full)
                elif attempt == 0:
                    finding.finite, finding.pending = False, {}
    return findings


def nudged(start: Arrays, seed: int, attempt: int) -> Arrays:
    """A nearby point, at which no element has changed its sign."""

    def nudge(name: str, array: np.ndarray) -> np.ndarray:
        noise = stream(seed, "nudge", attempt, name).normal(size=array.shape) * _NUDGE
        return np.where(array == 0, np.abs(noise) * _typical_size(array), array * (1 + noise))

    return {name: nudge(name, array) for name, array in start.items()} if attempt else start


@dataclass(frozen=True)
class _Site:
    """One array of a function, at one point."""

    subject: Subject
    point: Arrays
    name: str
    grad: np.ndarray
    scale: float
    centre: float
    magnitude: float

    def probe(self, finding: Finding, seed: int, full: bool) -> None:
        size = float(np.abs(self.grad).max(initial=0) if full else np.linalg.norm(self.grad)) * self.scale
        for probe in with_progress(list(finding.pending), self.name.removeprefix("model/")):
            direction = self._direction(probe, seed, full)
            slope = measure_slope(
                along(self.subject, self.point, self.name, direction), self.centre, size, self.magnitude
            )
            claimed, typical = float(np.vdot(self.grad, direction)), max(size, abs(slope.value))
            miss, tolerance = abs(claimed - slope.value), slope.tolerance + 1e-7 * size
            finding.kinks += slope.kinked
            if miss > tolerance:
                # A fault is still there at a nearby point; kinks that happened to cancel are not.
                finding.pending[probe] += 1
                if finding.pending[probe] == 2:
                    finding.wrong, finding.pending = (slope.value / self.scale, claimed / self.scale), {}
                    finding.error, finding.negligible = miss / typical, False
                    return
            elif tolerance <= max(_DECISIVE * typical, _NEGLIGIBLE * self.magnitude):
                finding.kinks += finding.pending.pop(probe)
                if tolerance <= _DECISIVE * typical and typical:
                    finding.error, finding.negligible = max(finding.error, miss / typical), False

    def _direction(self, probe: int, seed: int, full: bool) -> np.ndarray:
        if not full:
            return stream(seed, "direction", probe, self.name).normal(size=self.grad.shape) * self.scale
        direction = np.zeros(self.grad.shape)
        direction.flat[probe] = self.scale
        return direction


def along(subject: Subject, point: Arrays, name: str, direction: np.ndarray) -> Callable[[float], float]:
    return lambda step: subject.value({**point, name: np.asarray(point[name] + step * direction)})


def measure_slope(line: Callable[[float], float], centre: float, size: float, magnitude: float) -> Slope:
    """The slope of `line` at 0. A shorter step clears kinks and curvature, and a longer one clears rounding."""
    best = first = _difference(line, centre, 1e-5, magnitude)
    steps = [5e-7, 2.5e-8]
    while steps and best.tolerance > max(_TIGHT * max(size, abs(best.value)), _NEGLIGIBLE * magnitude):
        step = steps.pop(0)
        slope = _difference(line, centre, step, magnitude)
        # Code that rounds to float32 is flat at a short enough step, and would seem exact there.
        if slope.tolerance < best.tolerance and not abs(slope.value - best.value) > best.tolerance:
            best = slope
        elif step == 5e-7 and slope.tolerance > 4 * best.tolerance:
            steps = [1e-3, 1e-2]
    return best._replace(kinked=first.kinked)


def _difference(line: Callable[[float], float], centre: float, step: float, magnitude: float) -> Slope:
    far_below, below, above, far_above = (line(step * share) - centre for share in (-1, -0.5, 0.5, 1))
    coarse, fine = (far_above - far_below) / (2 * step), (above - below) / step
    # Nothing for a smooth function; at a kink, the jump in its slope.
    jump = abs(far_above + far_below - 4 * (above + below)) / step
    rounding = 8 * np.finfo(float).eps * magnitude / step
    error = abs(coarse - fine) + jump + rounding
    if not math.isfinite(error):
        return Slope(0.0, math.inf, True)
    return Slope((4 * fine - coarse) / 3, _SAFETY * error, bool(jump > 100 * rounding + 1e-7 * abs(fine)))


def _typical_size(array: np.ndarray) -> float:
    finite = array[np.isfinite(array)]
    return float(np.linalg.norm(finite) / math.sqrt(finite.size)) if finite.any() else 1.0
