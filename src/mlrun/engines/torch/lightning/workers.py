"""Slurm sends TERM to every process of a job. torch's loader workers die of it, and that would fail the last step."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader


class KeepingWorkers:
    """A strategy whose loaders' workers heed TERM only from their owner, since that is how torch ends them."""

    def process_dataloader(self, loader: Any) -> Any:
        if isinstance(loader, DataLoader) and loader.num_workers and not isinstance(loader.worker_init_fn, _Start):
            loader.worker_init_fn = _Start(os.getpid(), loader.worker_init_fn)
        return loader


@dataclass(frozen=True)
class _Start:
    owner: int
    users_own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # for threads that a library has started already
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=self._await_owner, daemon=True).start()
        if self.users_own:
            self.users_own(worker)

    def _await_owner(self) -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != self.owner:
            pass
        os._exit(0)
