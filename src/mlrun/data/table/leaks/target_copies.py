"""Columns that give the target away, as a copy of it or something worked out from it does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlrun.data.listing import shown
from mlrun.data.table.kinds import ENOUGH_ROWS
from mlrun.data.table.leaks.sample import Column, correlation, ranks

# In a table with fewer rows or columns, an exact rule is as likely to be the very thing that is to be learnt.
_MANY_ROWS, _MANY_COLUMNS = 300, 5
_MOST_TERMS = 200  # columns that are searched for a sum


class TargetCopy(NamedTuple):
    names: list[str]
    finding: str  # what follows the names in a sentence
    certain: bool


def find_target_copies(
    columns: list[Column], target: Column, labels: Sequence[object], timed: bool
) -> list[TargetCopy]:
    """Columns that give the target away, far beyond chance. `labels` are its classes, if it has any."""
    y, found = target.values, []
    if len(y) < ENOUGH_ROWS or target.distinct < 2:
        return []
    shares = np.unique(y, return_counts=True)[1] / len(y)
    if -len(y) * shares @ np.log(shares) < np.log(max(len(columns), 1)) + 12:
        return []  # the target says so little that some column may match it by luck
    large = len(y) >= _MANY_ROWS and len(columns) >= _MANY_COLUMNS
    for column in columns:
        related = _names_match(column, target)
        tests = _of_classes(column, y.astype(int), labels, related, large) if labels else None
        findings = list(tests or _of_quantity(column, target, related, large, timed))
        if findings:
            finding, certain = max(findings, key=lambda each: each[1])
            found.append(TargetCopy([column.name], finding, certain and len(columns) > 1))
    if not labels and not found and (terms := _terms_of(columns, y)):
        found.append(TargetCopy(terms, "give the target exactly, by a sum or a product", large))
    return found


def _names_match(column: Column, target: Column) -> bool:
    return set(target.words) < set(column.words) or set(column.words) < set(target.words)


def _of_classes(
    column: Column, y: np.ndarray, labels: Sequence[object], related: bool, large: bool
) -> Iterator[tuple[str, bool]]:
    filled = ~np.isnan(column.values)
    patterns = () if filled.all() else ((filled, "filled", 0.25), (~filled, "empty", 0.9))
    for rows, state, share in patterns:
        counts = np.bincount(y[rows], minlength=len(labels))
        label, total = int(counts.argmax()), int(np.count_nonzero(y == counts.argmax()))
        unlikely = counts[label] * np.log(len(y) / max(total, 1)) > 12 and rows.mean() <= 0.98
        if unlikely and counts[label] >= 0.97 * rows.sum() and counts[label] >= share * total and total < 0.9 * len(y):
            yield f"is {state} only for the class {shown(labels[label])}", True
    if len(column.known) < ENOUGH_ROWS or column.distinct < 2:
        return
    values, y = column.known, y[filled]
    if np.bincount(y).max() > len(y) - 10:
        return
    levels = np.unique(values, return_inverse=True)[1]
    if column.distinct <= len(labels) + 1 and column.distinct <= len(y) / 4:
        agreement, recall = _agreement(levels, y)
        if recall >= 0.9 and agreement >= 0.93:
            yield f"is the target under other names, in {agreement:.0%} of the rows", agreement >= 0.965
        if related and column.distinct == 2:
            for label in np.flatnonzero(np.bincount(y) >= 10).tolist():
                if _agreement(levels, (y == label).astype(int))[1] >= 0.98:
                    yield f"marks the class {shown(labels[label])}", True
        return
    usual = levels == np.bincount(levels).argmax()
    if len(labels) == 2 and usual.sum() >= 9 and _agreement(usual.astype(int), y)[1] >= 0.98:
        yield "has one value for one class, and others for the other", True
    if column.kind == "category":
        if column.distinct <= len(y) / 10 and _agreement(levels, y)[1] >= 0.995:
            yield "settles the class by itself", large or related
    elif len(labels) <= len(y) / 10:
        means = np.bincount(y, values) / np.maximum(np.bincount(y), 1)
        if correlation(means[y], values) >= 0.998:
            yield "is the target as a number", True
        elif _best_threshold(levels, y) >= 0.99 if len(labels) == 2 else _is_cut(values, y):
            yield "settles the class by a threshold", large or related


def _of_quantity(column: Column, target: Column, related: bool, large: bool, timed: bool) -> Iterator[tuple[str, bool]]:
    filled = ~np.isnan(column.values)
    values, y = column.known, target.values[filled]
    if len(y) < ENOUGH_ROWS or column.distinct < 2 or column.kind == "date" or not np.ptp(y):
        return
    few = 2 < column.distinct <= len(y) / 10 or (related and column.distinct <= len(y) / 4)
    if few and _is_cut(y, np.unique(values, return_inverse=True)[1]):
        yield "is the target in bands", column.distinct == len(np.unique(y)) or related or large
    if column.kind != "number" or column.distinct < 10:
        return
    order, target_order = ranks(values), ranks(y)
    if correlation(order, target_order) < 0.9:
        return
    # Over time, two quantities that both grow are in the same order, and a value is close to the day before's.
    place = np.arange(len(y), dtype=float)
    trending = timed and not related and correlation(place, target_order) > 0.98
    pairs = [(values, y)] + [(np.log(a), b) for a, b in ((values, y), (y, values)) if a.min() > 0]
    closeness = max(correlation(*pair) for pair in (pairs if trending else [*pairs, (order, target_order)]))
    if closeness >= (0.99999 if trending else 0.999 if timed else 0.995):
        least = 0.99995 if timed else 0.995 if related else 0.998 if large else 0.9999
        yield ("is the target on another scale", True) if closeness >= least else ("closely follows the target", False)
    # Cells that were corrected since hide a copy from a correlation, but leave most neighbours in order.
    steps = np.diff(values[np.unique(y, return_index=True)[1]])
    if len(steps) >= 100 and not trending and max(np.mean(steps > 0), np.mean(steps < 0)) >= 0.93:
        yield "is the target on another scale, in nearly every row", True


def _agreement(levels: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The accuracy of answering each level's usual class: over all rows, and on average over the classes."""
    width, sizes = y.max() + 1, np.bincount(y)
    cells, counts = np.unique(levels * width + y, return_counts=True)
    order = np.argsort(counts / sizes[cells % width], kind="stable")
    usual = np.zeros(levels.max() + 1, int)
    usual[cells[order] // width] = cells[order] % width  # the last one written stays
    right = usual[levels] == y
    return float(right.mean()), float((np.bincount(y, right)[sizes > 0] / sizes[sizes > 0]).mean())


def _best_threshold(levels: np.ndarray, y: np.ndarray) -> float:
    """The accuracy of the best cut between ordered levels, on average over two classes."""
    below = np.cumsum(np.bincount(levels, np.where(y, 1 / y.sum(), -1 / (len(y) - y.sum()))))
    return float(0.5 + np.abs(below).max() / 2)


def _is_cut(values: np.ndarray, levels: np.ndarray) -> bool:
    """Whether each level has a range of the values to itself."""
    low, high = np.full(levels.max() + 1, np.inf), np.full(levels.max() + 1, -np.inf)
    np.minimum.at(low, levels, values)
    np.maximum.at(high, levels, values)
    low, high = np.sort(low[np.isfinite(low)]), np.sort(high[np.isfinite(high)])
    return bool((high[:-1] < low[1:]).all()) and np.bincount(levels).max() <= len(levels) - 10


def _terms_of(columns: list[Column], y: np.ndarray) -> list[str]:
    """Up to four columns of which the target is a weighted sum or product, as a total is of its parts."""
    numbers = [each for each in columns if each.kind == "number" and len(each.known) == len(y) and each.distinct > 2]
    positive = [each for each in numbers if each.known.min() > 0 and y.min() > 0]
    for terms, scale in ((numbers, np.asarray), (positive, np.log)):
        if 2 <= len(terms) <= min(_MOST_TERMS, len(y) / 10):
            x = scale(np.column_stack([*(each.values for each in terms), y]))
            x = (x - x.mean(0)) / x.std(0)
            weights = np.linalg.lstsq(x[:, :-1], x[:, -1], rcond=1e-8)[0]
            used = np.flatnonzero(np.abs(weights) > 1e-3)
            if 2 <= len(used) <= 4 and np.std(x[:, used] @ weights[used] - x[:, -1]) < 2e-3:
                return [terms[index].name for index in used]
    return []
