"""What a worker or a job tells of its trials, and where a trial's own output goes."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from mlrun.runs.run import Run
from mlrun.sweep.plan import trial_name


class DriverChannel(logging.Handler):
    """As a logging handler, it passes warnings on."""

    def __init__(self, folder: Path, pipe: Connection) -> None:
        super().__init__(logging.WARNING)
        self._folder, self._pipe = folder, pipe

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(notice=record.getMessage())

    def tell(self, **message: object) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(json.dumps(message).encode())

    @contextlib.contextmanager
    def working_on(self, number: int, alone: bool = True) -> Iterator[None]:
        self.tell(at=number, alone=alone)
        with _output_to(self._folder / "logs" / f"{trial_name(number)}.log"):
            yield

    def ended(self, number: int, run: Run) -> None:
        self.tell(ended=number, error=run.error if run.status == "failed" else None)

    def hand_back(self, numbers: Sequence[int], singly: bool) -> None:
        self.tell(back=numbers, singly=singly)


@dataclass
class JobChannel:
    """A job has no driver, so it takes its own trials back, and all output goes to its log."""

    hand_back: Callable[..., None]

    def working_on(self, number: int, alone: bool = True) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def ended(self, number: int, run: Run) -> None:
        print(f"{run.dir.name}  {run.status} at step {run.step:,}  {run.error or ''}".rstrip(), flush=True)


Channel = DriverChannel | JobChannel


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
