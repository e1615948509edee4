"""A run as it goes: a line for each validation, which on a terminal is a table's row above a live bar."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlrun.cli.terminal import messages, number, say, say_facts, short_path
from mlrun.experiment.execute import Observer
from mlrun.runs.metric_log import Record
from mlrun.tasks.runner import Listener
from mlrun.training.loop import Loop

_QUIET_SECONDS = 30  # a log file hears from a long epoch at least this often


class Display(Observer):
    def announce(self, facts: dict[str, str]) -> None:
        say_facts({name: short_path(Path(fact)) if name == "run" else fact for name, fact in facts.items()})

    @contextlib.contextmanager
    def watching(self, loop: Loop) -> Iterator[Listener]:
        if not loop.total_steps:  # a command, which prints its own progress
            yield lambda record: None
            return
        period = loop.settings.trainer.validation_period(loop.steps_per_epoch)
        validates = "val" in loop.settings.scored_splits
        spoke, table = time.monotonic(), _Table(loop)

        def listen(record: Record) -> None:
            nonlocal spoke
            if record["split"] == "train":
                overdue = not messages.is_terminal and time.monotonic() - spoke > _QUIET_SECONDS
                if not overdue and (validates or record["step"] % period):
                    return
            if record["split"] == "test":
                return
            spoke = time.monotonic()
            if messages.is_terminal:
                table.add(record)
            else:
                say(_line(loop, record))

        if not messages.is_terminal:
            yield listen
            return
        from mlrun.cli.views.progress_bar import Bar

        with Bar(loop):
            yield listen


class _Table:
    """Prints records as rows, repeating the heading if the columns change. Columns that do not fit are dropped."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._heading = loop, ""

    def add(self, record: Record) -> None:
        loop = self._loop
        cells = {"epoch": _epoch(loop, record), "step": f"{record['step']:>{len(f'{loop.total_steps:,}')},}"}
        cells |= {name: f"{number(value):<9}" for name, value in _values(loop, record).items()}
        if not loop.settings.trainer.validation_period(loop.steps_per_epoch) % loop.steps_per_epoch:
            del cells["step"]
        widths = {name: max(len(name), len(cell)) + 2 for name, cell in cells.items()}
        for name in reversed(list(widths)[2:]):
            if sum(widths.values()) - 2 > messages.width and name != loop.settings.monitor:
                del widths[name]
        heading = "".join(name.ljust(width) for name, width in widths.items()).rstrip()
        if heading != self._heading:
            self._heading = heading
            say(heading, "bold")
        say("".join(cells[name].ljust(width) for name, width in widths.items()).rstrip())


def _line(loop: Loop, record: Record) -> str:
    """A record as a line for a log file, with each value named."""
    step = f"  step {record['step']:,}" if record["step"] % loop.steps_per_epoch else ""
    values = (f"{name} {number(value):<8}" for name, value in _values(loop, record).items())
    return "  ".join([f"epoch {_epoch(loop, record)}{step}", *values]).rstrip()


def _epoch(loop: Loop, record: Record) -> str:
    epochs = math.ceil(loop.total_steps / loop.steps_per_epoch)
    return f"{record['epoch']:>{len(str(epochs))}}/{epochs}"


def _values(loop: Loop, record: Record) -> dict[str, Any]:
    values = {"train/loss": loop.progress.metrics.get("train/loss")}
    for name, value in record.items():
        if name not in ("step", "epoch", "split", "time", "lr") and not name.startswith("grad_norm"):
            values[f"{record['split']}/{name}"] = value
    return values
