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
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from submitit.helpers import DelayedSubmission

from mlrun.errors import MlrunError
from mlrun.files import read_regular, write_json
from mlrun.launchers.backlog import Backlog
from mlrun.launchers.job import decode_job
from mlrun.launchers.slurm import commands
from mlrun.launchers.submissions import is_cancelled, read_submission, write_submission
from mlrun.runs.run import Run, read_or_unstarted, set_status
from mlrun.runs.signals import catching_signals


@dataclass(frozen=True)
class SlurmJob:
    encoded: str
    max_requeues: int

    def __call__(self) -> None:
        # submitit's handlers would requeue without saving, and they ignore the TERM that pre-emption sends.
        with catching_signals() as stop:
            signal.signal(signal.SIGCONT, signal.SIG_DFL)
            logging.getLogger("submitit").setLevel(logging.WARNING)
            logging.getLogger("submitit").propagate = False
            job, earlier_restarts = decode_job(self.encoded), 0  # those that it spent on other trials
            if job._in_sweep and _assignment(job.folder).exists():
                name, earlier_restarts = json.loads(read_regular(_assignment(job.folder)))
                job = dataclasses.replace(job, folder=job.folder.with_name(name), others=())

            def on_end(run: Run) -> None:
                if run.status == "interrupted" or (run.status == "queued" and stop.number):
                    self._requeue(run, job.folders, run.record.signal or stop.number, _restarts() - earlier_restarts)
                elif job._in_sweep and run.status in ("completed", "pruned", "failed"):
                    with contextlib.suppress(OSError, MlrunError):  # `mlrun resume` submits what is left
                        self._take_another(run.dir)

            job.run(stop, on_end)

    def checkpoint(self) -> DelayedSubmission:
        """For a signal that comes before `__call__`, when there is nothing to save: submitit requeues."""
        return DelayedSubmission(self)

    def _requeue(self, run: Run, folders: Sequence[Path], received: int | None, requeues: int) -> None:
        verb = "Saved" if run.record.checkpointed else "Stopped"
        print(f"{verb} at step {run.step:,} on signal {received}.", flush=True)
        job = commands.own_job()
        if is_cancelled(run.dir) or received == signal.SIGINT or not commands.is_running(job):
            return
        runs = (read_or_unstarted(folder) for folder in folders if not is_cancelled(folder))
        unfinished = [each.dir for each in runs if each.status in ("interrupted", "queued")]

        def mark(status: str, error: str | None = None) -> None:
            for folder in unfinished:
                set_status(folder, status, error)

        if requeues >= self.max_requeues:
            mark("interrupted", f"The job has used its launcher.max_requeues of {self.max_requeues}.")
            return
        mark("queued")
        print(f"Requeueing job {job}.", flush=True)
        if not commands.requeue(job):
            mark("interrupted", f"Slurm refused to requeue job {job}.")

    def _take_another(self, ended: Path) -> None:
        backlog, submission = Backlog(ended.parent), read_submission(ended)
        if not backlog.names() or not submission or submission.cancelled or not commands.is_running(submission.job):
            return
        if (name := next(filter(backlog.take, backlog.names()), None)) is None:
            return
        write_json(_assignment(ended), [name, _restarts() + 1])
        write_submission(ended.with_name(name), submission._replace(submitted=time.time()))
        write_submission(ended, submission._replace(cancelled=True))  # the job is no longer that trial's
        print(f"Requeueing job {submission.job} for {name}.", flush=True)
        if not commands.requeue(submission.job):
            backlog.add(name)


def _assignment(trial: Path) -> Path:
    """The file that names the trial which this job has taken, and its count of restarts as it begins that."""
    return Backlog(trial.parent).folder / f"job-{commands.own_job()}.json"


def _restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", "0"))
