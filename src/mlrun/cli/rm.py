"""`mlrun rm`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.arguments import Json, RunsDir, flag
from mlrun.cli.completion import run_names
from mlrun.cli.terminal import print_json, reporting, say, short_path
from mlrun.errors import InputError
from mlrun.sweep.removal import removable, remove, size_of


def rm(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Runs or sweeps.", autocompletion=run_names)],
    yes: Annotated[bool, flag("--yes", "-y", help="Do not ask.")] = False,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Delete runs or sweeps, after asking. A live one is refused."""
    with reporting(as_json):
        folders = removable(runs, runs_dir)
        for folder, state in folders.items():
            say(f"{short_path(folder)}  {state}, {size_of(folder) / 1e6:,.1f} MB")
        if not yes and not _agrees(len(folders)):
            say("Nothing was removed.")
            if as_json:
                print_json({"removed": []})
            raise typer.Exit(1)
        remove(folders)
    say(f"Removed {len(folders):,}.", "green")
    if as_json:
        print_json({"removed": list(map(str, folders))})


def _agrees(count: int) -> bool:
    these = "this" if count == 1 else f"these {count:,}"
    print(f"Delete {these} for good? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        say("")
        raise InputError("There was no answer, so nothing was removed. In a script, give --yes.")
    return answer.strip().lower() in ("y", "yes")
