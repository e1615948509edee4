"""`mlrun init` and `doctor`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.terminal import Json, RunsDir, new_table, plain, print_json, print_table, reporting, say

_COLOURS = {"ok": "green", "missing": "yellow", "broken": "red"}


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to start it.")] = Path("."),
    as_json: Json = False,
) -> None:
    """Start a project of your own: a config and a model that train at once."""
    from mlrun.project.starter import start_project

    with reporting(as_json):
        files = start_project(folder)
    for name in files["created"]:
        say(f"Created {folder / name}", "green")
    for name in files["kept"]:
        say(f"Kept {folder / name} as it was." + " It should list runs/." * (name == ".gitignore"), "yellow")
    enter = f"cd {shlex.quote(str(folder))} && " * (folder != Path("."))
    say(f"To train: {enter}mlrun train conf=config.yaml")
    if as_json:
        print_json({"dir": str(folder.absolute()), **files})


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
