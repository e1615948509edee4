"""A run as a row of a table: its config and its scores, each by one flat key."""

import functools
import json
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlrun.config.recorded import read_config
from mlrun.errors import InputError
from mlrun.launchers.queue import Queue, find_run_or_sweep
from mlrun.reporting.history import at_best_step
from mlrun.runs.record import RunRecord, is_trial
from mlrun.runs.run import Run, list_runs

log = logging.getLogger(__name__)

_ARGUMENTS = "command.args."


@dataclass(frozen=True)
class Entry:
    name: str  # as a command takes it: ID, or SWEEP/TRIAL
    run: Run
    source: Run  # whose config and scores these are: the run's own, or for a sweep its best trial's

    @classmethod
    def of(cls, run: Run) -> "Entry":
        return cls(f"{run.dir.parent.name}/{run.id}" if is_trial(run.dir) else run.id, run, run)

    @property
    def record(self) -> RunRecord:
        return self.source.record

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """As it stood at the best checkpoint, so that a score is shown beside the settings that earned it."""
        return at_best_step(read_config(self.source.dir), self.source) if self.record.has_begun else {}

    @functools.cached_property
    def scores(self) -> dict[str, float | None]:
        """Those of the best checkpoint, which is also the one that the test split scores."""
        run = self.source
        tested = {name: value for name, value in run.metrics.items() if name.startswith("test/")}
        best = run.best["metrics"] if run.best else run.metrics
        return best | tested | best  # a script may test as it goes, so its best step has a test score of its own

    @property
    def tags(self) -> list[str]:
        return self.source.tags or self.run.tags

    @property
    def monitor(self) -> str:
        return self.record.monitor or "train/loss"

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        record = self.record
        return {
            "id": self.name,
            "status": self.run.status,
            "created": self.run.record.created,
            "engine": record.engine,
            "model": record.model or None,
            "data": record.data or None,
            "tier": record.tier or None,
            "step": self.source.step,
            "host": record.host,
        }

    def value(self, key: str) -> Any:
        """A fact such as `status`, a score such as `val/loss` or `last/val/loss`, or a config key. Else None."""
        if "/" in key:
            return self.source.metrics.get(key[5:]) if key.startswith("last/") else self.scores.get(key)
        if key in (facts := self.facts):
            return facts[key]
        return self.config.get(key, self.config.get(f"{key}.name", self.config.get(_ARGUMENTS + key)))

    def keys(self) -> Iterable[str]:
        yield from (*self.facts, *self.scores, *(f"last/{name}" for name in self.source.metrics))
        yield from (spelling for key in self.config for spelling in (key, key.removesuffix(".name"), as_typed(key)))


def as_typed(key: str) -> str:
    """A command's arguments go by their own names."""
    return key.removeprefix(_ARGUMENTS)


def as_text(value: Any) -> str:
    """As it would be typed in an override."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        return f"[{','.join(map(as_text, value))}]"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def _runs_in(folder: Path) -> list[Run]:
    runs, problems = list_runs(folder)
    for problem in problems:
        log.warning("%s", problem)
    return runs


def gather(references: Sequence[str], runs_dir: Path) -> list[Entry]:
    """The named runs, or all of them, with a sweep's trials in its place."""
    queue, entries = Queue(), list[Entry]()
    for run in [find_run_or_sweep(each, runs_dir) for each in references] or _runs_in(runs_dir):
        members = sorted(_runs_in(run.dir), key=lambda trial: trial.id) if run.record.is_sweep else [run]
        entries += [Entry.of(queue.observed(each)) for each in members]
    if not entries:
        raise InputError(f"No run has begun in {', '.join(references) or runs_dir}. Try `mlrun train conf=digits_mlp`.")
    return list({each.run.dir: each for each in entries}.values())
