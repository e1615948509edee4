"""The list of commands. Only the one that runs is imported."""

import difflib
import gc
import pkgutil
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import mlrun
from mlrun.cli import completion, streams

# Each command is the function of its name in the module of its name.
_PANELS = {
    "Training": ["train", "sweep", "resume", "fork", "cancel", "config"],
    "Checks": ["gradcheck", "verify"],
    "Results": ["ls", "show", "compare", "report", "rm"],
    "Trained models": ["eval", "predict", "export"],
    "Setting up": ["init", "doctor"],
}
_COMMANDS = {name: panel for panel, names in _PANELS.items() for name in names}


# Contexts and commands are typed Any below, since they are Click's in some versions of Typer and its own in others.
class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        if not ctx.resilient_parsing and any(each.name == "settings" for each in self.params):
            self._refuse_settings_as_options(ctx, args[:end])
        if self.params[0].name == "settings" and "--" in args:  # Click drops the first, and a command follows it
            args = [*args[:end], "--", *args[end:]]
        return super().parse_args(ctx, args)

    def _refuse_settings_as_options(self, ctx: Any, args: list[str]) -> None:
        known = [name for each in self.get_params(ctx) for name in each.opts if name.startswith("--")]
        for name in (each.partition("=")[0] for each in args):
            if name.startswith("--") and not difflib.get_close_matches(name, known, cutoff=0.75):
                example = "conf=my.yaml" if name.startswith("--conf") else "optimizer.lr=1e-3"
                fix = f"Settings take no dashes, as in {example}."
                if any(each.endswith((".py", ".sh")) for each in args):
                    fix = "A script's command goes after --, as in: mlrun train -- python train.py --lr 0.1"
                ctx.fail(f"No such option: {name}. {fix}")


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, name: str) -> Any:
        if name not in _COMMANDS:
            self.commands = {each: _load(each) for each in _COMMANDS}  # Typer suggests the nearest of these
            return None
        return _load(name)


def _load(name: str) -> Any:
    function = pkgutil.resolve_name(f"mlrun.cli.{name}:{name}")
    alone = typer.Typer(add_completion=False, rich_markup_mode="markdown")
    alone.command(name, cls=_Command, rich_help_panel=_COMMANDS[name])(function)
    return typer.main.get_command(alone)


app = typer.Typer(cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"mlrun {mlrun.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.", metavar="")
    ] = False,
) -> None:
    """Train models from a config, sweep any script, and check gradients. A killed run resumes to the same bytes.

    Try `mlrun train conf=digits_mlp`, or for a table of your own:

    `mlrun train data=table data.path=FILE data.target=COLUMN`

    Or for any script: `mlrun sweep lr=1e-3,1e-2 -- python train.py --lr {lr}`
    """


@streams.guarded()
def main() -> None:
    gc.disable()  # until `reporting`: collecting during the imports takes a tenth of a small run
    completion.split_bash_words()
    app(prog_name="mlrun")
