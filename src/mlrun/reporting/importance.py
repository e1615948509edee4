"""How much each setting matters to a score."""

import bisect
import math
from collections.abc import Hashable, Sequence
from typing import Any

from mlrun.reporting.entries import as_text, is_number


def importance(values: Sequence[Any], scores: Sequence[float]) -> float | None:
    """The share of the variation in the runs' ranks that a setting explains by itself, beyond what chance would.

    It is the eta squared of a Kruskal-Wallis test: ranks keep one diverged run from deciding it. None without
    two values of the setting, or if no two runs share one.
    """
    ranks, levels = _ranks(scores), dict[Hashable, list[float]]()
    for level, rank in zip(_levels(values), ranks, strict=True):
        levels.setdefault(level, []).append(rank)
    runs, middle = len(ranks), (len(ranks) - 1) / 2
    total = sum((rank - middle) ** 2 for rank in ranks)
    if not 1 < len(levels) < runs or not total:
        return None
    within = sum((rank - mean) ** 2 for each in levels.values() for mean in [sum(each) / len(each)] for rank in each)
    return max(0.0, 1 - within / (runs - len(levels)) / (total / (runs - 1)))


def _levels(values: Sequence[Any]) -> Sequence[Hashable]:
    """A number that was drawn at random is cut into ranges with equally many runs."""
    if not all(map(is_number, values)) or 2 * len(set(values)) <= len(values):
        return [as_text(value) for value in values]
    ranges = round(math.sqrt(len(values)))
    return [int(rank * ranges / len(values)) for rank in _ranks(values)]


def _ranks(values: Sequence[float]) -> list[float]:
    """From 0. Equal values share the mean of theirs."""
    ordered = sorted(values)
    return [(bisect.bisect_left(ordered, value) + bisect.bisect_right(ordered, value) - 1) / 2 for value in values]
