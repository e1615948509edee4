"""Deleting runs and sweeps, where their folders and their launcher allow it."""

import contextlib
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from mlrun.errors import InputError
from mlrun.files import partial_path
from mlrun.launchers.queue import Queue, find_run_or_sweep
from mlrun.launchers.submissions import job_home, read_submission, submission_path
from mlrun.outputs.overwriting import require_unused
from mlrun.runs.record import PENDING, has_record, is_trial, pending_path
from mlrun.runs.run import list_runs, read_run
from mlrun.runs.takeover import take_lock


def removable(references: Sequence[str], runs_dir: Path) -> dict[Path, str]:
    """Each folder, with a word on what is in it."""
    folders = dict(_removable(reference, runs_dir) for reference in references)
    require_unused(list(folders), runs_dir)
    return folders


def remove(folders: Collection[Path]) -> None:
    for folder in folders:
        _removable(str(folder), folder.parent)  # it may have been resumed since it was listed
    for folder in folders:
        _remove(folder)
        _remove(job_home(folder))
        submission_path(folder).unlink(missing_ok=True)


def size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in () if folder.is_symlink() else os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _remove(folder: Path) -> None:
    """The folder leaves the listing at once and under its lock, so no resume or half-deleted run is left there."""
    if _is_behind_a_link(folder):
        return
    try:
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            hidden = partial_path(folder)
            lock = take_lock(folder)
            try:
                folder.rename(hidden)
            finally:
                lock.release()
            shutil.rmtree(hidden)
        if not _is_behind_a_link(pending_path(folder)):
            pending_path(folder).unlink(missing_ok=True)
    except BlockingIOError:
        raise InputError(f"{folder.name} is running. Stop it first, with `mlrun cancel`.") from None
    except OSError as error:
        raise InputError(f"Cannot remove {error.filename or folder}: {error.strerror}.") from error


def _is_behind_a_link(path: Path) -> bool:
    """Whether one of the folders that mlrun keeps beside the runs has been made to lead elsewhere."""
    return path.parent.name in (PENDING, ".slurm") and path.parent.is_symlink()


def _removable(reference: str, runs_dir: Path) -> tuple[Path, str]:
    named = has_record(Path(reference)) or has_record(runs_dir / reference)
    try:
        run = find_run_or_sweep(reference, runs_dir)
    except InputError as problem:
        raise InputError(f"{problem} rm deletes only what it can read." if named else str(problem)) from None
    if is_trial(run.dir):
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
