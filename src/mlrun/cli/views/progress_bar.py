"""The live bar of a run. Only a terminal has one, so no other run waits for Rich's progress module to load."""

from collections.abc import Iterable

from rich.console import RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from mlrun.cli.terminal import messages, number
from mlrun.training.loop import Loop


class Bar(Progress):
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
