"""Runs side by side: the keys that differ, and each score's mean and spread over seeds and folds."""

import functools
import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from mlrun.errors import InputError
from mlrun.experiment.significance import Scores, Versus, versus
from mlrun.launchers.queue import find_run_or_sweep
from mlrun.outputs.writing import score_text
from mlrun.redaction import for_sharing
from mlrun.reporting.comparable import (
    CODE,
    CONFIRMING,
    DATA,
    INIT,
    Goal,
    Hidden,
    Ranking,
    direction,
    hidden_differences,
    rankings,
)
from mlrun.reporting.entries import Entry, as_text, is_number
from mlrun.reporting.history import changes_of
from mlrun.reporting.query import ordered
from mlrun.reporting.versus import notes_on_verdicts
from mlrun.runs.run import read_run, require_begun

REPEATS = ("seed", "data.fold")
BOOKKEEPING = ("runs_dir", "run_id", "tags", "launcher", "sweep", "trackers")
ABSENT = "-"
_FILLED_IN = re.compile(r"\$\{(data|run):\w+\}")  # by mlrun, so that the user chose nothing
_HIDDEN_NOTES = {
    DATA: f"The data differs between runs with the same data settings. {DATA} tells them apart.",
    CODE: f"The code differs between these runs. {CODE} tells them apart.",
    INIT: f"The starting weights differ between runs with one trainer.init_from. {INIT} tells them apart.",
    CONFIRMING: f"The trials of sweep.confirm come first, and are ranked apart. {CONFIRMING} marks them.",
}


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
    hidden: dict[str, str]  # stand-ins for keys, where the data or the code differs between runs
    ranked_by: Goal | None = None
    versus: Versus | None = None  # its paired difference from a baseline
    baseline: Entry | None = None  # the first run of that row
    tested: str | None = None  # the score that the difference is of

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

    def repeats(self, name: str) -> Scores:
        """Empty for runs that have not finished, since their scores may yet change."""
        finished = [entry for entry in self.entries if entry.run.status == "completed"]
        found = {(str(each.value("seed")), str(each.value("data.fold"))): each.value(name) for each in finished}
        return {repeat: value for repeat, value in found.items() if is_number(value)}

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """A key that changed on the way has each value under which one of the runs did best."""
        config = self.first.config | self.hidden
        for key in {change["key"] for change in changes_of(self.first.source)} & config.keys():
            values = dict.fromkeys(as_text(entry.config.get(key)) for entry in self.entries)
            config |= {key: " or ".join(values)} if len(values) > 1 else {}
        return config

    @functools.cached_property
    def shown(self) -> dict[str, Any]:
        """Tables and reports are passed on, so a credential in the config is left out of them."""
        return {key: for_sharing(key, value) for key, value in self.config.items()}

    def setting(self, key: str) -> str:
        return as_text(self.shown[key]) if key in self.config else ABSENT


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    keys: list[str]
    metrics: list[str]
    goal: Goal | None  # the score by which all the runs can be ranked, if there is one
    notes: list[str]  # what a reader must know before trusting the order
    named_baseline: bool

    @property
    def grouped(self) -> bool:
        return any(group.entries[1:] for group in self.groups)


def compare(
    entries: Sequence[Entry],
    metrics: Sequence[str] = (),
    group: bool = True,
    sort: str | None = None,
    baseline: Entry | None = None,
) -> Comparison:
    """Unless `sort` is given, runs whose scores are comparable stand together, with the best first."""
    hidden = hidden_differences(entries)
    parts, groups = rankings(entries, hidden), []
    for part in parts:
        alone = [Group([entry], hidden[entry.run.dir], part.goal) for entry in part.entries]
        rows = _best_first(_grouped(part, hidden) if group else alone, part.goal)
        for fresh in (True, False):  # the seeds that picked a winner must not also vouch for it
            groups += _tested(
                [row for row in rows if (CONFIRMING in row.hidden) == fresh], part.goal, metrics, baseline
            )
    keys = differing_keys(groups)
    if any(each.entries[1:] for each in groups):
        keys = [key for key in keys if key not in REPEATS]
    if sort:
        key = sort.removeprefix("-")
        values = [each.score(key).mean if "/" in key else each.first.value(key) for each in groups]
        groups = ordered(groups, values, descending=key != sort)
    ranked = [part for part in parts if part.goal]
    goal = ranked[0].goal if len(ranked) == 1 else None
    shown = list(metrics) or headline_metrics(entries)
    notes = [*_notes(ranked, keys, sort), *notes_on_verdicts(each.versus for each in groups)]
    return Comparison(groups, keys, shown, goal, notes, baseline is not None)


def _best_first(groups: list[Group], goal: Goal | None) -> list[Group]:
    if goal:
        groups = ordered(groups, [each.score(goal[0]).mean for each in groups], descending=goal[1] == "max")
    return sorted(groups, key=lambda each: each.first.run.status != "completed")


