"""`mlrun train`, `resume` and `config`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlrun.cli.terminal import (
    Json,
    RunName,
    RunsDir,
    Settings,
    number,
    print_json,
    reporting,
    say,
    say_facts,
    short_path,
    split_conf,
    stdout_to_stderr,
)
from mlrun.errors import InputError

if TYPE_CHECKING:
    from mlrun.runs.run import Run


def train(
    settings: Settings = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the config, the data and one step; write nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train one run.

    For example: `mlrun train conf=digits_mlp optimizer.lr=1e-3 trainer.epochs=5`
    """
    from mlrun.cli.progress import Display
    from mlrun.experiment import start
    from mlrun.experiment.config.schema import load_config
    from mlrun.experiment.config.search import Search
    from mlrun.experiment.own_code import roots_for

    with reporting(as_json), stdout_to_stderr():
        if not settings:
            shipped = ", ".join(Search().options("experiment"))
            raise InputError(f"Say what to train: conf=FILE, or conf=NAME for one of {shipped}.")
        checked, folder = load_config(*split_conf(settings))
        if dry_run:
            report = start.dry_run(checked, roots_for(folder), Display())
        else:
            run = start.start_run(checked, roots_for(folder), Display())
    if not dry_run:
        _conclude(run, as_json)
        return
    say(f"The dry run passed: the first step's loss is {number(report['metrics']['train/loss'])}. Nothing was written.")
    if as_json:
        print_json(report)


def resume(
    run: RunName,
    settings: Annotated[list[str] | None, typer.Argument(metavar="[key=value]...", help="Keys to change.")] = None,
    current_code: Annotated[
        bool, typer.Option("--current-code", help="Use your modules as they are now, not the run's copy.")
    ] = False,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Continue a run in its folder, from its last checkpoint."""
    from mlrun.cli.progress import Display
    from mlrun.experiment.resume import resume_run
    from mlrun.runs.run import find_run

    with reporting(as_json), stdout_to_stderr():
        overrides = [each for each in settings or () if not each.startswith("runs_dir=")]
        places = [Path(each.partition("=")[2]).expanduser() for each in settings or () if each not in overrides]
        resumed = resume_run(find_run(run, [runs_dir, *places][-1]).dir, overrides, Display(), current_code)
    _conclude(resumed, as_json)


def config(settings: Settings = None, as_json: Json = False) -> None:
    """Print a config with every key, once it is composed and checked."""
    from mlrun.experiment.config.interpolation import as_written
    from mlrun.experiment.config.schema import load_config

    with reporting(as_json):
        checked = load_config(*split_conf(settings))[0]
    if as_json:
        print_json(as_written(checked.tree()))
    else:
        print(checked.to_yaml(), end="")


def _conclude(run: "Run", as_json: bool) -> None:
    from mlrun.cli.looking import scores
    from mlrun.runs.run import summary

    folder = short_path(run.dir)
    if run.status == "completed":
        say_facts(scores(run))
        say(f"Completed after {run.step:,} steps. The results are in {folder}", "green")
    else:
        say(f"Error: {run.error}" if run.error else f"Stopped, with step {run.step:,} saved.", "red" * bool(run.error))
        say(f"To continue: mlrun resume {shlex.quote(folder)}")
    if as_json:
        print_json(summary(run))
    if run.status != "completed":
        raise typer.Exit(1 if run.status == "failed" else 128 + run._record["signal"])
