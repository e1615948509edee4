"""Runs side by side: the keys that differ, and each score's mean and spread over seeds and folds."""

import csv
import io
import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlrun.results.output import score_text, spreadsheet_text
from mlrun.results.viewing.entries import Entry, as_text, is_number
from mlrun.results.viewing.query import ordered

REPEATS = ("seed", "data.fold")
BOOKKEEPING = ("runs_dir", "run_id", "tags", "launcher", "sweep", "trackers")
ABSENT = "-"
_FILLED_IN = re.compile(r"\$\{(data|run):\w+\}")  # by mlrun, so that the user chose nothing


class Score(NamedTuple):
    mean: float | None
    std: float | None  # of the sample
    runs: int

    def __str__(self) -> str:
        spread = f" ± {self.std:.2g}" if self.std is not None else ""
        return ABSENT if self.mean is None else score_text(self.mean) + spread


@dataclass(frozen=True)
class Group:
    entries: list[Entry]

    @property
    def first(self) -> Entry:
        return self.entries[0]

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys(tag for entry in self.entries for tag in entry.tags))

    def score(self, name: str) -> Score:
        values = [value for entry in self.entries if is_number(value := entry.value(name))]
        spread = statistics.stdev(values) if values[1:] else None
        return Score(statistics.mean(values) if values else None, spread, len(values))

    def setting(self, key: str) -> str:
        return as_text(self.first.config[key]) if key in self.first.config else ABSENT


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    keys: list[str]
    metrics: list[str]

    @property
    def grouped(self) -> bool:
        return any(group.entries[1:] for group in self.groups)

    @property
    def _engines(self) -> dict[str, list[str]]:
        """A column for when a device was simulated, which is never left unsaid."""
        known = [group.first.details for group in self.groups]
        return {"engine": [each.engine_label for each in known]} if any(each.simulated for each in known) else {}

    def document(self) -> dict[str, Any]:
        rows = [
            {
                "runs": [entry.name for entry in group.entries],
                "status": group.first.run.status,
                "simulated": group.first.details.simulated,
                "tags": group.tags,
                "config": {key: group.first.config[key] for key in self.keys if key in group.first.config},
                "metrics": {
                    name: dict(zip(("mean", "std", "count"), group.score(name), strict=True)) for name in self.metrics
                },
            }
            for group in self.groups
        ]
        return {"keys": self.keys, "metrics": self.metrics, "rows": rows}

    def cells(self) -> list[list[str]]:
        """For reading, the header first. Columns that say nothing are left out."""
        names = short_names([group.first for group in self.groups])
        columns = {
            "run": [
                name + f" +{len(g.entries) - 1}" * bool(g.entries[1:])
                for name, g in zip(names, self.groups, strict=True)
            ],
            "status": [group.first.run.status for group in self.groups],
            **self._engines,
            "tags": [", ".join(group.tags) for group in self.groups],
        }
        if set(columns["status"]) == {"completed"}:
            del columns["status"]
        if len(set(columns["tags"])) == 1:
            del columns["tags"]
        columns |= {key: [group.setting(key) for group in self.groups] for key in self.keys}
        columns |= {"count": [str(len(group.entries)) for group in self.groups]} if self.grouped else {}
        columns |= {name: [str(group.score(name)) for group in self.groups] for name in self.metrics}
        return [list(columns), *map(list, zip(*columns.values(), strict=True))]

    def markdown(self) -> str:
        header, *rows = ([_markdown_text(cell) for cell in row] for row in self.cells())
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    def csv(self) -> str:
        """With every digit, and the spread in columns of its own."""
        parts = ["", " std"] if self.grouped else [""]
        rows: list[list[Any]] = [["run", "status", "tags", *self.keys, "count"]]
        rows[0] += [name + part for name in self.metrics for part in parts]
        for group in self.groups:
            config, names = group.first.config, " ".join(entry.name for entry in group.entries)
            settings = [config.get(key, "") for key in self.keys]
            settings = [each if is_number(each) else as_text(each) for each in settings]
            scores = [value for name in self.metrics for value in group.score(name)[: len(parts)]]
            rows.append([names, group.first.run.status, ", ".join(group.tags), *settings, len(group.entries), *scores])
        for name, cells in self._engines.items():
            rows = [[*row, cell] for row, cell in zip(rows, [name, *cells], strict=True)]
        text = io.StringIO()
        csv.writer(text).writerows([spreadsheet_text(c) if isinstance(c, str) else c for c in row] for row in rows)
        return text.getvalue()


