"""What submitit runs: a job, and then a requeue if it was told to make way or can take a waiting trial.

Slurm does not count a requeue as a submission, so that is how a sweep passes the limit on submitted jobs.
"""

import contextlib
import dataclasses
import json
import logging
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from submitit.helpers import DelayedSubmission

from mlrun.errors import MlrunError
from mlrun.files import read_regular, write_json
from mlrun.launchers.backlog import Backlog
from mlrun.launchers.job import Job
from mlrun.launchers.slurm import commands
from mlrun.launchers.submissions import is_cancelled, read_submission, write_submission
from mlrun.runs.run import Run, set_status


@dataclass(frozen=True)
class SlurmJob:
    job: Job
    max_requeues: int
    earlier_restarts: int = 0  # those that it spent on other trials

    def __call__(self) -> None:
        # submitit's handlers would requeue without saving, and they ignore the TERM that pre-emption sends.
        # `Job.run` replaces the others.
        signal.signal(signal.SIGCONT, signal.SIG_DFL)
        logging.getLogger("submitit").setLevel(logging.WARNING)
        logging.getLogger("submitit").propagate = False
        current = self
        if self.job._in_sweep and self._assignment.exists():
            name, restarts = json.loads(read_regular(self._assignment))
            job = dataclasses.replace(self.job, folder=self.job.folder.with_name(name))
            current = SlurmJob(job, self.max_requeues, restarts)
        current.job.run(current._on_end)

    def checkpoint(self) -> DelayedSubmission:
        """For a signal that comes before `__call__`, when there is nothing to save: submitit requeues."""
        return DelayedSubmission(self)

    def _on_end(self, run: Run, received: int | None) -> None:
        if run.status == "interrupted":
            self._requeue(run, received)
        elif self.job._in_sweep and run.status in ("completed", "pruned", "failed"):
            with contextlib.suppress(OSError, MlrunError):  # `mlrun resume` submits what is left
                self._take_another(run.dir)

    def _requeue(self, run: Run, received: int | None) -> None:
        print(f"Saved at step {run.step:,} on signal {received}.", flush=True)
        job = commands.own_job()
        if is_cancelled(run.dir) or received == signal.SIGINT or not commands.is_running(job):
            return
        if _restarts() - self.earlier_restarts >= self.max_requeues:
            set_status(run.dir, "interrupted", f"The job has used its launcher.max_requeues of {self.max_requeues}.")
            return
        set_status(run.dir, "queued")
        print(f"Requeueing job {job}.", flush=True)
        if not commands.requeue(job):
            set_status(run.dir, "interrupted", f"Slurm refused to requeue job {job}.")

    def _take_another(self, ended: Path) -> None:
        backlog, submission = Backlog(ended.parent), read_submission(ended)
        if not backlog.names() or not submission or submission.cancelled or not commands.is_running(submission.job):
            return
        if (name := next(filter(backlog.take, backlog.names()), None)) is None:
            return
        write_json(self._assignment, [name, _restarts() + 1])
        write_submission(ended.with_name(name), submission._replace(submitted=time.time()))
        write_submission(ended, submission._replace(cancelled=True))  # the job is no longer that trial's
        print(f"Requeueing job {submission.job} for {name}.", flush=True)
        if not commands.requeue(submission.job):
            backlog.add(name)

    @property
    def _assignment(self) -> Path:
        """The file that names the trial which this job has taken, and its count of restarts as it begins that."""
        return Backlog(self.job.folder.parent).folder / f"job-{commands.own_job()}.json"


def _restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", "0"))
