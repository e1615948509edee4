"""`mlrun report`."""

from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.arguments import Json, Runs, RunsDir, Status, Tag, Where, chosen_runs
from mlrun.cli.terminal import print_json, reporting, say
from mlrun.outputs.earlier_results import is_report
from mlrun.outputs.overwriting import require_safe_output
from mlrun.outputs.writing import format_of, writing
from mlrun.wording import plural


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
        entries = chosen_runs(runs, runs_dir, status, tag, where)
        require_safe_output(out, [], [entry.run for entry in entries], runs_dir, is_report)
        page = build_report(entries)
        with writing(out) as file:
            file.write(page)
    say(f"Wrote {out}: {plural(len(entries), 'run')}, {len(page) / 1e6:.1f} MB.", "green")
    if as_json:
        print_json({"out": str(out.absolute()), "bytes": len(page), "runs": [entry.name for entry in entries]})
