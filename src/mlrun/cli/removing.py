"""`mlrun rm`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.completion import run_names
from mlrun.cli.terminal import Json, RunsDir, print_json, reporting, say, short_path
from mlrun.errors import InputError
from mlrun.results.viewing.removal import remove, size_of
from mlrun.runs.run import find_run_or_sweep, has_record, list_runs, read_run
from mlrun.sweep.slurm.tickets import Queue, home_of, read_ticket, ticket_path


def rm(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs or sweeps.", autocompletion=run_names)],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Delete runs or sweeps, after asking. A live one is refused."""
    with reporting(as_json):
        folders = dict(_removable(reference, runs_dir) for reference in runs)
        for folder, state in folders.items():
            say(f"{short_path(folder)}  {state}, {size_of(folder) / 1e6:,.1f} MB")
        if not yes and not _agrees(len(folders)):
            say("Nothing was removed.")
            if as_json:
                print_json({"removed": []})
            raise typer.Exit(1)
        for folder in folders:
            _removable(str(folder), folder.parent)  # it may have been resumed while the question waited
        for folder in folders:
            remove(folder)
            remove(home_of(folder))
            ticket_path(folder).unlink(missing_ok=True)
    say(f"Removed {len(folders):,}.", "green")
    if as_json:
        print_json({"removed": list(map(str, folders))})


def _removable(reference: str, runs_dir: Path) -> tuple[Path, str]:
    """The folder, and a word on what is in it."""
    named = next((each for each in (Path(reference), runs_dir / reference) if has_record(each)), None)
    try:
        run = find_run_or_sweep(reference, runs_dir)
    except InputError as problem:
        raise InputError(f"{problem} rm deletes only what it can read." if named else str(problem)) from None
    if os.path.isfile(run.dir.parent / "plan.json"):
        sweep = read_run(run.dir.parent).id
        raise InputError(f"{run.id} is a trial, which its sweep would only train again. Remove the sweep, {sweep}.")
    if Path.cwd().is_relative_to(run.dir.resolve()):
        raise InputError(f"The working directory is inside {run.id}. Leave it first.")
    queue, trials = Queue(), list_runs(run.dir)[0] if run._is_sweep else []
    for each in (run, *trials):
        status = queue.observed(each).status
        # A stopped sweep's unstarted trials also read as queued, but no job waits for them.
        if status == "running" or (status == "queued" and read_ticket(each.dir)):
            raise InputError(f"{run.id} is {status}. Stop it first, with `mlrun cancel {short_path(run.dir)}`.")
    return run.dir, f"a sweep of {len(trials):,} trials" if run._is_sweep else run.status


def _agrees(count: int) -> bool:
    print(
        f"Delete {'this' if count == 1 else f'these {count:,}'} for good? [y/N] ", end="", file=sys.stderr, flush=True
    )
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        say("")
        raise InputError("There was no answer, so nothing was removed. In a script, give --yes.")
    return answer.strip().lower() in ("y", "yes")
