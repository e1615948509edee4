"""`mlrun train`, `resume` and `config`."""

import dataclasses
import shlex
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mlrun.cli import sweeping
from mlrun.cli.terminal import (
    Detach,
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
from mlrun.runs.run import Run, find_run_or_sweep, has_record, read_run, summary
from mlrun.sweep.slurm.tickets import Queue, read_ticket, ticket_path

if TYPE_CHECKING:
    from mlrun.experiment.config.schema import Config


def train(
    settings: Settings = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the config, the data and one step; write nothing.")
    ] = False,
    multirun: Annotated[bool, typer.Option("--multirun", "-m", help="Do as `mlrun sweep` does.")] = False,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Train one run.

    For example: `mlrun train conf=digits_mlp optimizer.lr=1e-3 trainer.epochs=5`
    """
    if multirun:
        sweeping.sweep(settings, dry_run, detach, as_json)
        return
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
        checked = _for_one_run(checked, settings, detach)
        if dry_run:
            report = start.dry_run(checked, roots_for(folder), Display())
        elif checked.launcher.name == "slurm":
            from mlrun.sweep.slurm.single import submit_new

            run = _follow(submit_new(checked, roots_for(folder)), detach)
        else:
            if checked.run_id:
                _refuse_queued(Path(checked.runs_dir, checked.run_id))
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
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Continue a run or a sweep in its folder, from its last checkpoints."""
    with reporting(as_json):
        overrides = [each for each in settings or () if not each.startswith("runs_dir=")]
        places = [Path(each.partition("=")[2]).expanduser() for each in settings or () if each not in overrides]
        found = find_run_or_sweep(run, [runs_dir, *places][-1])
        if found._is_sweep:
            if current_code:
                raise InputError("A sweep keeps its code, so that its trials stay comparable. Start another sweep.")
            sweeping.resume_sweep(found.dir, overrides, detach, as_json)
            return
        with stdout_to_stderr():
            resumed = _resume_run(found, overrides, current_code, detach)
    _conclude(resumed, as_json)


def _resume_run(run: Run, overrides: list[str], current_code: bool, detach: bool) -> Run:
    from mlrun.cli.progress import Display
    from mlrun.experiment.resume import resume_run
    from mlrun.experiment.start import start_run
    from mlrun.sweep.slurm import single

    config = _for_one_run(single.config_on_resume(run, overrides), overrides, detach)
    if config.launcher.name == "slurm" and (run.status != "completed" or overrides):
        if current_code:
            raise InputError("A job runs the code as it was submitted. Add launcher=local, or train a new run.")
        ticket = read_ticket(run.dir)
        if not overrides and ticket and not ticket.cancelled and Queue().holds(ticket):
            return _follow(run, detach)
        single.require_idle(run.dir)
        return _follow(single.submit_again(run, config, overrides), detach)
    _refuse_queued(run.dir)
    if (run.dir / "run.json").exists():
        return resume_run(run.dir, overrides, Display(), current_code)
    config = dataclasses.replace(config, runs_dir=str(run.dir.parent), run_id=run.id)
    return start_run(config, single.roots_as_submitted(run.dir), Display())


def _for_one_run(config: "Config", arguments: list[str], detach: bool) -> "Config":
    for key in (argument.lstrip("+").partition("=")[0] for argument in arguments):
        if key.partition(".")[0] == "sweep" or key in ("launcher.workers", "launcher.max_parallel"):
            raise InputError(f"{key} does nothing for one run. Remove it, or use `mlrun sweep`.")
    if detach and config.launcher.name != "slurm":
        raise InputError("--detach is for launcher=slurm. On this machine, use nohup or tmux.")
    if config.sweep.params or config.sweep.cases:
        say("Note: this trains one run, and leaves the config's sweep section to `mlrun sweep`.", "yellow")
    return dataclasses.replace(config, sweep=type(config.sweep)())


def _refuse_queued(folder: Path) -> None:
    if has_record(folder) and read_ticket(folder):
        if Queue().observed(read_run(folder)).status == "queued":
            raise InputError(f"{folder.name} has a job in the queue. Stop it first with `mlrun cancel {folder}`.")
        if read_run(folder).status != "running":
            ticket_path(folder).unlink()  # or a later death would be laid at that job's door


def _follow(run: Run, detach: bool) -> Run:
    from mlrun.sweep.slurm.single import follow

    ticket, folder = read_ticket(run.dir), short_path(run.dir)
    assert ticket
    say_facts({"run": folder, "job": f"{ticket.job}, logging to {short_path(Path(ticket.log))}"})
    try:
        return run if detach else follow(run.dir, say)
    except KeyboardInterrupt:
        sweeping.say_left_running(folder)
        raise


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


def _conclude(run: Run, as_json: bool) -> None:
    if not run._record.get("followed"):  # of a launcher's ranks, only the first speaks
        _report(run, as_json)
    if run.error or run.status in ("failed", "lost"):
        raise typer.Exit(1)
    if run.status == "interrupted":
        raise typer.Exit(128 + (run._record.get("signal") or signal.SIGTERM))


def _report(run: Run, as_json: bool) -> None:
    from mlrun.cli.showing import scores

    folder = short_path(run.dir)
    if run.status in ("queued", "running"):
        sweeping.say_left_running(folder)
    elif run.status == "completed" and not run.error:
        say_facts(scores(run))
        say(f"Completed after {run.step:,} steps. The results are in {folder}", "green")
    else:
        say(f"Error: {run.error}" if run.error else f"Stopped, with step {run.step:,} saved.", "red" * bool(run.error))
        say(f"To continue: mlrun resume {shlex.quote(folder)}")
    if as_json:
        print_json(summary(run))
