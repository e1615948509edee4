"""Choosing and ordering runs."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from mlrun.errors import InputError, suggest
from mlrun.reporting.entries import Entry, as_text, is_number
from mlrun.runs.record import STATUSES

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Condition:
    key: str
    sign: str
    text: str

    @classmethod
    def parse(cls, written: str) -> "Condition":
        match = re.fullmatch(r"\s*([^<>=!]+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", written, re.DOTALL)
        if not match or (match[2] in _ORDERS and _number(match[3]) is None):
            raise InputError(
                f"--where: cannot read '{written}'. Write it as model=mlp or 'val/loss<0.1', in quotes for < and >."
            )
        return cls(*match.groups())

    def holds(self, entry: Entry) -> bool:
        value, number = entry.value(self.key), _number(self.text)
        if self.sign in _ORDERS:
            return (size := _size(value)) is not None and number is not None and _ORDERS[self.sign](size, number)
        if is_number(value) and number is not None:
            same = value == number or as_text(value) == as_text(number)
        elif isinstance(value, str):
            same = value == self.text or fnmatchcase(value, self.text.replace("[", "[[]"))
        else:
            same = as_text(value).replace(" ", "").lower() == self.text.replace(" ", "").lower()
        return same != (self.sign == "!=")


@dataclass(frozen=True)
class Query:
    statuses: Sequence[str] = ()  # any of these
    tags: Sequence[str] = ()  # all of these
    conditions: Sequence[Condition] = ()
    sort: str | None = None  # with a minus sign first, from the largest down
    limit: int | None = None

    @classmethod
    def parse(
        cls, statuses: Sequence[str], tags: Sequence[str], where: Sequence[str], sort: str | None, limit: int | None
    ) -> "Query":
        statuses = [status.strip() for each in statuses for status in each.split(",")]
        for status in statuses:
            if status not in STATUSES:
                raise InputError(f"--status: there is no status '{status}'. {suggest(status, STATUSES, 'statuses')}")
        return cls(statuses, tags, [Condition.parse(each) for each in where], sort, limit)

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys([*(each.key for each in self.conditions), *filter(None, [self.sort_key])]))

    @property
    def sort_key(self) -> str | None:
        return self.sort and self.sort.removeprefix("-")

    def checked(self, entries: Sequence[Entry]) -> "Query":
        """With its keys as the runs name them."""
        conditions = [replace(each, key=known_key(each.key, entries)) for each in self.conditions]
        return replace(self, conditions=conditions, sort=known_sort(self.sort, entries))

    def apply(self, entries: Sequence[Entry]) -> list[Entry]:
        chosen = [
            entry
            for entry in entries
            if (not self.statuses or entry.run.status in self.statuses)
            and all(tag in entry.tags for tag in self.tags)
            and all(condition.holds(entry) for condition in self.conditions)
        ]
        if not self.sort_key:
            return chosen[-self.limit :] if self.limit else chosen
        values = [entry.value(self.sort_key) for entry in chosen]
        return ordered(chosen, values, descending=self.sort != self.sort_key)[: self.limit]


def ordered(items: Sequence[Any], values: Sequence[Any], descending: bool) -> list[Any]:
    """Either way, those without a value come last."""
    ranks = {n: (1, as_text(value)) if (size := _size(value)) is None else (0, size) for n, value in enumerate(values)}
    present = sorted((n for n in ranks if values[n] is not None), key=ranks.__getitem__, reverse=descending)
    return [items[n] for n in (*present, *(n for n in ranks if values[n] is None))]


def known_key(key: str, entries: Sequence[Entry]) -> str:
    """The key as the runs name it, as val/loss for val_loss. A misspelt one would look like an empty result."""
    if not entries or any(entry.value(key) is not None or key in entry.keys() for entry in entries):  # noqa: SIM118
        return key
    from mlrun.tasks.metric_names import monitor_among, split_of

    name, scores = key.removeprefix("last/"), {name for entry in entries for name in entry.scores}
    if split_of(name)[0] and (meant := monitor_among(name, scores)) in scores:
        return f"{key.removesuffix(name)}{meant}"
    recent = {each for entry in entries[-200:] for each in entry.keys()}  # noqa: SIM118
    ending = sorted(each for each in recent if each.endswith((f".{key}", f"/{key}")) and each[:5] != "last/")
    ending.sort(key=lambda each: each.startswith(("train/", "test/")))
    hint = f"Did you mean '{ending[0]}'?" if ending else suggest(key, recent)
    hint = hint if hint.startswith("Did") else "Name a config key such as optimizer.lr, or a metric: val/loss."
    raise InputError(f"No run has '{key}'. {hint}")


def known_sort(sort: str | None, entries: Sequence[Entry]) -> str | None:
    if not sort or not (key := sort.removeprefix("-")):
        return None
    return sort.removesuffix(key) + known_key(key, entries)


def _size(value: Any) -> float | None:
    """A finite number, or text that spells one, as a script's argument 0.10 does."""
    number = _number(value) if isinstance(value, str) else value
    return number if is_number(number) else None


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
