"""`mlrun ls` and `show`."""

import shlex
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from mlrun.cli import sweep_views
from mlrun.cli.terminal import (
    Json,
    RunName,
    RunsDir,
    new_table,
    number,
    plain,
    print_json,
    print_table,
    reporting,
    results,
    say,
    say_facts,
    short_path,
    status_text,
)
from mlrun.errors import InputError
from mlrun.runs.run import Run, find_run_or_sweep, list_runs, summary
from mlrun.sweep.leaderboard import document
from mlrun.sweep.ledger import Ledger
from mlrun.sweep.slurm.tickets import Queue, read_ticket


def ls(
    sweep: Annotated[str | None, typer.Argument(metavar="[SWEEP]", help="List this sweep's trials instead.")] = None,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """List the runs and sweeps, oldest first."""
    with reporting(as_json):
        if sweep is not None:
            sweep_views.list_trials(find_run_or_sweep(sweep, runs_dir), as_json)
            return
        runs, problems = list_runs(runs_dir)
    queue, listed = Queue(), []
    table = new_table("id", "status", "engine", "model", "step", "best")
    for run in runs:
        try:
            shown, progress, best = _sweep_entry(run, queue) if run._is_sweep else _run_entry(queue.observed(run))
        except InputError as problem:
            problems.append(problem)
            continue
        listed.append(shown)
        cells = (_engine(run), run._record.get("model", ""), progress, best)
        table.add_row(plain(run.id), status_text(shown["status"]), *map(plain, cells))
    for each in problems:
        say(f"Note: {each}", "yellow")
    if as_json:
        print_json(listed)
    elif not runs:
        say(f"There are no runs in {runs_dir}. Try `mlrun train conf=digits_mlp`.")
    else:
        print_table(table)


def _run_entry(run: Run) -> tuple[dict[str, Any], str, str]:
    monitor = run._record.get("monitor")
    best = f"{monitor} {number(run.best['metrics'].get(monitor))}" if run.best and monitor else "-"
    return summary(run), f"{run.step:,}", best


def _sweep_entry(sweep: Run, queue: Queue) -> tuple[dict[str, Any], str, str]:
    ledger = Ledger(sweep.dir).refresh(queue=queue)
    shown = summary(sweep) | document(ledger, ledger.status(sweep), brief=True)
    finished = ledger.plan.trials - len(ledger.unfinished())
    best = f"{ledger.monitor} {number(shown['best']['mean'])}" if shown["best"] else "-"
    return shown, f"{finished:,}/{ledger.plan.trials:,} trials", best


def show(run: RunName, runs_dir: RunsDir = Path("runs"), as_json: Json = False) -> None:
    """Show a run or a sweep: its results, where it came from, and how to go on."""
    with reporting(as_json):
        found = Queue().observed(find_run_or_sweep(run, runs_dir))
        if found._is_sweep:
            sweep_views.show_sweep(found, as_json)
            return
    record, folder, ticket = found._record, short_path(found.dir), read_ticket(found.dir)
    if as_json:
        job = {"job": ticket.job, "log": ticket.log} if ticket else {}
        print_json({**{key: value for key, value in record.items() if key != "owner"}, **summary(found), **job})
        return
    job_line = ticket and f"{ticket.job} on {ticket.cluster}, logging to {short_path(Path(ticket.log))}"
    if "total_steps" not in record:
        known = {"run": folder, "status": f"{found.status}, before step 1", "error": found.error, "job": job_line}
        say_facts({name: fact for name, fact in known.items() if fact}, results)
        return
    git = record.get("git")
    facts = {
        "run": folder,
        "status": f"{found.status} at step {found.step:,} of {record.get('total_steps', 0):,}",
        "error": found.error,
        "engine": _engine(found),
        "model": f"{record.get('model')} ({record.get('tier')} tier) on {record.get('data')}",
        "tags": ", ".join(record.get("tags", ())),
        **scores(found),
        "started": f"{datetime.fromtimestamp(record['created']):%Y-%m-%d %H:%M:%S} on {record['host']}",
        "job": job_line,
        "versions": ", ".join(f"{name} {version}" for name, version in record.get("versions", {}).items()),
        "commit": git and git["commit"][:12] + " with uncommitted changes" * git["dirty"],
        "changes": "; ".join(
            f"{each['key']}={each['new']} after step {each['step']}" for each in record.get("changes", ())
        ),
        "repeat": f"mlrun train {shlex.quote(f'conf={folder}/config.yaml')}",
        "resume": found.status in ("interrupted", "failed", "lost") and f"mlrun resume {shlex.quote(folder)}",
    }
    say_facts({name: str(fact) for name, fact in facts.items() if fact}, results)


def scores(run: Run) -> dict[str, str]:
    """The last, best and test results, a line each."""

    def listed(metrics: Mapping[str, Any], *splits: str) -> str:
        shown = [name for name in metrics if name.startswith(splits) and not name.endswith(("/lr", "/grad_norm"))]
        return "  ".join(f"{name} {number(metrics[name])}" for name in sorted(shown, key=lambda n: "loss" not in n))

    split = "val/" if "val/loss" in run.metrics else "train/"
    lines = {"last": listed(run.metrics, split)}
    if run.best and run._record.get("monitor"):
        lines["best"] = f"{listed(run.best['metrics'], split)}  (step {run.best['step']:,})"
    lines["test"] = listed(run.metrics, "test/")
    return {name: line for name, line in lines.items() if line}


def _engine(run: Run) -> str:
    return run._record["engine"] + " (simulated)" * run._record["simulated"]
