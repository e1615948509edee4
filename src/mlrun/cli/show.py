"""`mlrun show`."""

from pathlib import Path
from typing import Annotated

from mlrun.cli.arguments import Json, RunName, RunsDir, flag
from mlrun.cli.terminal import reporting
from mlrun.cli.views.details import follow_run, follow_sweep, show_run
from mlrun.cli.views.sweep import show_sweep
from mlrun.launchers.queue import find_run_or_sweep


def show(
    run: RunName = "latest",
    follow: Annotated[bool, flag("--follow", "-f", help="Watch a live run until it ends.")] = False,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Show a run or a sweep: its results, its config, and how to go on."""
    with reporting(as_json):
        found = find_run_or_sweep(run, runs_dir)
        if follow:
            found = follow_sweep(found) if found.record.is_sweep else follow_run(found)
        if found.record.is_sweep:
            show_sweep(found, as_json)
        else:
            show_run(found, as_json)
