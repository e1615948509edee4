"""Waiting for jobs by watching their folders, and asking Slurm seldom."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from mlrun.errors import MlrunError
from mlrun.runs.marks import mark
from mlrun.runs.run import Run
from mlrun.sweep.slurm.tickets import Queue

_LONGEST_PAUSE = 30  # between looks at the queue
_SETTLING = 2  # for a network file system to show what a job wrote last


def wait_for(look: Callable[[Queue], Sequence[str]]) -> Queue:
    """Calls `look`, which gives the status of each run, until none is queued or running."""
    began, queue, doubted = time.time(), Queue(), False
    while True:
        start = time.time()
        if doubted or start - queue.taken > min(_LONGEST_PAUSE, 1 + (start - began) / 10):
            queue = Queue()
        statuses = set(look(queue))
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
            mark(run.dir, "lost", run.error)


class Tail:
    """The lines that have been added to a job's log."""

    def __init__(self, path: str) -> None:
        self._path, self._offset = Path(path), 0

    def read(self) -> list[str]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                whole = file.read(2**20).rpartition(b"\n")
        except OSError:
            return []
        self._offset += len(whole[0]) + len(whole[1]) if whole[1] or len(whole[2]) < 2**20 else 2**20
        lines = whole[0].decode(errors="replace").splitlines()
        return [line for line in lines if not line.startswith("submitit INFO")]
