"""A worker process: runs the trials that it is sent, and stops, saving, if the driver goes."""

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
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from mlrun.experiment.signals import catching_signals
from mlrun.runs.run import Run
from mlrun.sweep.plan import trial_name
from mlrun.sweep.state import SweepState


class _Driver(logging.Handler):
    """The process that gave the order, as this one talks to it. Warnings are passed on."""

    def __init__(self, folder: Path, pipe: Connection) -> None:
        super().__init__(logging.WARNING)
        self._folder, self._pipe = folder, pipe

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(notice=record.getMessage())

    def tell(self, **news: object) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(json.dumps(news).encode())

    @contextlib.contextmanager
    def working_on(self, number: int, alone: bool = True) -> Iterator[None]:
        self.tell(at=number, alone=alone)
        with _output_to(self._folder / "logs" / f"{trial_name(number)}.log"):
            yield

    def ended(self, number: int, run: Run) -> None:
        self.tell(ended=number, error=run.error if run.status == "failed" else None)

    def hand_back(self, numbers: Sequence[int], singly: bool) -> None:
        self.tell(back=numbers, singly=singly)


def serve(folder: Path, pipe: Connection, threads: int) -> None:
    orders: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    orphaned, driver = threading.Event(), _Driver(folder, pipe)

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                orders.put(pipe.recv_bytes())
        orphaned.set()
        orders.put(None)
        os.kill(os.getpid(), signal.SIGTERM)

    logging.getLogger("mlrun").addHandler(driver)
    with catching_signals() as stop:
        # These are slow enough for a Ctrl-C to come meanwhile.
        from mlrun.sweep.local.agenda import Order
        from mlrun.sweep.local.stacker import Stacker
        from mlrun.sweep.trial import Trials

        trials = Trials(SweepState(folder))
        gc.freeze()  # so that the collection after each trial looks only at what trials made
        threading.Thread(target=listen, daemon=True).start()
        while (sent := orders.get()) is not None and not orphaned.is_set():
            order = Order(*json.loads(sent))
            if order.stack or len(order.trials) > 1:
                Stacker(trials, order, threads, stop, driver).run()
            else:
                (number,) = order.trials
                with driver.working_on(number):
                    driver.ended(number, trials.run(number, threads, stop))
            stop.number = signal.SIGTERM if orphaned.is_set() else None
            driver.tell(done=True)
            gc.collect()


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """What a trial prints, from Python or from C, would tear the driver's table."""
    try:
        path.parent.mkdir(exist_ok=True)
        opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError:  # the trial meets the same trouble, and reports it
        opened = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(opened, descriptor)
    os.close(opened)
    yield
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
        if not path.stat().st_size:
            path.unlink()


if __name__ == "__main__":
    faulthandler.enable()
    os.set_inheritable(int(sys.argv[2]), False)
    serve(Path(sys.argv[1]), Connection(int(sys.argv[2])), int(sys.argv[3]))
