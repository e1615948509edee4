"""`mlrun cancel`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.arguments import Json, RunName, RunsDir
from mlrun.cli.terminal import print_json, reporting, say, short_path
from mlrun.launchers.queue import Queue, find_run_or_sweep
from mlrun.runs.run import read_run, summary
from mlrun.sweep.leaderboard import document
from mlrun.sweep.state import SweepState


def cancel(
    run: RunName,
    wait: Annotated[float, typer.Option("--wait", min=0, help="How many seconds to wait for the saves.")] = 300,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Stop a run or a sweep, here or on Slurm, once its checkpoints are saved."""
    from mlrun.sweep import cancel as cancelling

    with reporting(as_json):
        found = find_run_or_sweep(run, runs_dir)
        stopped = cancelling.cancel(found, wait)
        found, queue = read_run(found.dir), Queue()
        if found.record.is_sweep:
            state = SweepState(found.dir).refresh(queue=queue)
            shown = document(state, state.status(found), queue)
        else:
            shown = summary(queue.observed(found))
    if stopped and shown["status"] != "completed":
        say(f"Stopped {found.id}. To continue: mlrun resume {shlex.quote(short_path(found.dir))}")
    else:
        say(f"There is nothing to stop: {found.id} is {shown['status']}.")
    if as_json:
        print_json(shown)
