"""`mlrun ls`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from mlrun.cli.choosing import Sort, Status, Tag, Where
from mlrun.cli.columns import print_columns
from mlrun.cli.completion import run_names
from mlrun.cli.terminal import Json, RunsDir, flag, number, reporting, say
from mlrun.errors import InputError
from mlrun.files import to_json
from mlrun.launchers.queue import Queue, find_run_or_sweep
from mlrun.reporting.entries import Entry, as_text
from mlrun.reporting.history import changes_of
from mlrun.reporting.query import Query, require_known
from mlrun.runs.run import Run, list_runs, summary
from mlrun.sweep.leaderboard import document, ranked, winner
from mlrun.sweep.state import SweepState

_MOST_PROBLEMS = 10


@dataclasses.dataclass(frozen=True)
class _Listed(Entry):
    more: dict[str, Any] = dataclasses.field(default_factory=dict)  # for --json
    progress: str = ""
    mean: float | None = None  # of a sweep's best setting


def ls(
    sweep: Annotated[
        str | None, typer.Argument(metavar="SWEEP", help="List this sweep's trials.", autocompletion=run_names)
    ] = None,
    status: Status = None,
    tag: Tag = None,
    where: Where = None,
    sort: Sort = None,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", min=1, metavar="N", help="The newest N, or the top N.")
    ] = None,
    column: Annotated[list[str] | None, typer.Option(metavar="KEY", help="Also show this key or metric.")] = None,
    trials: Annotated[bool, flag("--trials", help="List every sweep's trials in its place.")] = False,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """List runs and sweeps, oldest first.

    For example: `mlrun ls --where model=mlp --sort -val/accuracy -n 5`
    """
    with reporting(as_json):
        query = Query.parse(status or (), tag or (), where or (), sort, limit)
        everything = _entries(sweep, runs_dir, trials)
        require_known(column or (), everything)
        entries: list[Any] = query.apply(everything)
        if as_json:
            # A line for each, since JSON is written several times faster without indenting.
            print("[" + ",\n".join(to_json(summary(each.run) | each.more) for each in entries) + "]")
        elif entries:
            _print(entries, [*query.keys, *(column or ())], of_sweep=sweep is not None)
        elif everything:
            say(f"None of the {len(everything):,} meets these conditions.")
        else:
            say(f"There are no runs in {runs_dir}. Try `mlrun train conf=digits_mlp`.")


def _entries(sweep: str | None, runs_dir: Path, unfold: bool) -> list[_Listed]:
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


def _print(entries: list[_Listed], asked: list[str], of_sweep: bool) -> None:
    def cell(value: Any, key: str) -> str:
        return number(value) if value is None or "/" in key else as_text(value)

    runs = [entry.source for entry in entries]
    known = [run.record for run in runs]
    columns = {
        "id": [entry.name for entry in entries],
        "status": [entry.run.status for entry in entries],
        "engine": [each.engine_label for each in known],
        "model": [each.model for each in known],
        "data": [each.data for each in known],
        "step": [entry.progress or f"{entry.run.step:,}" for entry in entries],
    }
    scores = [entry.value(entry.monitor) if entry.mean is None else entry.mean for entry in entries]
    monitors = {entry.monitor for entry, score in zip(entries, scores, strict=True) if score is not None}
    columns[next(iter(monitors)) if len(monitors) == 1 else "best"] = [
        f"{entry.monitor} " * (len(monitors) > 1 and score is not None) + number(score)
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
    # A simulated device is never left unsaid.
    optional = ["engine"] * (not any(run.simulated for run in runs)) + ["data", "step", "model"]
    print_columns(
        [list(columns), *zip(*columns.values(), strict=True)], [name for name in optional if name not in asked]
    )
