"""A sweep on this machine whose driver goes on in the background."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from mlrun.errors import RunError
from mlrun.launchers.local import start_detached
from mlrun.runs.lock import is_locked
from mlrun.runs.record import read_record
from mlrun.runs.run import read_run
from mlrun.sweep.state import SweepState

_LOG = "logs/sweep.log"


def detach_driver(state: SweepState) -> str:
    """Returns a line for the user once the driver holds the sweep, so that `show` and `cancel` find it running."""
    path = state.folder / _LOG
    path.parent.mkdir(exist_ok=True)
    start = path.stat().st_size if path.exists() else 0
    driver = start_detached(
        [sys.executable, "-P", "-m", "mlrun", "resume", str(state.folder)], path, state.plan.directory
    )
    while driver.poll() is None and read_record(state.folder).pid != driver.pid:
        time.sleep(0.02)
    if read_record(state.folder).pid != driver.pid:
        said = path.read_bytes()[start:].decode(errors="replace").strip()[-500:]
        raise RunError(f"The sweep could not start in the background. {said}")
    return f"process {driver.pid} in the background, logging to {_LOG} in the sweep's folder"


def is_detached(folder: Path) -> bool:
    """A driver in a terminal does not hold the log."""
    return bool(is_locked(folder, _LOG)) and read_run(folder).status == "running"


def await_driver(state: SweepState, show: Callable[[], None]) -> None:
    while read_run(state.folder).status == "running":
        state.follow_plan().refresh()
        show()
        time.sleep(0.3)
    state.follow_plan().refresh()
    show()
