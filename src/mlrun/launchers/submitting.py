"""Handing jobs to a launcher, and keeping the runs' records in step with what it accepts."""

import functools
import os
import time
from collections.abc import Sequence
from pathlib import Path

from mlrun.errors import InputError, users_code
from mlrun.launchers.base import Launcher
from mlrun.launchers.job import Job
from mlrun.launchers.submissions import JOB_ID, Submission, submission_path, write_submission
from mlrun.runs.record import has_record
from mlrun.runs.run import Run, read_run, set_status


def submit(launcher: Launcher, jobs: Sequence[Job], parallel: int | None = None) -> tuple[list[str], InputError | None]:
    """The ids of the first jobs, which were accepted, and why any others were not."""
    before, ids = [list(map(set_queued, job.folders)) for job in jobs], list[str]()
    cluster, user = functools.cache(launcher.cluster), str(os.getuid())
    for logs in {job.log.parent for job in jobs}:
        logs.mkdir(parents=True, exist_ok=True)
    try:
        with users_code(f"The {launcher.name} launcher failed"):
            for job, job_id in zip(jobs, launcher.submit(jobs, parallel) if jobs else (), strict=True):
                if not JOB_ID.fullmatch(job_id):
                    raise ValueError(f"a job's id must match {JOB_ID.pattern}, and {job_id!r} does not")
                log = str(launcher.log_of(job, job_id))
                submission = Submission(job_id, cluster(), user, log, time.time(), launcher=launcher.name)
                for folder in job.folders:
                    write_submission(folder, submission)
                ids.append(job_id)
    except InputError as refusal:
        for run in (run for runs in before[len(ids) :] for run in runs if run):
            set_status(run.dir, run.status, run.error)
        return ids, refusal
    return ids, None


def set_queued(folder: Path) -> Run | None:
    """Forgets the run's last job. Returns the run as it was, if it has a record."""
    submission_path(folder).unlink(missing_ok=True)
    if not has_record(folder):
        return None
    run = read_run(folder)
    set_status(folder, "queued")
    return run
