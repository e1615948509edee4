"""The list of commands."""

from collections.abc import Callable, Sequence
from typing import Annotated

import typer

import mlrun
from mlrun.cli import checking, looking, sweeping, training

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)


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
    "Results": [looking.ls, looking.show],
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


def main() -> None:
    app(prog_name="mlrun")
