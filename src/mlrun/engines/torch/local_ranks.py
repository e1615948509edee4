"""Starts ranks 1 and up on this machine, with the process manager that torchrun uses.

`torch.multiprocessing.spawn` would run the user's script again in each rank, unless it guards `__main__`.
"""

import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence

from torch.distributed.elastic.multiprocessing import api

api.logger.setLevel(logging.CRITICAL)  # it counts these ranks from 0, and mlrun reports their failures itself


class LocalRanks(api.SubprocessContext):
    """Each process has a session of its own, so that Ctrl-C reaches only rank 0, which saves."""

    def __init__(self, size: int, python_arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        environments = {
            rank - 1: {**environment, "WORLD_SIZE": str(size), "RANK": str(rank), "LOCAL_RANK": str(rank)}
            for rank in range(1, size)
        }
        arguments = dict.fromkeys(environments, tuple(python_arguments))
        super().__init__("rank", sys.executable, arguments, environments, api.DefaultLogsSpecs(os.devnull))

    def start(self) -> None:
        """Leaves out torch's signal handlers, which would end the run without saving it."""
        self._start()

    def close(self, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        """Kills, since a rank takes SIGTERM as a request to save first."""
        super().close(signal.SIGKILL, timeout)

    def first_death(self) -> str | None:
        result = self.wait(0)
        if not (result and result.failures):
            return None
        index, failure = next(iter(result.failures.items()))
        if failure.exitcode == -signal.SIGKILL:
            return f"Rank {index + 1} was killed (Killed). The system does that when memory runs out."
        if failure.exitcode < 0:
            return f"Rank {index + 1} was killed ({signal.strsignal(-failure.exitcode)})."
        return f"Rank {index + 1} exited with status {failure.exitcode}."
