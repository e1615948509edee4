"""`mlrun fork`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.arguments import Changes, CurrentCode, Detach, Json, RunName, RunsDir
from mlrun.cli.terminal import reporting, stdout_to_stderr
from mlrun.cli.views.run import finish_run, follow_job
from mlrun.runs.run import Run, find_run


def fork(
    run: RunName,
    settings: Changes = None,
    step: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The checkpoint's step. By default, the newest.")
    ] = None,
    current_code: CurrentCode = False,
    runs_dir: RunsDir = Path("runs"),
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Start a new run from a checkpoint, with its optimizer state, place in the data and history.

    For example: `mlrun fork latest --step 2000 optimizer.lr=1e-4`
    """
    from mlrun.cli.views.progress import Display
    from mlrun.experiment.fork import fork_run
    from mlrun.launchers import single

    def go_on(new: Run, overrides: Sequence[str]) -> Run:
        return single.resume(new, overrides, current_code, detach, Display(), partial(follow_job, detach=detach))

    with reporting(as_json), stdout_to_stderr():
        forked = fork_run(find_run(run, runs_dir), step, settings or (), go_on)
    finish_run(forked, as_json)
