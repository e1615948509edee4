"""Waiting for jobs by watching their folders, and asking their launcher seldom."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from mlrun.errors import MlrunError
from mlrun.launchers.queue import Queue
from mlrun.launchers.submissions import own_log, read_submission
from mlrun.runs.run import Run, read_run, set_status

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30  # between looks at the queue
_CHUNK = 2**20  # of a log, read at each look
_SETTLING = 2  # for a network file system to show what a job wrote last


def wait_for(look: Callable[[Queue], Sequence[str]]) -> Queue:
    """Calls `look`, which gives the status of each run, until none is queued or running."""
    began, queue, doubted = time.time(), Queue(), False
    told: set[str] = set()
    while True:
        start = time.time()
        if doubted or start - queue.taken > min(_LONGEST_PAUSE, 1 + (start - began) / 10):
            queue = Queue()
        statuses = set(look(queue))
        for line in sorted(queue.messages - told):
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


def record_loss(run: Run) -> None:
    """For the machines that see the folder but not the queue."""
    if run.status == "lost":
        with contextlib.suppress(OSError, MlrunError):
            set_status(run.dir, "lost", run.error)


def follow(folder: Path, say: Callable[[str], None]) -> Run:
    """Passes on the lines of a run's job log until the run has ended."""
    submission, offset = read_submission(folder), 0

    def look(queue: Queue) -> list[str]:
        nonlocal offset
        status = queue.observed(read_run(folder)).status
        if submission and (path := own_log(folder, submission)):
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.seek(offset)
                whole, newline, rest = file.read(_CHUNK).rpartition(b"\n")
                offset += _CHUNK if len(rest) == _CHUNK else len(whole + newline)
                for line in whole.decode(errors="replace").splitlines():
                    if not line.startswith("submitit INFO"):
                        say(line)
        return [status]

    run = wait_for(look).observed(read_run(folder))
    record_loss(run)
    return run
