"""`mlrun compare` and `report`."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlrun.cli.choosing import Runs, Sort, Status, Tag, Where
from mlrun.cli.columns import natural_width, print_columns
from mlrun.cli.terminal import Json, RunsDir, flag, plain, print_json, reporting, results, say
from mlrun.errors import InputError
from mlrun.outputs.overwriting import require_safe_output
from mlrun.outputs.writing import format_of, writing

if TYPE_CHECKING:
    from mlrun.reporting.entries import Entry

_WIDEST = 24


class Form(enum.StrEnum):
    csv = "csv"
    markdown = "markdown"


def compare(
    runs: Runs = None,
    status: Status = None,
    tag: Tag = None,
    where: Where = None,
    sort: Sort = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Show only this metric; may be repeated.")
    ] = None,
    group: Annotated[bool, flag(help="Average over seeds and folds.")] = True,
    form: Annotated[Form | None, typer.Option("--format", help="Print this instead of a table.")] = None,
    out: Annotated[Path | None, typer.Option(help="Write a .csv or .md file.")] = None,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Put runs side by side: the keys that differ, and the best scores."""
    from mlrun.reporting.comparison import compare
    from mlrun.reporting.query import require_known

    with reporting(as_json):
        if form and (out or as_json):
            raise InputError("--format is for printing. With --out the extension decides, and --json prints JSON.")
        entries = _chosen(runs, runs_dir, status, tag, where)
        require_known([*(metric or ()), *([sort.removeprefix("-")] if sort else ())], entries)
        comparison = compare(entries, metric or (), group, sort)
        if out:
            text = comparison.csv() if format_of(out, (".csv", ".md")) == ".csv" else comparison.markdown()
            require_safe_output(out, [], [entry.run for entry in entries], runs_dir)
            with writing(out) as file:
                file.write(text.encode(errors="replace"))
            say(f"Wrote {out}.", "green")
    if as_json:
        print_json(comparison.document())
    elif form:
        text = comparison.csv() if form is Form.csv else comparison.markdown()
        print(plain(text.replace("\r\n", "\n")).plain, end="")
    elif not out:
        _print_fitting(comparison.cells())
    for note in comparison.notes:
        say(f"Note: {note}", "yellow")


def _print_fitting(cells: list[list[str]]) -> None:
    """A row for each run if that fits. Otherwise a column for each, in as many blocks as it takes."""
    if results.is_terminal and natural_width(cells) > results.width:
        # The first column also tells the count, and one long path should not cost a block.
        header = cells[0]
        kept = [place for place, name in enumerate(header) if name != "count"]
        cells = [
            [row[n] if len(row[n]) <= _WIDEST or not n else f"…{row[n][1 - _WIDEST :]}" for n in kept]
            for row in cells[1:]
        ]
        cells.insert(0, [name for name in header if name != "count"])
    if not results.is_terminal or natural_width(cells) <= results.width:
        print_columns(cells)
        return
    names, *rows = cells
    if len(rows) > 6:  # many runs read better as rows, so the columns go into blocks instead
        names, *rows = map(list, zip(*cells, strict=True))
    while rows:
        count = 1
        while count < len(rows) and natural_width([*zip(names, *rows[: count + 1], strict=True)]) <= results.width:
            count += 1
        print_columns([*zip(names, *rows[:count], strict=True)])
        rows = rows[count:]
        results.line(bool(rows))


def report(
    runs: Runs = None,
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
    status: Status = None,
    tag: Tag = None,
    where: Where = None,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Write one HTML file of curves and tables, which works offline."""
    from mlrun.reporting.report.page import build_report

    with reporting(as_json):
        format_of(out, (".html", ".htm"))
        entries = _chosen(runs, runs_dir, status, tag, where)
        require_safe_output(out, [], [entry.run for entry in entries], runs_dir)
        page = build_report(entries)
        with writing(out) as file:
            file.write(page)
    say(f"Wrote {out}: {len(entries):,} run{'s' * (len(entries) > 1)}, {len(page) / 1e6:.1f} MB.", "green")
    if as_json:
        print_json({"out": str(out.absolute()), "bytes": len(page), "runs": [entry.name for entry in entries]})


def _chosen(runs: Runs, runs_dir: Path, status: Status, tag: Tag, where: Where) -> list["Entry"]:
    from mlrun.reporting.entries import gather
    from mlrun.reporting.query import Query

    chosen = Query.parse(status or (), tag or (), where or (), None, None).apply(gather(runs or (), runs_dir))
    if not chosen:
        raise InputError("No run meets these conditions. `mlrun ls --trials` lists them all.")
    return chosen
