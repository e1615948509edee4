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
from multiprocessing.connection import Connection
from pathlib import Path

from mlrun.runs.signals import STOPPING, catching_signals
from mlrun.sweep.local.channel import DriverChannel
from mlrun.sweep.plan import Plan
from mlrun.sweep.state import SweepState


def serve(folder: Path, pipe: Connection, threads: int, plan: Plan | None = None) -> None:
    assignments: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    orphaned, driver = threading.Event(), DriverChannel(folder, pipe)

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                assignments.put(pipe.recv_bytes())
        orphaned.set()
        assignments.put(None)
        os.kill(os.getpid(), signal.SIGTERM)

    faulthandler.enable()
    logging.getLogger("mlrun").addHandler(driver)
    with catching_signals() as stop:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)  # as a forked worker has them at first
        # These are slow enough for a Ctrl-C to come meanwhile.
        from mlrun.sweep.local.scheduling import Assignment
        from mlrun.sweep.local.stacker import run_assignment
        from mlrun.sweep.trial import Trials

        trials = Trials(SweepState(folder, plan))
        gc.freeze()  # so that the collection after each trial looks only at what trials made
        gc.enable()
        threading.Thread(target=listen, daemon=True).start()
        while (sent := assignments.get()) is not None and not orphaned.is_set():
            run_assignment(trials, Assignment(*json.loads(sent)), threads, stop, driver)
            stop.number = signal.SIGTERM if orphaned.is_set() else None
            driver.tell(done=True)
            gc.collect()


if __name__ == "__main__":
    gc.disable()  # until the imports are done, which collecting slows by a tenth
    os.set_inheritable(int(sys.argv[2]), False)
    serve(Path(sys.argv[1]), Connection(int(sys.argv[2])), int(sys.argv[3]))
