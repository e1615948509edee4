"""Running something that was launched earlier, so that whatever happens ends up in its record."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from mlrun.errors import MlrunError, explain, trace
from mlrun.experiment.execute import Observer
from mlrun.launchers.submissions import is_cancelled
from mlrun.runs import notes
from mlrun.runs.metric_log import POSITION, Record
from mlrun.runs.record import HEARTBEAT_SECONDS, LOST_AFTER_SECONDS
from mlrun.runs.run import Run, read_or_unstarted, set_status, unstarted
from mlrun.runs.signals import StopRequest
from mlrun.tasks.runner import Listener
from mlrun.training.loop import Loop

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class JobObserver(Observer):
    """Passes on a signal or a cancel that came before the run could catch it. If `verbose`, it prints progress."""

    def __init__(self, folder: Path, stop: StopRequest, verbose: bool) -> None:
        self._folder, self._stop, self._verbose = folder, stop, verbose

    def announce(self, facts: dict[str, str]) -> None:
        if self._verbose:
            for name, fact in facts.items():
                print(f"{name:<8}  {fact}", flush=True)

    @contextlib.contextmanager
    def watching(self, loop: Loop) -> Iterator[Listener]:
        if self._stop.number or is_cancelled(self._folder):
            loop.request_stop()
        yield lambda record: self.on_record(loop, record)

    def on_record(self, loop: Loop, record: Record) -> None:
        # A run of unknown length is a command's, which prints its own progress.
        if (
            self._verbose
            and loop.total_steps
            and (record["split"] != "train" or record["step"] % loop.steps_per_epoch == 0)
        ):
            names = [name for name in record if name not in POSITION and "/" not in name]
            scores = "  ".join(f"{record['split']}/{name} {record[name]:.4g}" for name in names)
            print(f"epoch {record['epoch']}  step {record['step']:,}  {scores}", flush=True)


def attempt(folder: Path, train: Callable[[], Result], stop: StopRequest) -> Result | Run:
    """Calls `train` once no other process holds the run, and records what it raises."""

    def when_free() -> Result:
        # An earlier attempt may still be saving, or its host may have died too recently for that to show.
        patience = time.monotonic() + LOST_AFTER_SECONDS + HEARTBEAT_SECONDS
        while read_or_unstarted(folder).status == "running" and time.monotonic() < patience and not stop.number:
            time.sleep(0.2)
        return train()

    with notes.collecting():
        return or_failed(folder, when_free)


def or_failed(folder: Path, work: Callable[[], Result]) -> Result | Run:
    """What `work` returns, or else the run, recorded as failed with the cause."""
    try:
        return work()
    except (Exception, SystemExit) as error:
        if not isinstance(error, MlrunError):
            print(trace(), end="", file=sys.stderr)
        try:
            return set_status(folder, "failed", explain(error))
        except (OSError, MlrunError):
            log.info("%s failed, and that cannot be recorded: %s", folder.name, explain(error))
            return unstarted(folder, "failed", explain(error))
