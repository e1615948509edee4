"""`mlrun compare`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mlrun.cli.arguments import Json, Runs, RunsDir, Sort, Status, Tag, Where, chosen_runs, flag
from mlrun.cli.terminal import plain, print_json, reporting, results, say
from mlrun.cli.views.columns import print_fitting
from mlrun.errors import InputError
from mlrun.outputs.earlier_results import is_comparison
from mlrun.outputs.overwriting import require_safe_output
from mlrun.outputs.writing import format_of, writing


def compare(
    runs: Runs = None,
    status: Status = None,
    tag: Tag = None,
    where: Where = None,
    sort: Sort = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Show only this metric; may be repeated.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="RUN", help="Set each row against this run's row, instead of the best.")
    ] = None,
    group: Annotated[bool, flag(help="Average over seeds and folds.")] = True,
    form: Annotated[
        Literal["csv", "markdown"] | None, typer.Option("--format", help="Print this instead of a table.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write a .csv or .md file.")] = None,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Put runs side by side: the keys that differ, the best scores, and whether they really differ."""
    from mlrun.reporting import tables
    from mlrun.reporting.comparison import compare, find_baseline
    from mlrun.reporting.query import known_key, known_sort

    with reporting(as_json):
        if form and (out or as_json):
            raise InputError("--format is for printing. With --out the extension decides, and --json prints JSON.")
        entries = chosen_runs(runs, runs_dir, status, tag, where)
        metric, sort = [known_key(name, entries) for name in metric or ()], known_sort(sort, entries)
        base = find_baseline(baseline, entries, runs_dir) if baseline else None
        entries += [base] if base and base not in entries else []
        comparison = compare(entries, metric, group, sort, base)
        if out:
            is_csv = format_of(out, (".csv", ".md")) == ".csv"
            text = tables.as_csv(comparison) if is_csv else tables.as_markdown(comparison)
            require_safe_output(out, [], [entry.run for entry in entries], runs_dir, is_comparison)
            with writing(out) as file:
                file.write(text.encode(errors="replace"))
            say(f"Wrote {out}.", "green")
    if as_json:
        print_json(tables.as_json(comparison))
    elif form:
        text = tables.as_csv(comparison) if form == "csv" else tables.as_markdown(comparison)
        print(plain(text.replace("\r\n", "\n")).plain, end="")
    elif not out:
        print_fitting(tables.score_cells(comparison))
        if tables.shows_versus(comparison):
            for title, cells in tables.versus_tables(comparison).items():
                results.print(plain(f"\n{title}:"), soft_wrap=True)
                print_fitting(cells)
        elif any(row.versus for row in comparison.groups):
            say("These differences may be luck. To test them, repeat each setting with the same few seeds.")
    for note in comparison.notes:
        say(f"Note: {note}", "yellow")
