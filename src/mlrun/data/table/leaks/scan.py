"""Looks a table over before it is split, and says what was found."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mlrun.data.equal_rows import find_copies
from mlrun.data.listing import shown, some
from mlrun.data.table.chunk import Chunk
from mlrun.data.table.leaks.ids import Id, find_id, is_code
from mlrun.data.table.leaks.sample import Column, Sample, comparable, correlation, take_sample
from mlrun.data.table.leaks.target_copies import find_target_copies
from mlrun.data.table.leaks.times import Time, find_time
from mlrun.data.table.target import Target
from mlrun.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    sample: Sample
    time: Time | None
    ids: dict[str, Id]
    copies: np.ndarray | None = None  # as find_copies gives them
    codes: list[str] = field(default_factory=list)  # columns of numbers that are categories
    trending: list[str] = field(default_factory=list)  # columns of numbers that grow or shrink with time

    def is_id(self, name: str) -> bool:
        return name in self.ids and not self.ids[name].is_input


def scan_table(table: Chunk, roles: Mapping[str, str], target: Target, rows: np.ndarray) -> Findings:
    """Finds ids, time order and equal rows, and refuses a copy of the target. `roles` is as in `choose_split`."""
    found = _look(table, roles, target, rows)
    inputs = _inputs(found, roles)
    # The cheapest to compare come first. Which rows are equal does not depend on the order.
    compared = sorted(inputs, key=lambda column: (column.kind != "number", -column.distinct))
    names = [*(column.name for column in compared), *target.names]
    by_chance = "data.text" not in roles.values()  # which does not write the same sentence twice
    copies = find_copies(rows, [partial(comparable, table, name) for name in names], by_chance) if inputs else None
    if copies is not None and np.mean(copies != np.arange(len(rows))) > 0.01:
        # Copied along with its row, an id no longer looks like one.
        again = _look(table, roles, target, rows[copies == np.arange(len(rows))])
        repeated = {name: each for name, each in found.ids.items() if _spans_more(each, rows, copies)}
        unique = {name: Id(name) for name, each in again.ids.items() if name in found.ids or each.groups is None}
        found = dataclasses.replace(again, ids=unique | repeated)
    _check_target(found, roles, target)
    codes = [each.name for each in _inputs(found, roles) if each.name not in roles and is_code(each)]
    return dataclasses.replace(found, copies=copies, codes=codes, trending=_trending(found, roles))


def _look(table: Chunk, roles: Mapping[str, str], target: Target, rows: np.ndarray) -> Findings:
    names = [name for name in table.columns if roles.get(name) not in ("data.target", "data.weight")]
    first = target.parts[0] if target.parts else target
    sample = take_sample(table, names, rows, first.y.reshape(len(first.y), -1)[rows, 0], bool(first.classes))
    time = find_time(sample)
    timed = bool(time) or "data.time_by" in roles.values()
    columns = [each for each in sample.columns.values() if roles.get(each.name) != "data.time_by"]
    ids = {each.name: found for each in columns if (found := find_id(sample, each, timed))}
    ids |= {name: each._replace(is_input=True) for name, each in ids.items() if roles.get(name) == "data.text"}
    if len(names) == 1:  # a lone column is meant as the input, even if it counts the rows
        ids = {}
    return Findings(sample, time, ids)


def _spans_more(found: Id, rows: np.ndarray, copies: np.ndarray) -> bool:
    """Whether an id has groups that hold more than the copies of one row, and keep those together."""
    if found.groups is None:
        return False
    groups = found.groups[rows]
    return len(np.unique(groups)) < int(np.count_nonzero(copies == np.arange(len(rows))))


def _inputs(found: Findings, roles: Mapping[str, str]) -> list[Column]:
    asked = ("data.keep", "data.categorical", "data.text", "data.time_by")
    columns = found.sample.columns.values()
    return [
        each for each in columns if roles.get(each.name) in asked or not (each.name in roles or found.is_id(each.name))
    ]


def _trending(found: Findings, roles: Mapping[str, str]) -> list[str]:
    columns = found.sample.columns
    clock = next((name for name in columns if roles.get(name) == "data.time_by"), None)
    if not clock and not found.time:
        return []
    clock = clock or next(iter(found.time.names if found.time else []), None)
    times, trending = columns[clock].values if clock else found.sample.places.astype(float), []
    for name, column in columns.items():
        known = ~np.isnan(column.values + times)
        if known.any() and correlation(column.values[known], times[known]) > 0.7:
            trending.append(name)
    return trending


def _check_target(found: Findings, roles: Mapping[str, str], target: Target) -> None:
    sample, certain = found.sample, []
    inputs = [each for each in _inputs(found, roles) if roles.get(each.name) != "data.text"]
    targets = target.y.reshape(len(target.y), -1)[sample.rows[sample.places]].astype(float)
    timed = bool(found.time) or "data.time_by" in roles.values()
    shared = target.classes or ((0, 1) if target.task == "classification" else ())
    labelled = [part.classes for part in target.parts] or [shared] * len(target.names)
    for name, y, labels in zip(target.names[:20], targets.T, labelled, strict=False):
        for each in find_target_copies(inputs, Column(name, "number", y), labels, timed):
            if all(roles.get(column) in ("data.keep", "data.time_by") for column in each.names):
                continue
            if each.certain and not any(roles.get(column) == "data.keep" for column in each.names):
                certain.append(each)
            elif not each.certain:
                message = "%s: %s %s. If that will not be known for new rows, add it to data.ignore; else to data.keep."
                log.warning(message, sample.table.path, _columns(each.names), each.finding)
    if certain:
        findings = "; ".join(f"{_columns(each.names)} {each.finding}" for each in certain[:5])
        names = [each.names[0] if len(each.names) == 1 else f"one of {some(each.names)}" for each in certain]
        raise InputError(
            f"{sample.table.path}: {findings}. The validation score would say nothing about new rows. Add "
            f"{some(dict.fromkeys(names), 20)} to data.ignore; or to data.keep, if known before the target is."
        )


def _columns(names: list[str]) -> str:
    return f"the column {shown(names[0])}" if len(names) == 1 else f"the columns {some(map(shown, names))}"
