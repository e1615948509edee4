"""`mlrun sweep` and `cancel`, and what `resume` does with a sweep."""

import shlex
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlrun.cli import sweep_views
from mlrun.cli.terminal import (
    Detach,
    Json,
    RunName,
    RunsDir,
    Settings,
    flag,
    messages,
    print_json,
    reporting,
    say,
    say_facts,
    say_left_running,
    short_path,
    split_conf,
    stdout_to_stderr,
)
from mlrun.errors import InputError
from mlrun.launchers.queue import Queue, find_run_or_sweep
from mlrun.runs.record import LIVE
from mlrun.runs.run import read_run, summary
from mlrun.sweep.leaderboard import document
from mlrun.sweep.state import SweepState

if TYPE_CHECKING:
    from mlrun.sweep.driver import Ending


def sweep(
    settings: Settings = None,
    dry_run: Annotated[bool, flag("--dry-run", help="Check and list the trials; write nothing.")] = False,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Train many runs, and rank them.

    For example: `mlrun sweep conf=digits_mlp optimizer.lr=1e-3,1e-2 seed=0,1,2`
    """
    from mlrun.cli.sweep_progress import SweepDisplay
    from mlrun.sweep import driver
    from mlrun.sweep.planning import make_plan

    with reporting(as_json):
        if not settings:
            raise InputError("Say what to sweep, as in `mlrun sweep conf=digits_mlp optimizer.lr=1e-3,1e-2`.")
        with stdout_to_stderr():
            plan, first = make_plan(*split_conf(settings))
            if dry_run:
                driver.rehearse(plan, first)
            else:
                ending = driver.start_sweep(plan, first, f"mlrun sweep {shlex.join(settings)}", SweepDisplay(), detach)
        if dry_run:
            sweep_views.list_planned(plan, as_json)
        else:
            _conclude(ending, as_json)


def resume_sweep(folder: Path, overrides: list[str], detach: bool, as_json: bool) -> None:
    from mlrun.cli.sweep_progress import SweepDisplay
    from mlrun.sweep import driver

    _conclude(driver.resume_sweep(folder, overrides, SweepDisplay(), detach), as_json)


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


def _conclude(ending: "Ending", as_json: bool) -> None:
    state, status, folder = ending.state, ending.status, short_path(ending.state.folder)
    if status in LIVE:
        say_left_running(folder)
    else:
        sweep_views.print_leaderboard(state, messages, limit=20)
        sweep_views.print_errors(state, messages, limit=10)
        say(f"{sweep_views.accumulator(state)}. The results are in {folder}", "green" if status == "completed" else "")
        say_facts(sweep_views.next_steps(state, status))
    if as_json:
        print_json(document(state, status, Queue()))
    if status == "failed" or (status == "interrupted" and not ending.signal and any(t.error for t in state.trials)):
        raise typer.Exit(1)
    if status == "interrupted" or (status in LIVE and ending.signal):
        raise typer.Exit(128 + (ending.signal or signal.SIGTERM))
