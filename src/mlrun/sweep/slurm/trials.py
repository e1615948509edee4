"""A sweep's trials as jobs: submitting them, and waiting for them."""

import logging
import time
from collections.abc import Callable, Sequence

from mlrun.config.launching import Slurm
from mlrun.runs.record import has_record
from mlrun.runs.run import set_status
from mlrun.runs.tickets import Queue
from mlrun.sweep.configs import launcher_of
from mlrun.sweep.slurm.backlog import Backlog
from mlrun.sweep.slurm.job import TrialJob
from mlrun.sweep.slurm.submit import QueueFull, Rejected, submit
from mlrun.sweep.slurm.waiting import record_loss, wait_for
from mlrun.sweep.state import SweepState

log = logging.getLogger(__name__)

SEARCH_PARALLEL = 4  # TPE learns only from trials that have ended, so by default few run at once
_SECONDS_BETWEEN_SUBMISSIONS = 30  # while the user's other jobs fill the queue


def submit_rest(state: SweepState) -> str:
    """Submits every unfinished trial that has no job, and that no job will come to. Returns a word on the launch."""
    backlog, placed = Backlog(state.folder), set(state.refresh(queue=Queue()).with_jobs())
    has_jobs = bool(placed)
    placed.update(number for number in backlog.numbers() if has_jobs or not backlog.take(number))
    return _submit(state, [number for number in state.unfinished() if number not in placed], may_wait=has_jobs)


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
        # After a scancel or a crash, more jobs are the user's decision.
        if state.counts().keys() & {"lost", "interrupted"} or not backlog.numbers():
            return
        log.info(_submit(state, list(filter(backlog.take, backlog.numbers())), may_wait=True))
        for _ in range(0 if state.with_jobs() else _SECONDS_BETWEEN_SUBMISSIONS):
            show()
            time.sleep(1)


def _submit(state: SweepState, numbers: Sequence[int], may_wait: bool) -> str:
    """If the queue has no room at all, that is a refusal unless the trials `may_wait`."""
    plan, launcher, waiting = state.plan, launcher_of(state.plan), list[int]()
    assert isinstance(launcher, Slurm)
    jobs = [TrialJob(state.trial_folder(n), plan.directory, launcher.cpus, launcher.max_requeues, n) for n in numbers]
    learns = plan.sampler == "tpe" or plan.search["pruner"]
    parallel = launcher.max_parallel or (SEARCH_PARALLEL if learns else None)
    try:
        arrays = submit(jobs, launcher, plan.layout, state.folder / "logs", state.folder.name, parallel)
    except Rejected as rejection:
        if not isinstance(rejection, QueueFull) or not (rejection.queued or may_wait):
            _record_refusal(state, jobs[rejection.queued :], rejection)
            raise
        arrays, waiting = rejection.arrays, list(numbers[rejection.queued :])
    for number in waiting:
        Backlog(state.folder).add(number)
    state.refresh(numbers)
    if not arrays:
        words = "Slurm, with no new job"
    else:
        words = f"Slurm {'jobs' if arrays[1:] else 'job'} {', '.join(arrays)}"
        words += f"; at most {parallel} at a time" if parallel else ""
    return f"{words}; {len(waiting):,} more will follow, under your limit on submitted jobs" if waiting else words


def _record_refusal(state: SweepState, refused: Sequence[TrialJob], rejection: Rejected) -> None:
    for job in refused:
        if not has_record(job.folder):
            set_status(job.folder, "interrupted", str(rejection))
    if rejection.queued:
        rest = f"{rejection.queued:,} trials are queued; `mlrun resume {state.folder}` submits the rest."
        rejection.args = (f"{rejection}\n{rest}",)
