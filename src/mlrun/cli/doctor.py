"""`mlrun doctor`."""

from pathlib import Path

import typer

from mlrun.cli.arguments import Json, RunsDir
from mlrun.cli.terminal import plain, print_json, reporting, stdout_to_stderr
from mlrun.cli.views.columns import new_table, print_table

_COLOURS = {"ok": "green", "missing": "yellow", "broken": "red"}


def doctor(runs_dir: RunsDir = Path("runs"), as_json: Json = False) -> None:
    """Report the engines, devices and extras here, and how to get the rest."""
    from mlrun.project.doctor import examine

    with reporting(as_json), stdout_to_stderr():
        findings = examine(runs_dir)
    passed = all(finding.status != "broken" for finding in findings)
    if as_json:
        print_json({"passed": passed, "checks": [finding._asdict() for finding in findings]})
    else:
        rows = (
            (name, plain(status, _COLOURS[status]), plain(detail) + plain(f"\n{fix}" if fix else "", "cyan"))
            for name, status, detail, fix in findings
        )
        print_table(new_table(("part", "status", "detail"), rows))
    if not passed:
        raise typer.Exit(1)
