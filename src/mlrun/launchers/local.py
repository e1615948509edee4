"""`launcher=local`: this machine."""

import contextlib
import fcntl
import socket
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from mlrun.launchers.base import JobStatus, Launcher
from mlrun.launchers.job import Job
from mlrun.launchers.submissions import Submission
from mlrun.runs.lock import is_locked
from mlrun.settings import Range


@dataclass(frozen=True, kw_only=True)
class Local(Launcher):
    """Having no queue, it gets a job only for a run that is detached. That job is a background process."""

    name: ClassVar = "local"
    has_queue: ClassVar = False
    hints: ClassVar = dict.fromkeys(
        ("partition", "timeout_min", "nodes", "cpus", "gpus_per_node", "mem_gb", "setup"), "Add launcher=slurm."
    ) | {"max_parallel": "Use launcher.workers, or add launcher=slurm."}

    workers: Annotated[int, Range(at_least=1, at_most=512)] | None = None
    """Processes that run a sweep's trials. By default one for each core or, on GPUs, one for each `engine.devices` of
    them."""

    def submit(self, jobs: Sequence[Job], parallel: int | None) -> Iterator[str]:
        return (str(start_detached(job.command, job.log).pid) for job in jobs)

    @classmethod
    def status(cls, submission: Submission, cache: dict[Any, Any]) -> JobStatus | None:
        log = Path(submission.log)
        locked = is_locked(log.parent, log.name)
        return None if locked is None else JobStatus("running" if locked else "ended")

    @classmethod
    def cluster(cls) -> str:
        return socket.gethostname()

    @property
    def code_globs(self) -> None:
        return None


def start_detached(command: Sequence[str], log: Path, directory: str | None = None) -> subprocess.Popen[bytes]:
    """The process inherits a lock on its log, which shows that it lives. Its id could come to mean another."""
    with log.open("ab") as file:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(file, fcntl.LOCK_EX)
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, cwd=directory, start_new_session=True
        )
