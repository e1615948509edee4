"""A worker process: runs the trials whose numbers it is sent, and stops, saving, if the driver goes."""

import contextlib
import faulthandler
import gc
import json
import logging
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from mlrun.experiment.signals import catching_signals
from mlrun.sweep.ledger import Ledger
from mlrun.sweep.plan import trial_name


class _Notices(logging.Handler):
    def __init__(self, driver: Connection) -> None:
        super().__init__(logging.WARNING)
        self._driver = driver

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            self._driver.send_bytes(json.dumps({"notice": record.getMessage()}).encode())


def serve(folder: Path, driver: Connection, threads: int) -> None:
    orders: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    orphaned = threading.Event()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                orders.put(int(driver.recv_bytes()))
        orphaned.set()
        orders.put(None)
        os.kill(os.getpid(), signal.SIGTERM)

    logging.getLogger("mlrun").addHandler(_Notices(driver))
    with catching_signals() as stop:
        from mlrun.sweep.trial import Trials  # slow enough for a Ctrl-C to come meanwhile

        trials = Trials(Ledger(folder))
        gc.freeze()  # so that the collection after each trial looks only at what trials made
        threading.Thread(target=listen, daemon=True).start()
        while (number := orders.get()) is not None and not orphaned.is_set():
            with _output_to(folder / "logs" / f"{trial_name(number)}.log"):
                trials.run(number, threads, stop)
            stop.number = signal.SIGTERM if orphaned.is_set() else None
            with contextlib.suppress(OSError):
                driver.send_bytes(b"{}")
            gc.collect()


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """What a trial prints, from Python or from C, would tear the driver's table."""
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    yield
    sys.stdout.flush()
    sys.stderr.flush()
    if not path.stat().st_size:
        path.unlink()


if __name__ == "__main__":
    faulthandler.enable()
    os.set_inheritable(int(sys.argv[2]), False)
    serve(Path(sys.argv[1]), Connection(int(sys.argv[2])), int(sys.argv[3]))
