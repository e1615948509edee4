"""`mlrun ls`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mlrun.cli.arguments import Json, RunsDir, Sort, Status, Tag, Where, flag
from mlrun.cli.completion import run_names
from mlrun.cli.terminal import reporting, say
from mlrun.cli.views.listing import list_entries, print_entries
from mlrun.files import to_json
from mlrun.reporting.query import Query, known_key
from mlrun.runs.run import summary


def ls(
    sweep: Annotated[
        str | None, typer.Argument(metavar="SWEEP", help="List this sweep's trials.", autocompletion=run_names)
    ] = None,
    status: Status = None,
    tag: Tag = None,
    where: Where = None,
    sort: Sort = None,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", min=1, metavar="N", help="The newest N, or the top N.")
    ] = None,
    column: Annotated[list[str] | None, typer.Option(metavar="KEY", help="Also show this key or metric.")] = None,
    trials: Annotated[bool, flag("--trials", help="List every sweep's trials in its place.")] = False,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """List runs and sweeps, oldest first.

    For example: `mlrun ls --where model=mlp --sort -val/accuracy -n 5`
    """
    with reporting(as_json):
        query = Query.parse(status or (), tag or (), where or (), sort, limit)
        everything = list_entries(sweep, runs_dir, trials)
        column, query = [known_key(key, everything) for key in column or ()], query.checked(everything)
        entries: list[Any] = query.apply(everything)
        if as_json:
            # A line for each, since JSON is written several times faster without indenting.
            print("[" + ",\n".join(to_json(summary(each.run) | each.more) for each in entries) + "]")
        elif entries:
            print_entries(entries, [*query.keys, *column], of_sweep=sweep is not None)
        elif everything:
            say(f"None of the {len(everything):,} meets these conditions.")
        else:
            say(f"There are no runs in {runs_dir}. Try `mlrun train conf=digits_mlp`.")
