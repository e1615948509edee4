"""Workers of torch's DataLoader that a run can stop with."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from mlrun.data.workers import die_with


def tie_workers(loader: DataLoader[Any]) -> None:
    """Its workers then heed TERM only from this process, and end when it is killed.

    Slurm sends TERM to every process of a job. torch's workers die of it, and that would fail the last step.
    """
    # macOS cannot tell who sent a signal, and has no Slurm to send one.
    if hasattr(signal, "sigwaitinfo") and getattr(loader.worker_init_fn, "func", None) is not _start:
        loader.worker_init_fn = functools.partial(_start, os.getpid(), loader.worker_init_fn)


def _start(owner: int, users_init: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # for threads that a library has started already
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_await_term, args=(owner,), daemon=True).start()
    die_with(os.getppid())
    if users_init:
        users_init(worker)


def _await_term(owner: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != owner:
        pass
    os._exit(0)
