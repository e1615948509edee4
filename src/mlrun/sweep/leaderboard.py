"""Ranking a sweep's settings by their best monitored value, averaged over seeds and folds."""

import contextlib
import csv
import io
import statistics
from pathlib import Path
from typing import Any, NamedTuple, cast

from mlrun.errors import InputError
from mlrun.experiment.significance import Scores, Versus, as_document, versus
from mlrun.files import read_regular, write_atomically
from mlrun.launchers.queue import Queue
from mlrun.outputs.writing import spreadsheet_text
from mlrun.runs.run import read_run, set_status, summary
from mlrun.sweep.plan import as_text, trial_name
from mlrun.sweep.state import SweepState

_WORST_FIRST = ("failed", "lost", "pruned", "running", "interrupted", "queued", "completed")


class Row(NamedTuple):
    trials: tuple[int, ...]
    overrides: dict[str, Any]
    status: str  # completed only if every repeat is
    mean: float | None
    std: float | None  # of the sample
    runs: int  # how many values were averaged
    changed: bool = False  # whether `overrides` holds settings that a trial was given on a resume of its own
    searched: "Row | None" = None  # where this row is of fresh seeds, the setting as the search scored it


def ranked(state: SweepState) -> list[Row]:
    """Best first. A setting that lacks a repeat comes after all that have every one, however lucky its others were.

    Once the leading settings have been run on fresh seeds they come first, and have those scores alone.
    """
    plan, rows = state.plan, []
    fresh = [state.trials[number] for number, slot in enumerate(plan.slots) if slot.fresh_seed is not None]
    is_confirmed = all(trial.status in ("completed", "failed") for trial in fresh) and not state.confirmations_due()
    for index in range(plan.points):
        if (point := state.point(index)) is None:
            continue
        row = _row(state, plan.trials_of(index), plan.settings(point))
        if is_confirmed and (again := plan.trials_of(index, confirming=True)):
            row = _row(state, again, plan.settings(point))._replace(searched=row)
        rows.append(row)
    sign = 1 if state.mode == "min" else -1
    return sorted(
        rows, key=lambda row: (not _is_whole(row), not row.searched, row.mean is None, sign * (row.mean or 0))
    )


def _row(state: SweepState, numbers: tuple[int, ...], settings: dict[str, Any]) -> Row:
    trials = [state.trials[number] for number in numbers]
    values = [each.value for each in trials if each.value is not None and each.status in ("completed", "pruned")]
    status = min((each.status for each in trials), key=_WORST_FIRST.index)
    mean, std = statistics.fmean(values) if values else None, statistics.stdev(values) if values[1:] else None
    changes = {key: value for each in trials for key, value in each.changed}
    return Row(numbers, settings | changes, status, mean, std, len(values), bool(changes))


def winner(rows: list[Row]) -> Row | None:
    return rows[0] if rows and _is_whole(rows[0]) else None


def against_winner(state: SweepState, rows: list[Row]) -> dict[tuple[int, ...], Versus]:
    """By its trials, each other whole setting's paired difference from the best."""
    if not (best := winner(rows)):
        return {}

    def repeat(number: int) -> tuple[Any, Any]:
        settings = state.plan.repeat_settings(number)
        return (settings.get("seed"), settings.get("data.split_seed")), settings.get("data.fold")

    def scores(row: Row) -> Scores:
        return {repeat(number): cast(float, state.trials[number].value) for number in row.trials}

    others = [row for row in rows[1:] if _is_whole(row) and bool(row.searched) == bool(best.searched)]
    found = versus([*map(scores, others)], scores(best), state.mode, picked_by_score=True)
    return {row.trials: each for row, each in zip(others, found, strict=True)}


def _is_whole(row: Row) -> bool:
    return row.status == "completed" and row.runs == len(row.trials)


