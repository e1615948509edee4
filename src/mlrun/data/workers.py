"""Reading microbatches in other processes, ahead of their use. What is read does not depend on who reads it."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

from mlrun.errors import RunError

# Starts reading, and returns the function that waits for the result.
Order = Callable[[Any], Callable[[], Any]]

_read: Callable[[Any], Any]


@contextlib.contextmanager
def reading_in_workers(read: Callable[[Any], Any], count: int) -> Iterator[Order]:
    # Forked, so that a data set need not be picklable, nor be copied.
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (read, os.getpid()))
    others = set(multiprocessing.active_children())

    def order(pick: Any) -> Callable[[], Any]:
        with _noticing_deaths():
            future = pool.submit(_work, pick)

        def result() -> Any:
            with _noticing_deaths():
                # Reading it again here raises the user's error with its own traceback.
                failed = not isinstance(future.exception(), BrokenExecutor | None)
                return read(pick) if failed else future.result()

        return result

    pool.submit(int).result()  # forks now, before a device or another rank is connected
    workers = set(multiprocessing.active_children()) - others
    try:
        yield order
    except BaseException:
        for worker in workers:  # one may be stuck in the user's code
            worker.kill()
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown(cancel_futures=True)


def die_with(parent: int, tidy: Callable[[], None] = lambda: None) -> None:
    """A parent that is killed cannot stop its children."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        tidy()
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()


@contextlib.contextmanager
def _noticing_deaths() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor as error:
        raise RunError("A loader worker has died, perhaps for want of memory. Lower data.num_workers.") from error


def _begin(read: Callable[[Any], Any], parent: int) -> None:
    global _read
    _read = read
    # A terminal or a scheduler signals every process, and the run still needs its workers to reach a checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # a thread pool does not survive a fork
    die_with(parent)


def _work(pick: Any) -> Any:
    return _read(pick)
