"""A run as it goes: a line for each validation and, on a terminal, a live bar."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator

from rich.console import RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from mlrun.cli.terminal import messages, number, say, say_facts
from mlrun.experiment.execute import Listener, Watcher
from mlrun.runs.metric_log import Record
from mlrun.training.loop import Loop

_QUIET_SECONDS = 30  # a log file hears from a long epoch at least this often


class _Bar(Progress):
    """Reads the Loop each time it is drawn, so that training does no work for it."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        text = TextColumn("{task.description}", markup=False)
        columns = (BarColumn(bar_width=20), TaskProgressColumn(), TimeRemainingColumn(compact=True), "left", text)
        super().__init__(*columns, console=messages, transient=True, refresh_per_second=4)
        self.add_task("", total=loop.total_steps, completed=loop.progress.step)

    def get_renderables(self) -> Iterable[RenderableType]:
        loop = self._loop
        shown = {"loss": loop.progress.metrics.get("train/loss"), "lr": loop.progress.metrics.get("train/lr")}
        values = "  ".join(f"{name} {number(value)}" for name, value in shown.items())
        state = "saving..." if loop.stop_requested else f"step {loop.progress.step:,}  {values}"
        for task in self.task_ids:
            self.update(task, completed=loop.progress.step, description=state)
        return super().get_renderables()


class Display(Watcher):
    def announce(self, facts: dict[str, str]) -> None:
        say_facts(facts)

    @contextlib.contextmanager
    def watching(self, loop: Loop) -> Iterator[Listener]:
        period = loop.recipe.trainer.validation_period(loop.steps_per_epoch)
        validates = "val" in loop.recipe.source.scored_splits
        spoke = time.monotonic()

        def listen(record: Record) -> None:
            nonlocal spoke
            if record["split"] == "train":
                overdue = not messages.is_terminal and time.monotonic() - spoke > _QUIET_SECONDS
                if not overdue and (validates or record["step"] % period):
                    return
            if record["split"] != "test":
                spoke = time.monotonic()
                say(_line(loop, record))

        bar = _Bar(loop) if messages.is_terminal else None
        if bar:
            bar.start()
        try:
            yield listen
        finally:
            if bar:
                with contextlib.suppress(OSError):  # the terminal may have hung up
                    bar.stop()


def _line(loop: Loop, record: Record) -> str:
    epochs = math.ceil(loop.total_steps / loop.steps_per_epoch)
    place = f"epoch {record['epoch']:>{len(str(epochs))}}/{epochs}"
    if record["step"] % loop.steps_per_epoch:
        place += f"  step {record['step']:,}"
    values = {"train/loss": loop.progress.metrics.get("train/loss")}
    for name, value in record.items():
        if name not in ("step", "epoch", "split", "time", "lr") and not name.startswith("grad_norm"):
            values[f"{record['split']}/{name}"] = value
    return "  ".join([place, *(f"{name} {number(value):<8}" for name, value in values.items())]).rstrip()
