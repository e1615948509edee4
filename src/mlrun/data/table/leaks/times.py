"""Finding the column that puts a table's rows in time order."""

import re
from typing import NamedTuple

import numpy as np

from mlrun.data.table.kinds import ENOUGH_ROWS, infer_input, read_values
from mlrun.data.table.leaks.sample import HEAD, Column, Sample, correlation, ranks

# These match a name's words, joined by spaces.
_CALENDAR = re.compile(r"(.* )?(year|yr|season|date|time|timestamp|datetime|ts|month|yearmonth|quarter|period)( .*)?")
_COUNTED = re.compile(r"(t|time|timestamp|date|day|week|month|quarter|year|period|hour)( ?(step|index|no|number))?")
# A date such as that of birth says what a thing is like, and new rows are no later by it.
_ATTRIBUTE = re.compile(r"birth|\bdob\b|born|built|found(ed|ing)|remod|vintage|model|manufact|expir")
_WITHIN_A_YEAR = {"quarter": 1 / 4, "month": 1 / 12, "week": 1 / 53, "day": 1 / 372, "hour": 1 / 372 / 24}
_FEW = 5  # different times, below which the latest would be too large a part to hold out


class Time(NamedTuple):
    names: list[str]  # the column, and any that count within its years; none if only the rows' order tells
    similarity: float  # of the targets in rows that are close in time


def is_named_for_time(column: Column) -> bool:
    return bool(_CALENDAR.fullmatch(" ".join(column.words))) or is_time_number(column)


def is_time_number(column: Column) -> bool:
    """Whether a column is named for time, and holds years, 202401, 20240131, Unix times, or steps in order."""
    name, values = " ".join(column.words), column.known
    if column.kind != "number" or not len(values) or not (_CALENDAR.fullmatch(name) or _COUNTED.fullmatch(name)):
        return False
    spans = ((1500, 2100), (190001, 210012), (19000101, 21001231), (6e8, 4e9), (6e11, 4e12))
    if _CALENDAR.fullmatch(name) and any(low <= values.min() <= values.max() <= high for low, high in spans):
        return True
    if name in ("year", "yr") and 40 <= values.min() <= values.max() <= 99:
        return True
    if name == "date" and 400101 <= values.min() <= values.max() <= 991231:
        return True
    head = values[:HEAD]
    steps = np.diff(head)[np.diff(head) != 0]
    regular = len(steps) >= ENOUGH_ROWS and np.mean(np.isclose(steps, np.median(steps), rtol=0.05, atol=0)) >= 0.9
    return bool(_COUNTED.fullmatch(name) and regular and (np.sign(steps) == np.sign(steps[0])).all())


def find_time(sample: Sample) -> Time | None:
    """A column of times that the file is in order of, or by which the target drifts."""
    found = []
    for column in sample.columns.values():
        dated = column.kind == "date"
        if not (dated or is_time_number(column)) or _ATTRIBUTE.search(" ".join(column.words)):
            continue
        if len(column.known) < max(ENOUGH_ROWS, 0.9 * len(column.values)):
            continue
        parts = _parts_of_years(sample, column)
        times = _combined(sample, [column.name, *parts], {name: each.values for name, each in sample.columns.items()})
        distinct, known = len(np.unique(times)), ~np.isnan(times)
        if distinct < _FEW:
            continue
        steps = np.diff(times[known])
        forward = max(np.mean(steps >= 0), np.mean(steps <= 0))
        # Ties are shuffled, or whatever else the file is sorted by would pass for drift.
        shuffled = np.random.default_rng(0).permutation(np.flatnonzero(known))
        places = sample.places[shuffled[np.argsort(times[shuffled], kind="stable")]]
        similarity = sample.similarity(places[:-1], places[1:])
        # Years in no order are an attribute, such as a car's age, unless each has one row.
        series = dated or column.known.min() > 2100 or forward >= 0.8 or distinct >= 0.9 * len(times)
        if (forward >= 0.98 and distinct >= ENOUGH_ROWS) or (series and similarity >= 0.1):
            found.append((forward >= 0.98, dated, similarity, Time([column.name, *parts], similarity)))
    return max(found)[-1] if found else _unmarked(sample)


def _unmarked(sample: Sample) -> Time | None:
    """A series without a column of times, in which the target and most measurements stay close to the row before's."""
    head = np.arange(min(HEAD, len(sample.rows)))
    if sample.classes or len(head) < 100 or not _wanders(sample.y[head]):
        return None
    measured = [each.values[head] for each in sample.columns.values() if each.kind == "number" and each.distinct >= 50]
    if sum(map(_wanders, measured)) < max(2, len(measured) / 2) or any(map(_is_sorted_in_blocks, measured)):
        return None
    return Time([], 0.0)  # so that a repeated id, which would explain it too, comes first


def _is_sorted_in_blocks(values: np.ndarray) -> bool:
    values = values[~np.isnan(values)]
    steps = np.diff(values)
    return len(steps) > 50 and any(
        np.mean(each >= 0) > 0.85 and each.min() < -np.ptp(values) / 2 for each in (steps, -steps)
    )


def _wanders(values: np.ndarray) -> bool:
    """Whether values change smoothly, and neither always one way, as in a sorted file, nor in runs."""
    values = values[~np.isnan(values)]
    steps = np.diff(values)
    if len(steps) <= 50 or np.mean(steps != 0) <= 0.3:
        return False
    ranked, turning = ranks(values), min(np.mean(steps > 0), np.mean(steps < 0))
    if turning <= 0.02 or correlation(ranked[:-1], ranked[1:]) <= 0.9:
        return False
    # What nearly always grows, as prices do, must also be smooth about its trend.
    place = np.linspace(-1, 1, len(values))
    rest = values - np.polyval(np.polyfit(place, values, 3), place)
    return bool(turning > 0.15 or correlation(rest[:-1], rest[1:]) > 0.9)


def read_times(sample: Sample, time: Time) -> np.ndarray:
    """The time of each row of the table, with NaN for none."""
    if not time.names:
        return np.arange(sample.table.rows, dtype=float)
    values = {name: read_values(sample.table, infer_input(sample.table, name)) for name in time.names}
    return _combined(sample, time.names, values)


def _parts_of_years(sample: Sample, column: Column) -> list[str]:
    if not column.is_whole or column.known.max() > 2100 or column.known.min() < 1500:
        return []
    parts = {each.words[0]: each.name for each in sample.columns.values() if len(each.words) == 1 and each.is_whole}
    coarse = next((word for word in ("month", "week", "quarter") if word in parts), None)
    words = [coarse, "day", "hour"] if coarse == "month" and "day" in parts else [coarse]
    return [parts[word] for word in words if word in parts]


def _combined(sample: Sample, names: list[str], values: dict[str, np.ndarray]) -> np.ndarray:
    return values[names[0]] + sum(values[name] * _WITHIN_A_YEAR[sample.columns[name].words[0]] for name in names[1:])