def _tested(rows: list[Group], goal: Goal | None, metrics: Sequence[str], baseline: Entry | None) -> list[Group]:
    """Sets comparable rows against the one that holds `baseline`, or else against the first."""
    asked = [(name, mode) for name in metrics if (mode := goal[1] if goal and name == goal[0] else direction(name))]
    base = next((row for row in rows if baseline is None or baseline in row.entries), None)
    if base is None:
        return rows
    name, mode = asked[0] if asked else goal or ("", "")
    if not goal or not base.repeats(name):
        if baseline:
            raise InputError(f"--baseline {baseline.name} has no final {name or 'score'}. Name a completed run.")
        return rows
    others = {place: scores for place, row in enumerate(rows) if row is not base and (scores := row.repeats(name))}
    found = dict(zip(others, versus([*others.values()], base.repeats(name), mode, baseline is None), strict=True))
    return [
        replace(row, versus=found[place], baseline=base.first, tested=name) if place in found else row
        for place, row in enumerate(rows)
    ]


def _notes(ranked: Sequence[Ranking], keys: Sequence[str], sort: str | None) -> list[str]:
    notes = [note for key, note in _HIDDEN_NOTES.items() if key in keys]
    if ranked[1:]:
        how = "so this order is no ranking" if sort else "so each is ranked only among those like it"
        notes.append(f"These runs are not all scored on the same data by the same measure, {how}.")
    for part in ranked:
        if part.goal and not sort and any(entry.monitor != part.goal[0] for entry in part.entries):
            notes.append(f"Runs that differ in their loss or monitor are ranked by {part.goal[0]}, which they share.")
    return list(dict.fromkeys(notes))


def headline_metrics(entries: Sequence[Entry]) -> list[str]:
    """Validation and test scores, or those of training for a run that has none."""
    names: dict[str, None] = {}
    for entry in entries:
        held_out = [name for name in entry.scores if not name.startswith("train/")]
        trained = [name for name in entry.scores if not name.endswith("/lr") and "/grad_norm" not in name]
        names |= {name: None for name in (entry.monitor, *(held_out or trained)) if name in entry.scores}
    return sorted(names, key=lambda name: name.startswith("test/"))


def differing_keys(groups: Sequence[Group]) -> list[str]:
    configs = [_settings(group.config) for group in groups if group.config]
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


def find_baseline(reference: str, entries: Sequence[Entry], runs_dir: Path) -> Entry:
    """By its name in the table, or as any run is named. A sweep stands for its best trial."""
    if listed := dict(zip(short_names(entries), entries, strict=True)).get(reference):
        return listed
    run = find_run_or_sweep(reference, runs_dir)
    run = read_run(run.dir / run.record.winner) if run.record.winner else require_begun(run)
    return next((entry for entry in entries if entry.run.dir == run.dir), Entry.of(run))


def short_names(entries: Sequence[Entry]) -> list[str]:
    """Trials of one sweep go by their own names."""
    one_sweep = len({entry.name.rpartition("/")[0] for entry in entries}) == 1
    names = [entry.run.id if one_sweep else entry.name for entry in entries]
    return names if len(set(names)) == len(names) else [str(entry.run.dir) for entry in entries]


def changes_text(entry: Entry) -> str:
    """What a run's resumes changed. The keys beside its score hold their values at the best step."""
    return "; ".join(
        f"{each['key']} {as_text(each['old'])} to {as_text(each['new'])} after step {each['step']:,}"
        for each in shown_changes(entry)
    )


def shown_changes(entry: Entry) -> list[dict[str, Any]]:
    changes = changes_of(entry.source)
    return [each | {side: for_sharing(each["key"], each.get(side)) for side in ("old", "new")} for each in changes]


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key.partition(".")[0] not in BOOKKEEPING}


def _grouped(ranking: Ranking, hidden: Hidden) -> list[Group]:
    """An unfinished run is not averaged with finished ones, nor a run with another of the same seed and fold."""
    groups: dict[tuple[str, int], Group] = {}
    taken: dict[tuple[str, str], int] = {}
    for entry in ranking.entries:
        # Runs that were changed alike repeat one experiment, on whichever side of the change each did best.
        changes = changes_of(entry.source)
        settings = _settings(entry.config) | hidden[entry.run.dir] | {each["key"]: None for each in changes}
        repeat = json.dumps([settings.pop(key, None) for key in REPEATS])
        setup = json.dumps([settings or str(entry.run.dir), entry.run.status, changes], sort_keys=True)
        taken[setup, repeat] = copy = taken.get((setup, repeat), -1) + 1
        groups.setdefault((setup, copy), Group([], hidden[entry.run.dir], ranking.goal)).entries.append(entry)
    return list(groups.values())
