"""Starting a worker as a copy of the driver, which has already imported all that it needs."""

import contextlib
import io
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable

import threadpoolctl

from mlrun.runs import notes
from mlrun.runs.signals import STOPPING
from mlrun.sweep.configs import config_at
from mlrun.sweep.local.machine import Share
from mlrun.sweep.plan import Plan
from mlrun.sweep.planning import corner_configs
from mlrun.tasks.needs import is_built_in_on_numpy


def can_fork(plan: Plan) -> bool:
    """Only for mlrun's own code on NumPy. A copy runs no exit handlers, and OpenMP and Accelerate hang in one."""
    if sys.platform != "linux" or "torch" in sys.modules:
        return False
    for config in corner_configs(plan) or [config_at(plan, plan.first_point, 0)]:
        if config.trackers or not is_built_in_on_numpy(config):
            return False
    pools = threadpoolctl.threadpool_info()
    if any(pool.get("threading_layer") not in ("pthreads", "disabled") for pool in pools):
        return False
    # OpenBLAS starts its threads again in a copy. Any other library, such as a reader of the data, might wait for its.
    known = threading.active_count() + sum(pool["num_threads"] - 1 for pool in pools)
    return os.path.isdir("/proc/self/task") and len(os.listdir("/proc/self/task")) <= known


class ForkedProcess:
    """As much of `subprocess.Popen` as the Pool uses.

    `work` begins with the stopping signals blocked, so that none is lost before it has its own handlers.
    """

    def __init__(self, work: Callable[[], None], kept_descriptor: int, directory: str, share: Share) -> None:
        self._status: int | None = None
        # Here and not in the copy, where it would start BLAS's threads anew. The driver has no more use for them.
        if any(pool["num_threads"] != share.threads for pool in threadpoolctl.threadpool_info()):
            threadpoolctl.threadpool_limits(share.threads)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
        try:
            self.pid = os.fork()
            if not self.pid:
                try:
                    _leave_driver(kept_descriptor, directory, share)
                    work()
                    os._exit(0)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)  # never back into the driver's code
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def poll(self) -> int | None:
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # the command was started with SIGCHLD ignored
                pid, status = self.pid, 0
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status


def _leave_driver(kept_descriptor: int, directory: str, share: Share) -> None:
    """Makes the copy as a new process would be."""
    # Another worker's pipe must close with the driver. Replaced, not closed, since objects still hold the numbers.
    inherited, null = set(map(int, os.listdir("/proc/self/fd"))), os.open(os.devnull, os.O_RDWR)
    for descriptor in inherited - {2, kept_descriptor, null}:
        with contextlib.suppress(OSError):
            os.dup2(null, descriptor, inheritable=descriptor < 2)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(each, "w", closefd=False), errors="backslashreplace", write_through=True)
        for each in (1, 2)
    )
    os.chdir(directory)
    os.environ.update(share.environment())
    notes.forget()
    logger = logging.getLogger("mlrun")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
