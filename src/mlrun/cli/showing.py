"""`mlrun show`."""

import shlex
import textwrap
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from rich.text import Text

from mlrun.cli.scores import scores
from mlrun.cli.terminal import (
    Json,
    RunName,
    RunsDir,
    flag,
    messages,
    number,
    plain,
    print_json,
    reporting,
    results,
    say,
    short_path,
)
from mlrun.config.recorded import read_config
from mlrun.launchers.queue import Queue, find_run_or_sweep
from mlrun.launchers.submissions import read_submission
from mlrun.reporting.entries import Entry, as_text
from mlrun.reporting.history import at_best_step
from mlrun.runs.record import LIVE
from mlrun.runs.run import Run, read_run, summary

_POLL_SECONDS, _QUEUE_SECONDS = 0.5, 30
_MOST_PLOTS = 3


def show(
    run: RunName = "latest",
    follow: Annotated[bool, flag("--follow", "-f", help="Watch a live run until it ends.")] = False,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Show a run or a sweep: its results, its config, and how to go on."""
    with reporting(as_json):
        found = Queue().observed(find_run_or_sweep(run, runs_dir))
        if follow:
            found = _follow_sweep(found) if found.record.is_sweep else _follow(found)
        if found.record.is_sweep:
            from mlrun.cli.sweep_views import show_sweep

            show_sweep(found, as_json)
        elif as_json:
            submission = read_submission(found.dir)
            job = {"job": submission.job, "log": submission.log} if submission else {}
            print_json(
                found.record.document("owner", "settings", "statistics")
                | summary(found)
                | job
                | {"config": _final_config(found)}
            )
        else:
            blocks = [_aligned(_facts(found)), *_plots(found), _aligned(_config(found)), _aligned(_next(found), False)]
            results.print(Text("\n\n").join(filter(None, blocks)), soft_wrap=True)


def _facts(run: Run) -> dict[str, Any]:
    known, submission = run.record, read_submission(run.dir)
    job = submission and f"{submission.job} on {submission.cluster}, logging to {short_path(Path(submission.log))}"
    if not known.has_begun:
        status, notes = f"{run.status}, before step 1", "\n".join(known.notes)
        return {"run": short_path(run.dir), "status": status, "error": run.error, "job": job, "notes": notes}
    trace, early = run.dir / "traceback.txt", run.status == "completed" and run.step < (known.total_steps or 0)
    return {
        "run": short_path(run.dir),
        "status": f"{run.status} at step {run.step:,} of {known.total_steps:,}" + ", stopped early" * early,
        "error": run.error,
        "traceback": run.error and trace.is_file() and short_path(trace),
        "engine": known.engine_label,
        "stack": known.stack and f"trained as one of {len(known.stack):,} stacked trials",
        "model": f"{known.model} ({known.tier} tier) on {known.data}",
        "tags": ", ".join(run.tags),
        **scores(run),
        "started": f"{datetime.fromtimestamp(known.created):%Y-%m-%d %H:%M:%S} on {known.host}",
        "job": job,
        "versions": ", ".join(f"{name} {version}" for name, version in known.versions.items()),
        "commit": known.git and known.git["commit"][:12] + " with uncommitted changes" * known.git["dirty"],
        "changes": "; ".join(f"{each['key']}={each['new']} after step {each['step']}" for each in known.changes),
        "best used": " ".join(f"{key}={as_text(value)}" for key, value in _settings_at_best(run).items()),
        "notes": "\n".join(known.notes),
    }


def _final_config(run: Run) -> dict[str, Any]:
    return read_config(run.dir) if run.record.has_begun else {}


def _settings_at_best(run: Run) -> dict[str, Any]:
    """Those that have changed since the best checkpoint."""
    final = _final_config(run) if run.record.changes else {}
    return {key: value for key, value in at_best_step(final, run).items() if value != final.get(key)}


def _config(run: Run) -> dict[str, str]:
    """A line for each section, without the keys that are not set."""
    sections: dict[str, list[str]] = {}
    for key, value in _final_config(run).items():
        section, _, name = key.partition(".")
        if value not in (None, []) and section not in ("runs_dir", "tags", "launcher", "sweep"):
            sections.setdefault(section, []).append(
                f"{name}=" * (name not in ("", "name", "_target_")) + as_text(value)
            )
    return {section: " ".join(parts) for section, parts in sections.items()}


def _next(run: Run) -> dict[str, Any]:
    folder, known = short_path(run.dir), run.record
    train = known.has_begun and f"mlrun train {shlex.quote(f'conf={folder}/config.yaml')}"
    caveat = "with the changes from step 1 on" if known.changes else "outside its stack" if known.stack else ""
    return {
        "repeat": not caveat and train,
        "restart": caveat and f"{train}\n{caveat}, so its numbers may differ",
        "resume": run.status in ("interrupted", "failed", "lost") and f"mlrun resume {shlex.quote(folder)}",
    }


def _aligned(facts: Mapping[str, Any], wrap: bool = True) -> Text:
    """Paths and commands stay on one line, so that they can be copied."""
    lines = []
    for name, fact in facts.items():
        parts = plain(fact).plain.split("\n") if fact else []
        if wrap and results.is_terminal and name not in ("run", "traceback"):
            width = max(20, results.width - 11)
            parts = [line for part in parts for line in textwrap.wrap(part, width, break_on_hyphens=False)]
        lines += [Text.assemble(plain(f"{name * (not n):<10} ", "bold"), part) for n, part in enumerate(parts)]
    return Text("\n").join(lines)


def _plots(run: Run, most: int = _MOST_PLOTS) -> list[Text]:
    from mlrun.cli.plots import plot
    from mlrun.reporting.curves import Curve, read_curves

    quantities: dict[str, dict[str, Curve]] = {"loss": {}, Entry.of(run).monitor.partition("/")[2]: {}}
    for key, curve in read_curves(run.dir).items():
        split, _, name = key.partition("/")
        if split != "test" and name != "lr" and not name.startswith("grad_norm"):
            quantities.setdefault(name, {})[split] = curve
    drawable = [(name, each) for name, each in quantities.items() if any(len(c.steps) > 1 for c in each.values())]
    last = max((max(curve.steps) for _, each in drawable for curve in each.values()), default=0)
    unicode = results.encoding.startswith("utf")
    return [plot(name, each, min(results.width, 100), last, unicode=unicode) for name, each in drawable[:most]]


class _Watch:
    """Reads a run again and again, but asks Slurm seldom."""

    def __init__(self) -> None:
        self._queue = Queue()

    @property
    def queue(self) -> Queue:
        if time.time() - self._queue.taken > _QUEUE_SECONDS:
            self._queue = Queue()
        return self._queue

    def again(self, run: Run) -> Run:
        time.sleep(_POLL_SECONDS)
        return self.queue.observed(read_run(run.dir))


def _follow(run: Run) -> Run:
    """On a terminal the curves are drawn again as they grow. Elsewhere there is a line for each newest record."""
    from rich.live import Live

    from mlrun.reporting.curves import newest_record

    watch, last, due = _Watch(), "", 0.0
    with Live(console=messages, transient=True, auto_refresh=False) as live:
        while run.status in LIVE:
            record = newest_record(run.dir)
            values = [f"{record.get('split')}/{name} {number(record[name])}" for name in list(record)[4:8]]
            total = run.record.total_steps or 0
            line = "  ".join([run.status, *[f"step {record.get('step', 0):,} of {total:,}"] * bool(total), *values])
            if line != last and time.monotonic() >= due:
                last, began = line, time.monotonic()
                if messages.is_terminal:
                    live.update(Text("\n").join([plain(line, "cyan"), *_plots(run, 2)]), refresh=True)
                else:
                    say(line)
                due = began + 10 * (time.monotonic() - began)  # a long log must not take a core from the run
            run = watch.again(run)
    return run


def _follow_sweep(sweep: Run) -> Run:
    from mlrun.cli.sweep_views import accumulator
    from mlrun.sweep.state import SweepState

    watch, state, last = _Watch(), SweepState(sweep.dir), ""
    while state.refresh(queue=watch.queue).status(sweep) in LIVE:
        if last != (last := accumulator(state)):
            say(last)
        sweep = watch.again(sweep)
    return sweep
