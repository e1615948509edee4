"""What a tracker is, and the guard that keeps its failures from ending a run."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from mlrun.errors import InputError
from mlrun.redaction import redact
from mlrun.runs.metric_log import Record, read_records

log = logging.getLogger(__name__)

Send = Callable[[Record], None]


@dataclass(frozen=True, kw_only=True)
class Tracker:
    """An entry of `trackers`."""

    name: ClassVar[str]
    package: ClassVar[str | None] = None  # also the name of the extra that installs it

    def check(self) -> None:
        if self.package and importlib.util.find_spec(self.package) is None:
            raise InputError(
                f"trackers: {self.package} is not installed. In mlrun's clone, run: pip install '.[{self.package}]'"
            )

    def open(
        self, folder: Path, config: Mapping[str, Any], history: Sequence[Record]
    ) -> contextlib.AbstractContextManager[Send]:
        """Starts or continues the tracked run, and brings it level with `history`, the records so far."""
        raise NotImplementedError


def measurements(record: Record) -> dict[str, float]:
    position = ("step", "epoch", "split", "time")
    return {name: value for name, value in record.items() if name not in position and value is not None}


@contextlib.contextmanager
def tracking(trackers: Sequence[Tracker], folder: Path, config: Mapping[str, Any]) -> Iterator[Send]:
    """Yields a function that sends a record to every tracker. One that fails is dropped, with a warning."""
    senders: dict[str, Send] = {}

    @contextlib.contextmanager
    def guard(name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            senders.pop(name, None)
            cause = redact(f"{type(error).__name__}: {error}")
            log.warning("The %s tracker failed (%s). The run goes on.", name, cause)

    def send(record: Record) -> None:
        for name, sender in list(senders.items()):
            with guard(name):
                sender(record)

    stacks = {tracker.name: contextlib.ExitStack() for tracker in trackers}
    try:
        for tracker in trackers:
            with guard(tracker.name):
                opened = tracker.open(folder, config, list(read_records(folder)))
                senders[tracker.name] = stacks[tracker.name].enter_context(opened)
        yield send
    finally:
        for name, stack in stacks.items():
            with guard(name):
                stack.close()
