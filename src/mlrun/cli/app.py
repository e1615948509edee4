"""The list of commands."""

from collections.abc import Callable, Sequence
from typing import Annotated

import typer

import mlrun
from mlrun.cli import checking, comparing, completion, listing, removing, showing, starting, sweeping, training, using

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"mlrun {mlrun.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train models from a config. A killed run resumes to the same bytes.

    Try `mlrun train conf=digits_mlp`.
    """


_PANELS: dict[str, Sequence[Callable[..., object]]] = {
    "Training": [training.train, sweeping.sweep, training.resume, sweeping.cancel, training.config],
    "Checks": [checking.gradcheck, checking.verify],
    "Results": [listing.ls, showing.show, comparing.compare, comparing.report, removing.rm],
    "Trained models": [using.evaluate, using.predict, using.export],
    "Setting up": [starting.init, starting.doctor],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command("eval" if command is using.evaluate else None, rich_help_panel=panel)(command)


def main() -> None:
    completion.part_words()
    app(prog_name="mlrun")