def publish(state: SweepState) -> dict[str, Any]:
    """Writes leaderboard.csv and best.yaml, and returns what the sweep's run.json says of the results."""
    rows = ranked(state)
    write_atomically(state.folder / "leaderboard.csv", _csv(state, rows))
    best = winner(rows)
    if best:
        config = state.trial_folder(best.trials[0]) / "config.yaml"
        # In someone else's sweep, a link could have one of this user's files copied in.
        if not config.is_symlink() and not config.parent.is_symlink():
            write_atomically(state.folder / "best.yaml", _config_file(state, best.trials[0]))
    return {"winner": best and trial_name(best.trials[0]), "step": sum(trial.step for trial in state.trials)}


def conclude(state: SweepState) -> None:
    """Publishes the results of a sweep that no driver holds, and records its status."""
    set_status(state.folder, state.outcome(), **publish(state))


def republish(trial: Path) -> None:
    """After a trial was resumed by its own folder, so that the sweep names the winner that its listing shows."""
    with contextlib.suppress(OSError, InputError):  # `mlrun resume` writes the same
        state = SweepState(trial.parent).refresh(queue=Queue())
        if not state.with_jobs() and read_run(state.folder).status != "running":
            conclude(state)


def _config_file(state: SweepState, number: int) -> bytes:
    path, point = state.trial_folder(number) / "config.yaml", state.point_at(number)
    if not state.plan.moved or point is None:
        return read_regular(path)
    from mlrun.sweep.configs import trial_config  # which loads NumPy, and listings do not
    from mlrun.sweep.relocation import config_file_now

    return config_file_now(path, trial_config(state.plan, point, number, state.folder, threads=1))


def document(state: SweepState, status: str, queue: Queue | None = None, brief: bool = False) -> dict[str, Any]:
    """What `--json` prints of a sweep. Its two long lists are iterators."""

    def trial(number: int) -> dict[str, Any]:
        return {**summary(state.run(number, queue)), "overrides": state.overrides(number)}

    def entry(row: Row) -> dict[str, Any]:
        scores: dict[str, Any] = {"mean": row.mean, "std": row.std, "count": row.runs}
        if row.changed:
            scores["changed"] = True
        if row.searched:
            scores |= {"confirmed": True, "search": entry(row.searched)}
        return {"overrides": row.overrides, "status": row.status, **scores, "trials": [*map(trial_name, row.trials)]}

    rows, file = ranked(state), state.folder / "best.yaml"
    best = winner(rows)
    shown = {
        "id": state.folder.name,
        "dir": str(state.folder),
        "kind": "sweep",
        "status": status,
        "simulated": state.plan.layout.simulated,
        "monitor": state.monitor or None,
        "mode": state.mode if state.monitor else None,
        "counts": dict(state.counts()),
        "best": best and {**trial(best.trials[0]), **entry(best), "config": str(file) if file.exists() else None},
    }
    if brief:
        return shown
    found = against_winner(state, rows)
    board = (entry(row) | ({"versus": as_document(found[row.trials])} if row.trials in found else {}) for row in rows)
    return shown | {"leaderboard": board, "trials": map(trial, range(state.plan.trials))}


def _csv(state: SweepState, rows: list[Row]) -> bytes:
    keys = list(dict.fromkeys(key for row in rows for key in row.overrides))
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(map(_cell, ["rank", *keys, "monitor", "mean", "std", "count", "status", "trials"]))
    for rank, row in enumerate(rows, 1):
        settings = [row.overrides.get(key, "") for key in keys]
        scores = ["" if score is None else score for score in (row.mean, row.std, row.runs)]
        names = " ".join(map(trial_name, row.trials))
        marks = {row.status: True, "confirmed": row.searched, "changed": row.changed}
        status = ", ".join(mark for mark, holds in marks.items() if holds)
        table.writerow(map(_cell, [rank, *settings, state.monitor, *scores, status, names]))
    return text.getvalue().encode(errors="replace")


def _cell(value: Any) -> str:
    return spreadsheet_text(value) if isinstance(value, str) else as_text(value)
