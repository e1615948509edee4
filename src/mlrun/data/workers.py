"""Reading microbatches in other processes, ahead of their use. What is read does not depend on who reads it."""

import contextlib
import functools
import importlib
import logging
import multiprocessing
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from mlrun.errors import RunError, explain

log = logging.getLogger(__name__)

# Starts reading, and returns the function that waits for the result.
Order = Callable[[Any], Callable[[], Any]]

_SECONDS_TO_LEAVE = 5


@contextlib.contextmanager
def reading_in_workers(read: Callable[[Any], Any], count: int) -> Iterator[Order]:
    """Each worker has a pipe of its own. A ProcessPoolExecutor shares one, and hangs if a worker dies mid-answer."""
    worker = functools.partial(_forked, read)
    if sys.platform == "darwin":  # whose system libraries, Accelerate among them, may crash in a forked process
        import cloudpickle

        try:
            worker = functools.partial(_spawned, cloudpickle.dumps(read))
        except Exception as error:  # the user's __reduce__ may raise anything
            log.warning("The data cannot be sent to loader workers (%s), so it is read without them.", explain(error))
            count = 0
    if not count:
        yield lambda pick: functools.partial(read, pick)
        return
    idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
    askers = ThreadPoolExecutor(count, "loader")

    def ask(pick: Any) -> Any:
        pipe = idle.get()
        try:
            pipe.send(pick)
            return pipe.recv()
        except (EOFError, OSError) as error:
            raise RunError("A loader worker has died, perhaps for want of memory. Lower data.num_workers.") from error
        finally:
            idle.put(pipe)

    def order(pick: Any) -> Callable[[], Any]:
        answer = askers.submit(ask, pick)
        # Reading a failed one again here raises the user's error with its own traceback.
        return lambda: read(pick) if answer.result() is None else answer.result()

    with contextlib.ExitStack() as stack:
        stack.callback(askers.shutdown, wait=False, cancel_futures=True)
        for _ in range(count):
            idle.put(stack.enter_context(worker()))
        yield order
        askers.shutdown(cancel_futures=True)


def die_with(parent: int, tidy: Callable[[], None] = lambda: None) -> None:
    """A parent that is killed cannot stop its children."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        tidy()
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()


@contextlib.contextmanager
def _forked(read: Callable[[Any], Any]) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    # Forked, so that a data set need not be picklable, nor be copied.
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(read, theirs, os.getpid()))
    with theirs:
        process.start()
    try:
        yield ours
        with contextlib.suppress(OSError):
            ours.send(None)
        process.join(_SECONDS_TO_LEAVE)
    finally:
        process.kill()  # it may be stuck in the user's code
        process.join()


@contextlib.contextmanager
def _spawned(pickled_read: bytes) -> Iterator[Connection]:
    """Not by multiprocessing's spawn, which would run the user's main script again."""
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [sys.executable, "-P", "-B", "-m", __name__, str(theirs.fileno()), str(os.getpid())]
        # In a session of its own, so that Ctrl-C cannot reach it before it ignores that.
        process = subprocess.Popen(
            command,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        with contextlib.suppress(OSError):  # the first request finds it dead
            ours.send(("torch" in sys.modules, pickled_read))
        yield ours
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            ours.send(None)
            process.wait(_SECONDS_TO_LEAVE)
    finally:
        process.kill()
        process.wait()


def _serve_spawned(pipe: Connection, parent: int) -> None:
    uses_torch, pickled_read = pipe.recv()
    if uses_torch:  # its generator is seeded only once it is imported
        importlib.import_module("torch")
    _serve(pickle.loads(pickled_read), pipe, parent)


def _serve(read: Callable[[Any], Any], pipe: Connection, parent: int) -> None:
    # A terminal or a scheduler signals every process, and the run still needs its workers to reach a checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # a thread pool does not survive a fork
    die_with(parent)
    with contextlib.suppress(EOFError, OSError):
        while (pick := pipe.recv()) is not None:
            try:
                pipe.send(read(pick))
            except (Exception, SystemExit):
                pipe.send(None)


if __name__ == "__main__":
    _serve_spawned(Connection(int(sys.argv[1])), int(sys.argv[2]))
