"""Stopping runs and their jobs, with their checkpoints saved."""

import time
from collections.abc import Sequence
from pathlib import Path

from mlrun.config.options import option_class
from mlrun.errors import RunError
from mlrun.launchers.queue import Queue
from mlrun.launchers.submissions import Submission, others_submitted, read_submission, write_submission
from mlrun.runs.record import LIVE
from mlrun.runs.run import read_or_unstarted, set_status
from mlrun.runs.writer import ask_to_stop


def stop_runs(folders: Sequence[Path], deadline: float) -> bool:
    """Returns whether any was running or had a job. The deadline is by the monotonic clock."""
    live = [run for run in map(Queue().observed, map(read_or_unstarted, folders)) if run.status in LIVE]
    submissions = {run.dir: submission for run in live if (submission := read_submission(run.dir))}
    live = [run for run in live if run.status == "running" or run.dir in submissions]
    # A job reads this before it trains or requeues, so that cancelling works even where no launcher can be asked.
    for folder, submission in submissions.items():
        write_submission(folder, submission._replace(cancelled=True))
    queue = Queue()
    jobs = {each.job: each for each in submissions.values()}
    for other, submission in others_submitted(submissions):  # a stack's job goes on for its other trials
        if submission.job in jobs and queue.observed(read_or_unstarted(other)).status in LIVE:
            del jobs[submission.job]
    held = list(filter(queue.holds, jobs.values()))
    _cancel([each for each in held if (job := queue.status(each)) and job.state == "queued"])
    # Those that run are asked through their folders, since a launcher would kill a slow save.
    _await_saves([run.dir for run in live], deadline)
    _cancel(held)
    while any(map(Queue().holds, held)) and time.monotonic() < deadline:
        time.sleep(0.5)
    for folder in submissions:
        if read_or_unstarted(folder).status in ("queued", "lost"):
            set_status(folder, "interrupted")
    return bool(live)


def _cancel(submissions: Sequence[Submission]) -> None:
    for name in {each.launcher for each in submissions}:
        option_class("launcher", name).cancel([each for each in submissions if each.launcher == name])


def _await_saves(folders: Sequence[Path], deadline: float) -> None:
    asked = set()
    while running := [run for run in map(read_or_unstarted, folders) if run.status == "running"]:
        for run in running:
            if run.record.owner not in asked:
                asked.add(run.record.owner)
                ask_to_stop(run)
        if time.monotonic() > deadline:
            late = running[0]
            raise RunError(
                f"{late.id} has been asked to stop, but process {late.record.pid} on {late.record.host} is "
                "still in its step. It will save and stop after that; `mlrun show` tells when."
            )
        folders = [run.dir for run in running]
        time.sleep(0.1)
