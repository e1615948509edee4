"""What a launcher knows of a run's job, added to what the run's folder says."""

import contextlib
import functools
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from mlrun.config.options import option_class
from mlrun.errors import InputError
from mlrun.launchers.base import JobStatus
from mlrun.launchers.submissions import Submission, own_log, read_submission
from mlrun.runs.record import has_record
from mlrun.runs.run import Run, amended, find_folder, read_run, unstarted

# srun has the last word in a log, but of its lines only an error other than an exit code explains anything.
_SRUN_NOISE = re.compile(r"srun: (?!error)|srun: .*Exited with exit code")


class Queue:
    """One look at the jobs, taken when it is first needed. Where no launcher can be asked, the folder's word stands."""

    def __init__(self) -> None:
        self.taken = time.time()
        self.messages: set[str] = set()  # about the runs that have been observed, for one who waits for them
        self._caches: defaultdict[str, dict[Any, Any]] = defaultdict(dict)
        self._cluster = functools.cache(lambda launcher: launcher.cluster())

    def status(self, submission: Submission) -> JobStatus | None:
        try:
            launcher = option_class("launcher", submission.launcher)
        except InputError:  # its package is not installed here
            return None
        if submission.cluster and submission.cluster != self._cluster(launcher):
            return None
        status = launcher.status(submission, self._caches[submission.launcher])
        if status and status.state == "ended" and submission.submitted > self.taken:  # too new for this look
            return JobStatus("queued")
        return status

    def holds(self, submission: Submission) -> bool:
        """Whether the job is known to be waiting or running."""
        status = self.status(submission)
        return status is not None and status.state != "ended"

    def observed(self, run: Run) -> Run:
        if run.status not in ("queued", "interrupted", "lost") or not (submission := read_submission(run.dir)):
            return run
        job = self.status(submission)
        if job is None:
            if run.status == "queued":
                cluster = submission.cluster or f"The {submission.launcher} launcher"
                self.messages.add(
                    f"{cluster} does not answer here, so a lost job will not show. Waiting by the folder."
                )
            return run
        if job.state == "ended":
            # Read again, since the job may have ended well after the first reading.
            run = read_run(run.dir, job_is_live=False) if has_record(run.dir) else unstarted(run.dir, "lost")
            return amended(run, error=run.error or _cause(run.dir, submission)) if run.status == "lost" else run
        if submission.cancelled:
            return run
        if job.state == "queued" and job.requeued and run.step:
            self.messages.add(f"{run.id} is back in the queue, and will go on from step {run.step:,}.")
        if job.state == "queued" and job.reason:
            self.messages.add(f"Waiting in the queue. {job.reason}")
        return amended(run, run.record.current_status(run.dir, job_is_live=True))


def find_run_or_sweep(reference: str, runs_dir: Path) -> Run:
    """By folder, id, a unique prefix of an id, or `latest`. A trial is SWEEP/TRIAL."""
    return Queue().observed(read_run(find_folder(reference, runs_dir)))


def _cause(folder: Path, submission: Submission) -> str:
    job = submission.job
    if log := own_log(folder, submission):
        with contextlib.suppress(OSError), log.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 2000))
            lines = file.read().decode(errors="replace").strip().splitlines()
            telling = [line for line in lines if not _SRUN_NOISE.match(line)] or lines
            return f"Job {job} ended without saving. Its log, {submission.log}, ends: {''.join(telling[-1:])}"
    return f"Job {job} left the queue without a log. It was cancelled, or its node cannot see this folder."
