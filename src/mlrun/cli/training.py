"""`mlrun train`, `resume` and `config`."""

import shlex
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.scores import scores
from mlrun.cli.terminal import (
    TABLE_SETTINGS,
    Detach,
    Json,
    RunName,
    RunsDir,
    Settings,
    flag,
    messages,
    number,
    print_json,
    reporting,
    say,
    say_facts,
    say_left_running,
    short_path,
    split_conf,
    stdout_to_stderr,
)
from mlrun.errors import InputError
from mlrun.launchers.queue import find_run_or_sweep
from mlrun.launchers.submissions import read_submission
from mlrun.runs.run import Run, summary


def train(
    settings: Settings = None,
    dry_run: Annotated[bool, flag("--dry-run", help="Check the config, the data and one step; write nothing.")] = False,
    multirun: Annotated[bool, flag("--multirun", "-m", help="Do as `mlrun sweep` does.")] = False,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Train one run.

    For example: `mlrun train conf=digits_mlp optimizer.lr=1e-3 trainer.epochs=5`
    """
    if multirun:
        from mlrun.cli.sweeping import sweep

        sweep(settings, dry_run, detach, as_json)
        return
    from mlrun.cli.progress import Display
    from mlrun.config.schema import load_config
    from mlrun.config.search import Search
    from mlrun.config.user_code import roots_for
    from mlrun.experiment import start
    from mlrun.launchers import single

    with reporting(as_json), stdout_to_stderr():
        if not settings:
            shipped = ", ".join(Search().options("experiment"))
            raise InputError(f"Say what to train: conf=FILE, {TABLE_SETTINGS}, or conf=NAME for one of {shipped}.")
        checked, folder = load_config(*split_conf(settings))
        checked = single.for_one_run(checked, settings)
        if dry_run:
            report = start.dry_run(checked, roots_for(folder), Display())
        else:
            run = single.start(checked, roots_for(folder), detach, Display(), partial(_follow, detach=detach))
    if not dry_run:
        _conclude(run, as_json)
        return
    say(f"The dry run passed: the first step's loss is {number(report['metrics']['train/loss'])}. Nothing was written.")
    if as_json:
        print_json(report)


def resume(
    run: RunName,
    settings: Annotated[list[str] | None, typer.Argument(metavar="key=value", help="Keys to change.")] = None,
    current_code: Annotated[
        bool, flag("--current-code", help="Use your modules as they are now, not the run's copy.")
    ] = False,
    runs_dir: RunsDir = Path("runs"),
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Continue a run or a sweep in its folder, from its last checkpoints."""
    from mlrun.cli.progress import Display
    from mlrun.cli.sweeping import resume_sweep
    from mlrun.launchers import single

    with reporting(as_json):
        overrides = [each for each in settings or () if not each.startswith("runs_dir=")]
        places = [Path(each.partition("=")[2]).expanduser() for each in settings or () if each not in overrides]
        found = find_run_or_sweep(run, [runs_dir, *places][-1])
        if found.record.is_sweep:
            if current_code:
                raise InputError("A sweep keeps its code, so that its trials stay comparable. Start another sweep.")
            resume_sweep(found.dir, overrides, detach, as_json)
            return
        resume_one: Callable[..., Run] = single.resume
        if (found.dir.parent / "plan.json").is_file():
            from mlrun.sweep.driver import resume_trial

            resume_one = resume_trial
        with stdout_to_stderr():
            resumed = resume_one(found, overrides, current_code, detach, Display(), partial(_follow, detach=detach))
    _conclude(resumed, as_json)


def _follow(run: Run, detach: bool) -> Run:
    from mlrun.launchers.waiting import follow

    submission, folder = read_submission(run.dir), short_path(run.dir)
    assert submission
    say_facts({"run": folder, "job": f"{submission.job}, logging to {short_path(Path(submission.log))}"})
    try:
        return run if detach else follow(run.dir, say)
    except KeyboardInterrupt:
        say_left_running(folder)
        raise


def config(settings: Settings = None, as_json: Json = False) -> None:
    """Print a config with every key, once it is composed and checked."""
    from mlrun.config.interpolation import as_written
    from mlrun.config.schema import load_config

    with reporting(as_json):
        checked = load_config(*split_conf(settings))[0]
    if as_json:
        print_json(as_written(checked.tree()))
    else:
        sys.stdout.buffer.write(checked.to_yaml().encode())  # as a config file is read, whatever the locale


def _conclude(run: Run, as_json: bool) -> None:
    if not run.record.followed:  # of a launcher's ranks, only the first speaks
        _report(run, as_json)
    if run.error or run.status in ("failed", "lost"):
        raise typer.Exit(1)
    if run.status == "interrupted":
        raise typer.Exit(128 + (run.record.signal or signal.SIGTERM))


def _report(run: Run, as_json: bool) -> None:
    folder = short_path(run.dir)
    if run.status in ("queued", "running"):
        say_left_running(folder)
    elif run.status == "completed" and not run.error:
        say_facts(scores(run))
        say(f"Completed after {run.step:,} steps. The results are in {folder}", "green")
        if messages.is_terminal:
            say(f"For its curves: mlrun show {shlex.quote(folder)}", "dim")
    else:
        say(f"Error: {run.error}" if run.error else f"Stopped, with step {run.step:,} saved.", "red" * bool(run.error))
        say(f"To continue: mlrun resume {shlex.quote(folder)}")
    if as_json:
        print_json(summary(run))
