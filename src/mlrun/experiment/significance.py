"""Whether settings really differ: paired t intervals over seeds and folds, with Holm's correction.

Student's t is summed here from its finite series, since SciPy would be the largest dependency for this one function.
"""

import bisect
import functools
import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

ALPHA = 0.05
MOST_SEEDS = 100  # a difference that needs more is too small to matter beside the noise
_POWER = statistics.NormalDist().inv_cdf(0.8)

Scores = Mapping[tuple[Hashable, Hashable], float]  # by seed and fold


class Versus(NamedTuple):
    """One setting against the baseline."""

    difference: float  # the mean of its score minus the baseline's
    low: float | None  # the 95% interval of this difference by itself, which takes two pairs
    high: float | None
    pairs: int
    wins: int
    p_value: float | None  # before the correction
    verdict: Literal["better", "worse", "unclear"] = "unclear"
    more_seeds: int | None = None  # about how many would settle an unclear one, unless that is over MOST_SEEDS


def versus(rows: Sequence[Scores], baseline: Scores, mode: str, picked_by_score: bool) -> list[Versus]:
    """The chance that any row which truly equals the baseline is called different is at most ALPHA.

    A baseline that was picked for its score could have been any row, so then every pair of rows counts as tested.
    """
    sign = 1 if mode == "max" else -1
    found = [_paired(row, baseline, sign) for row in rows]
    tests = math.comb(len(rows) + 1, 2) if picked_by_score else len(rows)
    for p_value, place in sorted((each.p_value, n) for n, each in enumerate(found) if each.p_value is not None):
        if p_value > ALPHA / tests:
            break
        found[place] = found[place]._replace(verdict="better" if sign * found[place].difference > 0 else "worse")
        tests -= 1
    for place, (row, each) in enumerate(zip(rows, found, strict=True)):
        if each.verdict == "unclear" and each.high is not None:
            seeds = len({seed for seed, _ in row.keys() & baseline.keys()})
            error = (each.high - each.difference) / _critical(ALPHA, each.pairs - 1)
            found[place] = each._replace(more_seeds=_more_seeds(each, error, seeds, ALPHA / tests))
    return found


def as_document(found: Versus | None) -> dict[str, Any] | None:
    return found._asdict() if found else None


def _paired(row: Scores, baseline: Scores, sign: int) -> Versus:
    gaps = [score - baseline[repeat] for repeat, score in row.items() if repeat in baseline]
    pairs, wins = len(gaps), sum(sign * gap > 0 for gap in gaps)
    if not gaps:
        return Versus(statistics.mean(row.values()) - statistics.mean(baseline.values()), None, None, 0, 0, None)
    mean = sum(gap / pairs for gap in gaps)
    if pairs == 1:
        return Versus(mean, None, None, pairs, wins, None)
    error = math.hypot(*(gap - mean for gap in gaps)) / math.sqrt(pairs * (pairs - 1))
    margin = error * _critical(ALPHA, pairs - 1)
    p_value = _two_tails(abs(mean) / error, pairs - 1) if error else float(mean == 0)
    return Versus(mean, mean - margin, mean + margin, pairs, wins, p_value)


def _more_seeds(found: Versus, error: float, seeds: int, level: float) -> int | None:
    """For an 80% chance of a verdict, if the difference and its spread are truly as measured."""

    def settles(more: int) -> bool:
        pairs = math.ceil(found.pairs * (seeds + more) / seeds)
        t = abs(found.difference) / error * math.sqrt(pairs / found.pairs)
        return t > _POWER and _two_tails(t - _POWER, pairs - 1) <= level

    more = 1 + bisect.bisect_left(range(1, MOST_SEEDS + 1), True, key=settles) if error else math.inf
    return int(more) if more <= MOST_SEEDS else None


def _two_tails(t: float, freedom: int) -> float:
    """The chance that Student's t lies beyond ±t."""
    angle = math.atan(t / math.sqrt(freedom))
    odd, cosine = freedom % 2, math.cos(angle)
    term, series = cosine**odd, 0.0
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= cosine**2 * (power + 1) / (power + 2)
    inside = 2 / math.pi * (angle + math.sin(angle) * series) if odd else math.sin(angle) * series
    return max(0.0, 1 - inside)


@functools.cache
def _critical(level: float, freedom: int) -> float:
    """The t whose two tails hold `level`."""
    low, high = 0.0, 1 / level
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _two_tails(middle, freedom) > level else (low, middle)
    return high
