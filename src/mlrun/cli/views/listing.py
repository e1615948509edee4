"""The rows of `mlrun ls`."""

import dataclasses
from pathlib import Path
from typing import Any

from mlrun.cli.terminal import number, say
from mlrun.cli.views.columns import print_columns
from mlrun.errors import InputError
from mlrun.launchers.queue import Queue, find_run_or_sweep
from mlrun.reporting.entries import Entry, as_text
from mlrun.reporting.history import changes_of
from mlrun.runs.run import Run, list_runs
from mlrun.sweep.leaderboard import document, ranked, winner
from mlrun.sweep.state import SweepState

_MOST_PROBLEMS = 10


@dataclasses.dataclass(frozen=True)
class _Listed(Entry):
    more: dict[str, Any] = dataclasses.field(default_factory=dict)  # for --json
    progress: str = ""
    mean: float | None = None  # of a sweep's best setting


def list_entries(sweep: str | None, runs_dir: Path, unfold: bool) -> list[_Listed]:
    queue, entries = Queue(), []
    if sweep is not None:
        found = find_run_or_sweep(sweep, runs_dir)
        if not found.record.is_sweep:
            raise InputError(f"{found.id} is one run, and has no trials. Use `mlrun show {found.id}`.")
        return _trials(found, queue, prefix="")
    runs, problems = list_runs(runs_dir)
    for run in runs:
        try:
            if not run.record.is_sweep:
                seen = queue.observed(run)
                entries.append(_Listed(seen.id, seen, seen))
            else:
                entries += _trials(run, queue, f"{run.id}/") if unfold else [_folded(run, queue)]
        except InputError as problem:
            problems.append(problem)
    for each in problems[:_MOST_PROBLEMS]:
        say(f"Note: {each}", "yellow")
    if rest := problems[_MOST_PROBLEMS:]:
        say(f"Note: {len(rest):,} more folders cannot be read either.", "yellow")
    return entries


def _trials(sweep: Run, queue: Queue, prefix: str) -> list[_Listed]:
    state = SweepState(sweep.dir)
    runs = [state.run(each, queue) for each in range(state.plan.trials)]
    return [_Listed(prefix + run.id, run, run, {"overrides": state.overrides(n)}) for n, run in enumerate(runs)]


def _folded(sweep: Run, queue: Queue) -> _Listed:
    state = SweepState(sweep.dir).refresh(queue=queue)
    shown, best = document(state, state.status(sweep), brief=True), winner(ranked(state))
    sweep = dataclasses.replace(sweep, status=shown["status"])
    progress = f"{state.plan.trials - len(state.unfinished()):,}/{state.plan.trials:,} trials"
    return _Listed(sweep.id, sweep, state.run(best.trials[0]) if best else sweep, shown, progress, best and best.mean)


def print_entries(entries: list[_Listed], asked: list[str], of_sweep: bool) -> None:
    def cell(value: Any, key: str) -> str:
        return number(value) if value is None or "/" in key else as_text(value)

    runs = [entry.source for entry in entries]
    records = [run.record for run in runs]
    columns = {
        "id": [entry.name for entry in entries],
        "status": [entry.run.status for entry in entries],
        "engine": [each.engine_label for each in records],
        "model": [each.model for each in records],
        "data": [each.data for each in records],
        "step": [entry.progress or f"{entry.run.step:,}" for entry in entries],
    }
    scores = [entry.value(entry.monitor) if entry.mean is None else entry.mean for entry in entries]
    monitors = {entry.monitor for entry, score in zip(entries, scores, strict=True) if score is not None}
    columns[next(iter(monitors)) if len(monitors) == 1 else "best"] = [
        f"{entry.monitor} {number(score)}" if len(monitors) > 1 and score is not None else number(score)
        for entry, score in zip(entries, scores, strict=True)
    ]
    columns |= {
        key: [cell(each.value(key), key) for each in entries] for key in asked if key not in (*columns, "created")
    }
    if of_sweep:
        for key in dict.fromkeys(key for entry in entries for key in entry.more["overrides"]):
            columns[key] = [cell(entry.more["overrides"].get(key), key) for entry in entries]
    elif any(entry.tags for entry in entries):
        columns["tags"] = [",".join(entry.tags) for entry in entries]
    if any(changes := [",".join(dict.fromkeys(each["key"] for each in changes_of(run))) for run in runs]):
        columns["changed"] = changes
    kept = [*asked, "engine"] if any(run.simulated for run in runs) else asked  # a simulated device is always named
    optional = [name for name in ("engine", "data", "step", "model") if name not in kept]
    print_columns([list(columns), *zip(*columns.values(), strict=True)], optional)
