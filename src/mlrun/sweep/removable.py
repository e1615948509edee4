"""Whether a run or a sweep may be deleted, going by its folder and by its launcher."""

import os
from pathlib import Path

from mlrun.errors import InputError
from mlrun.launchers.queue import Queue, find_run_or_sweep
from mlrun.launchers.submissions import read_submission
from mlrun.runs.record import has_record
from mlrun.runs.run import list_runs, read_run


def removable(reference: str, runs_dir: Path) -> tuple[Path, str]:
    """The folder, and a word on what is in it."""
    named = has_record(Path(reference)) or has_record(runs_dir / reference)
    try:
        run = find_run_or_sweep(reference, runs_dir)
    except InputError as problem:
        raise InputError(f"{problem} rm deletes only what it can read." if named else str(problem)) from None
    if os.path.isfile(run.dir.parent / "plan.json"):
        sweep = read_run(run.dir.parent).id
        raise InputError(f"{run.id} is a trial, which its sweep would only train again. Remove the sweep, {sweep}.")
    if Path.cwd().is_relative_to(run.dir.resolve()):
        raise InputError(f"The working directory is inside {run.id}. Leave it first.")
    queue, is_sweep = Queue(), run.record.is_sweep
    trials = list_runs(run.dir)[0] if is_sweep else []
    for each in (run, *trials):
        status = queue.observed(each).status
        # A stopped sweep's unstarted trials also read as queued, but no job waits for them.
        if status == "running" or (status == "queued" and read_submission(each.dir)):
            raise InputError(f"{run.id} is {status}. Stop it first, with `mlrun cancel {os.path.relpath(run.dir)}`.")
    return run.dir, f"a sweep of {len(trials):,} trials" if is_sweep else run.status