def compare(
    entries: Sequence[Entry], metrics: Sequence[str] = (), group: bool = True, sort: str | None = None
) -> Comparison:
    """Best first, where all the runs monitor the same thing and no `sort` is given."""
    groups = _grouped(entries) if group else [Group([entry]) for entry in entries]
    keys = differing_keys([each.first for each in groups])
    if any(each.entries[1:] for each in groups):
        keys = [key for key in keys if key not in REPEATS]
    watched = goal(entries)
    if sort:
        key = sort.removeprefix("-")
        values = [each.score(key).mean if "/" in key else each.first.value(key) for each in groups]
        groups = ordered(groups, values, descending=key != sort)
    elif watched:
        groups = ordered(groups, [each.score(watched[0]).mean for each in groups], descending=watched[1] == "max")
        groups.sort(key=lambda each: each.first.run.status != "completed")
    return Comparison(groups, keys, list(metrics) or headline_metrics(entries))


def goal(entries: Sequence[Entry]) -> tuple[str, str] | None:
    """What all the runs monitor, and whether min or max is better."""
    goals = {(entry.monitor, entry.details.mode) for entry in entries if entry.details.mode}
    return goals.pop() if len(goals) == 1 else None


def headline_metrics(entries: Sequence[Entry]) -> list[str]:
    """Validation and test scores, or those of training for a run that has none."""
    names: dict[str, None] = {}
    for entry in entries:
        held_out = [name for name in entry.scores if not name.startswith("train/")]
        trained = [name for name in entry.scores if not name.endswith("/lr") and "/grad_norm" not in name]
        names |= dict.fromkeys([*[entry.monitor] * (entry.monitor in entry.scores), *(held_out or trained)])
    return sorted(names, key=lambda name: name.startswith("test/"))


def differing_keys(entries: Sequence[Entry]) -> list[str]:
    configs = [_settings(entry) for entry in entries if entry.config]
    keys = dict.fromkeys(key for config in configs for key in config)
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    differing = [key for key in keys if len({json.dumps(config.get(key, ())) for config in configs}) > 1]
    if all(each.get("trainer.microbatch_size") == each.get("trainer.batch_size") for each in configs):
        differing = [key for key in differing if key != "trainer.microbatch_size"]

    def follows_name(key: str) -> bool:
        """Another optimizer has other keys, which says no more than its name does."""
        section = key.partition(".")[0]
        name, target = f"{section}.name", f"{section}._target_"
        alike = len({json.dumps(config[key]) for config in configs if key in config}) == 1
        having = {str(config.get(target, config.get(name))) for config in configs if key in config}
        lacking = {str(config.get(target, config.get(name))) for config in configs if key not in config}
        return key != name and not key.endswith("_target_") and alike and having.isdisjoint(lacking)

    def follows_data(key: str) -> bool:
        return all(_FILLED_IN.fullmatch(str(config[key])) for config in configs if key in config)

    kept = [key for key in differing if not follows_name(key) and not follows_data(key)]
    return sorted(kept, key=lambda key: sections.index(key.partition(".")[0]))


def short_names(entries: Sequence[Entry]) -> list[str]:
    """Trials of one sweep go by their own names."""
    one_sweep = len({entry.name.rpartition("/")[0] for entry in entries}) == 1
    names = [entry.run.id if one_sweep else entry.name for entry in entries]
    return names if len(set(names)) == len(names) else [str(entry.run.dir) for entry in entries]


def _settings(entry: Entry) -> dict[str, Any]:
    return {key: value for key, value in entry.config.items() if key.partition(".")[0] not in BOOKKEEPING}


def _grouped(entries: Sequence[Entry]) -> list[Group]:
    """An unfinished run is not averaged with finished ones, nor a run with another of the same seed and fold."""
    groups: dict[tuple[str, int], Group] = {}
    taken: dict[tuple[str, str], int] = {}
    for entry in entries:
        settings = _settings(entry)
        repeat = json.dumps([settings.pop(key, None) for key in REPEATS])
        kind = json.dumps([settings or str(entry.run.dir), entry.run.status], sort_keys=True)
        taken[kind, repeat] = copy = taken.get((kind, repeat), -1) + 1
        groups.setdefault((kind, copy), Group([])).entries.append(entry)
    return list(groups.values())


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
