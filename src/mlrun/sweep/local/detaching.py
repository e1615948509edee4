"""A sweep on this machine whose driver goes on in the background."""

import contextlib
import fcntl
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from mlrun.errors import RunError
from mlrun.runs.lock import is_locked
from mlrun.runs.record import read_record
from mlrun.runs.run import read_run
from mlrun.sweep.state import SweepState

_LOG = "logs/sweep.log"


def detach_driver(state: SweepState) -> str:
    """Returns a line for the user once the driver holds the sweep, so that `show` and `cancel` find it running."""
    path = state.folder / _LOG
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as log:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(log, fcntl.LOCK_EX)  # which the driver inherits, and which tells it from one in a terminal
        start = log.tell()
        driver = subprocess.Popen(
            [sys.executable, "-P", "-m", "mlrun", "resume", str(state.folder)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=state.plan.directory,
            start_new_session=True,
        )
    while driver.poll() is None and read_record(state.folder).pid != driver.pid:
        time.sleep(0.02)
    if read_record(state.folder).pid != driver.pid:
        said = path.read_bytes()[start:].decode(errors="replace").strip()[-500:]
        raise RunError(f"The sweep could not start in the background. {said}")
    return f"process {driver.pid} in the background, logging to {_LOG} in the sweep's folder"


def is_detached(folder: Path) -> bool:
    return bool(is_locked(folder, _LOG)) and read_run(folder).status == "running"


def await_driver(state: SweepState, show: Callable[[], None]) -> None:
    while read_run(state.folder).status == "running":
        state.follow_plan().refresh()
        show()
        time.sleep(0.3)
    state.follow_plan().refresh()
    show()
