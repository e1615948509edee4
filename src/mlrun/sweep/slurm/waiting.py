"""Waiting for jobs by watching their folders, and asking Slurm seldom."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mlrun.errors import MlrunError
from mlrun.runs.run import Run, set_status
from mlrun.runs.tickets import Queue, Ticket, own_log

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30  # between looks at the queue
_SETTLING = 2  # for a network file system to show what a job wrote last
# Reasons to wait that pass by themselves, or that only follow from launcher.max_parallel.
_ROUTINE = ("None", "BeginTime", "Dependency", "JobArrayTaskLimit")


def wait_for(look: Callable[[Queue], Sequence[str]]) -> Queue:
    """Calls `look`, which gives the status of each run, until none is queued or running."""
    began, queue, doubted = time.time(), Queue(), False
    told: set[str] = set()
    while True:
        start = time.time()
        if doubted or start - queue.taken > min(_LONGEST_PAUSE, 1 + (start - began) / 10):
            queue = Queue()
        statuses = set(look(queue))
        for line in _news(queue):
            if line not in told:
                told.add(line)
                log.info(line)
        if statuses & {"queued", "running"}:
            doubted = False
            time.sleep(max(0.3, 10 * (time.time() - start)))
        elif doubted or not statuses & {"lost", "interrupted"}:
            return queue
        else:
            doubted = True
            time.sleep(_SETTLING)


def _news(queue: Queue) -> Iterator[str]:
    for run, job in queue.pending.values():
        if job.requeued and run.step:
            yield f"{run.id} is back in the queue, and will go on from step {run.step:,}."
        if job.reason not in _ROUTINE:
            yield f"Waiting in the queue. Slurm's reason: {job.reason}"
    for ticket in queue.unseen.values():
        cluster = ticket.cluster or "The cluster"
        yield f"{cluster} does not answer here, so a lost job will not show. Waiting by the folder, and asking again."


def record_loss(run: Run) -> None:
    """For the machines that see the folder but not the queue."""
    if run.status == "lost":
        with contextlib.suppress(OSError, MlrunError):
            set_status(run.dir, "lost", run.error)


class Tail:
    """The lines that have been added to a job's log."""

    def __init__(self, folder: Path, ticket: Ticket) -> None:
        self._folder, self._ticket, self._offset = folder, ticket, 0

    def read(self) -> list[str]:
        if not (path := own_log(self._folder, self._ticket)):
            return []
        try:
            with path.open("rb") as file:
                file.seek(self._offset)
                whole = file.read(2**20).rpartition(b"\n")
        except OSError:
            return []
        self._offset += len(whole[0]) + len(whole[1]) if whole[1] or len(whole[2]) < 2**20 else 2**20
        lines = whole[0].decode(errors="replace").splitlines()
        return [line for line in lines if not line.startswith("submitit INFO")]
