"""`mlrun doctor`."""

from pathlib import Path

import typer

from mlrun.cli.arguments import Json, RunsDir
from mlrun.cli.terminal import new_table, plain, print_json, print_table, reporting

_COLOURS = {"ok": "green", "missing": "yellow", "broken": "red"}


def doctor(runs_dir: RunsDir = Path("runs"), as_json: Json = False) -> None:
    """Report the engines, devices and extras here, and how to get the rest."""
    from mlrun.project.doctor import examine

    with reporting(as_json):
        findings = examine(runs_dir)
    passed = all(finding.status != "broken" for finding in findings)
    if as_json:
        print_json({"passed": passed, "checks": [finding._asdict() for finding in findings]})
    else:
        table = new_table("part", "status", "detail")
        for name, status, detail, fix in findings:
            said = plain(detail) + plain(f"\n{fix}" if fix else "", "cyan")
            table.add_row(plain(name), plain(status, _COLOURS[status]), said)
        print_table(table)
    if not passed:
        raise typer.Exit(1)
