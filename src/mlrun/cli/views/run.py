"""How `train` and `resume` report a run, and the status that they exit with."""

import shlex
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from mlrun.cli.terminal import messages, number, print_json, say, say_facts, say_left_running, short_path
from mlrun.launchers.submissions import read_submission
from mlrun.runs.run import Run, summary
from mlrun.wording import plural


def follow_job(run: Run, detach: bool) -> Run:
    from mlrun.launchers.waiting import follow

    submission, folder = read_submission(run.dir), short_path(run.dir)
    assert submission
    say_facts({"run": folder, "job": f"{submission.job}, logging to {short_path(Path(submission.log))}"})
    try:
        return run if detach else follow(run.dir, say)
    except KeyboardInterrupt:
        say_left_running(folder)
        raise


def finish_run(run: Run, as_json: bool) -> None:
    if not run.record.on_worker_rank:  # of a launcher's ranks, only the first speaks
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
        say(f"Completed after {plural(run.step, 'step')}. The results are in {folder}", "green")
        if messages.is_terminal:
            say(f"For its curves: mlrun show {shlex.quote(folder)}", "dim")
    else:
        stopped = f"Stopped, with step {run.step:,} saved." if run.record.checkpointed else "Stopped."
        ending = f"Error: {run.error}" if run.error else stopped
        say(ending, "red" if run.error else "")
        say(f"To continue: mlrun resume {shlex.quote(folder)}")
    if as_json:
        print_json(summary(run))


def scores(run: Run) -> dict[str, str]:
    """The last, best, baseline and test results, a line each."""
    split = "val/" if any(name.startswith("val/") for name in run.metrics) else "train/"
    lines = {"last": _listed(run.metrics, split)}
    if run.best and run.record.monitor:
        lines["best"] = f"{_listed(run.best['metrics'], split)}  (step {run.best['step']:,})"
    if run.best and (baseline := run.record.baseline) and (line := _listed(baseline["metrics"], split)):
        lines["baseline"] = f"{line}  (always {baseline['answer']})"
    lines["test"] = _listed(run.metrics, "test/")
    if run.best and (positive := run.record.positive):
        about = [name for name in ("f1", "precision", "recall", "average_precision") if split + name in run.metrics]
        others = f", like {', '.join(about[1:])}" if about[1:] else ""
        lines[about[0] if about else "f1"] = f"is of the class {positive}{others}; data.positive chooses another"
    return {name: line for name, line in lines.items() if line}


def _listed(metrics: Mapping[str, Any], split: str) -> str:
    shown = [name for name in metrics if name.startswith(split) and not name.endswith(("/lr", "/grad_norm"))]
    return "  ".join(f"{name} {number(metrics[name])}" for name in sorted(shown, key=lambda name: "loss" not in name))
