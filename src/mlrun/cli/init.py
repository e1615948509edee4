"""`mlrun init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.arguments import Json
from mlrun.cli.terminal import print_json, reporting, say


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
        advice = " It should list runs/." if name == ".gitignore" else ""
        say(f"Kept {folder / name} as it was.{advice}", "yellow")
    enter = "" if folder == Path(".") else f"cd {shlex.quote(str(folder))} && "
    say(f"To train: {enter}mlrun train conf=config.yaml")
    if as_json:
        print_json({"dir": str(folder.absolute()), **files})
