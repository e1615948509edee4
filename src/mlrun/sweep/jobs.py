"""A sweep's trials as jobs of a launcher that has a queue."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from mlrun.config.schema import Config
from mlrun.errors import InputError
from mlrun.launchers.backlog import Backlog
from mlrun.launchers.base import QueueFull
from mlrun.launchers.job import Job
from mlrun.launchers.queue import Queue
from mlrun.launchers.single import RunJob
from mlrun.launchers.submissions import is_cancelled
from mlrun.launchers.submitting import submit
from mlrun.launchers.waiting import record_loss, wait_for
from mlrun.runs.record import LIVE, has_record
from mlrun.runs.run import Run, set_status
from mlrun.runs.signals import StopRequest
from mlrun.runs.writer import RunWriter
from mlrun.sweep.configs import config_at, launcher_of
from mlrun.sweep.confirmation import add_confirmations
from mlrun.sweep.job_stacks import share_out, train_in_job
from mlrun.sweep.leaderboard import conclude, republish
from mlrun.sweep.plan import read_plan, trial_name, trial_number
from mlrun.sweep.state import SweepState
from mlrun.sweep.trial import Trials

log = logging.getLogger(__name__)

SEARCH_PARALLEL = 4  # TPE learns only from trials that have ended, so by default few run at once
_SECONDS_BETWEEN_SUBMISSIONS = 30  # while the user's other jobs fill the queue
_SECONDS_FOR_THE_FOLDER = 120  # while another process submits


@dataclass(frozen=True, kw_only=True)
class TrialJob(Job):
    _in_sweep: ClassVar = True

    def _config(self) -> Config:
        plan = read_plan(self.folder.parent)
        return config_at(plan, plan.first_point, 0)

    def _train(self, stop: StopRequest) -> Run:
        state, number = SweepState(self.folder.parent), trial_number(self.folder.name)
        if state.point_at(number) is None:
            state.refresh()
        if not self.others and not state.run(number).record.stack:
            return Trials(state).run(number, self.threads, stop)
        numbers = [trial_number(folder.name) for folder in self.folders if not is_cancelled(folder)]
        unfinished = state.refresh().unfinished()
        train_in_job(state, [number for number in numbers if number in unfinished], self.threads, stop)
        # The run that stands for the job is one that needs it to go on, or else one that has failed.
        runs = [state.run(number) for number in numbers if not is_cancelled(state.trial_folder(number))]
        urgency = {"interrupted": 0, "queued": 1, "failed": 2}
        return min(runs, key=lambda run: urgency.get(run.status, 3), default=state.run(number))

    def _conclude(self) -> None:
        """The last job to end writes the leaderboard, since no driver need be left."""
        state = SweepState(self.folder.parent)
        # From the end, where a trial that has yet to run is soonest found.
        if not any(state.run(number).status in LIVE for number in reversed(range(state.plan.trials))):
            submit_confirmations(state.refresh())
            if not state.with_jobs():
                conclude(state)


class ResumedTrialJob(RunJob):
    """Of a trial that is resumed by its own folder."""

    def _conclude(self) -> None:
        republish(self.folder)


def submit_rest(state: SweepState) -> str:
    """Submits every unfinished trial that has no job, and that no job will come to. Returns a line for the user."""
    backlog, placed = Backlog(state.folder), set(map(trial_name, state.refresh(queue=Queue()).with_jobs()))
    has_jobs = bool(placed)
    placed.update(name for name in backlog.names() if has_jobs or not backlog.take(name))
    return _submit(state, [name for name in map(trial_name, state.unfinished()) if name not in placed], has_jobs)


def submit_confirmations(state: SweepState, may_wait: bool = False) -> None:
    """Of the jobs and the command that may all see the search end, the first to hold the sweep's folder does it."""
    if not state.plan.fresh_seeds:
        return
    with contextlib.closing(_hold(state.folder)):
        if added := add_confirmations(state.follow_plan().refresh()):
            log.info(_submit(state, list(map(trial_name, added)), may_wait))


def _hold(folder: Path) -> RunWriter:
    for _ in range(_SECONDS_FOR_THE_FOLDER):
        with contextlib.suppress(InputError):
            return RunWriter.reopen(folder, sweep=True)
        time.sleep(1)
    return RunWriter.reopen(folder, sweep=True)


def await_trials(state: SweepState, show: Callable[[], None]) -> None:
    """Returns once no trial has a job. Where jobs ended well but could not requeue, it submits the backlog itself."""

    def look(queue: Queue) -> list[str]:
        state.refresh(queue=queue)
        show()
        return ["queued"] if state.with_jobs() else [state.outcome(), *(state.counts().keys() & {"lost"})]

    backlog = Backlog(state.folder)
    while True:
        queue = wait_for(look)
        for number in state.unfinished():
            record_loss(state.run(number, queue))
        submit_confirmations(state, may_wait=True)
        if state.refresh(queue=Queue()).with_jobs():
            continue
        # After a cancel or a crash, more jobs are the user's decision.
        if state.counts().keys() & {"lost", "interrupted"} or not backlog.names():
            return
        log.info(_submit(state, list(filter(backlog.take, backlog.names())), may_wait=True))
        if not state.with_jobs():
            for _ in range(_SECONDS_BETWEEN_SUBMISSIONS):
                show()
                time.sleep(1)


def _submit(state: SweepState, names: Sequence[str], may_wait: bool) -> str:
    """If the queue has no room at all, that is a refusal unless the trials `may_wait`."""
    plan, folder, launcher = state.plan, state.folder, launcher_of(state.plan)
    groups = [list(map(trial_name, group)) for group in share_out(state, list(map(trial_number, names)))]
    common: dict[str, Any] = {"resources": plan.layout, "directory": plan.directory}
    jobs = [
        TrialJob(folder=folder / name, others=others, log=folder / "logs" / f"{name}.log", **common)
        for name, *others in groups
    ]
    parallel = SEARCH_PARALLEL if plan.sampler == "tpe" or plan.search["pruner"] else None
    parallel = 1 if plan.layout.exclusive else parallel
    ids, refusal = submit(launcher, jobs, parallel)
    left = [name for group in groups[len(ids) :] for name in group]
    if refusal and not (isinstance(refusal, QueueFull) and (ids or may_wait)):
        for name in left:
            if not has_record(folder / name):
                set_status(folder / name, "interrupted", str(refusal))
        if queued := len(names) - len(left):
            refusal.args = (f"{refusal}\n{queued:,} trials are queued; `mlrun resume {folder}` submits the rest.",)
        raise refusal
    for name in left:
        Backlog(folder).add(name)
    state.refresh()
    words = launcher.describe(ids, parallel)
    return f"{words}; {len(left):,} more will follow, under your limit on submitted jobs" if left else words
