"""`mlrun ls` and `show`."""

import shlex
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.table import Table

from mlrun.cli.terminal import (
    Json,
    RunName,
    RunsDir,
    number,
    plain,
    print_json,
    reporting,
    results,
    say,
    say_facts,
    short_path,
)
from mlrun.runs.run import Run, find_run, list_runs, summary

_COLOURS = {"completed": "green", "running": "cyan", "failed": "red", "lost": "red", "interrupted": "yellow"}


def ls(runs_dir: RunsDir = Path("runs"), as_json: Json = False) -> None:
    """List the runs, oldest first."""
    with reporting(as_json):
        runs, problems = list_runs(runs_dir)
    for problem in problems:
        say(f"Note: {problem}", "yellow")
    if as_json:
        print_json([summary(run) for run in runs])
    elif not runs:
        say(f"There are no runs in {runs_dir}. Try `mlrun train conf=digits_mlp`.")
    else:
        table = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 1))
        for heading in ("id", "status", "engine", "model", "step", "best"):
            table.add_column(heading, no_wrap=heading in ("id", "status"), overflow="fold")
        for run in runs:
            record = run._record
            monitor = record.get("monitor")
            best = f"{monitor} {number(run.best['metrics'].get(monitor))}" if run.best and monitor else "-"
            cells = (_engine(run), record.get("model", ""), f"{run.step:,}", best)
            table.add_row(plain(run.id), plain(run.status, _COLOURS.get(run.status, "")), *map(plain, cells))
        results.print(table, width=None if results.is_terminal else 1000, crop=False)


def show(run: RunName, runs_dir: RunsDir = Path("runs"), as_json: Json = False) -> None:
    """Show a run: its results, where it came from, and how to go on."""
    with reporting(as_json):
        found = find_run(run, runs_dir)
    record, folder = found._record, short_path(found.dir)
    if as_json:
        print_json({**{key: value for key, value in record.items() if key != "owner"}, **summary(found)})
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
