"""What `mlrun show` prints of a run, and how it follows a live one."""

import itertools
import os
import shlex
import textwrap
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.text import Text

from mlrun.cli.terminal import messages, number, plain, print_json, results, say, short_path
from mlrun.cli.views.plots import plot
from mlrun.cli.views.run import scores
from mlrun.cli.views.sweep import status_counts
from mlrun.config.recorded import read_config
from mlrun.launchers.queue import Queue
from mlrun.launchers.submissions import read_submission
from mlrun.reporting.curves import Curve, newest_record, read_curves
from mlrun.reporting.entries import Entry, as_text
from mlrun.reporting.history import at_best_step
from mlrun.runs.record import LIVE
from mlrun.runs.run import Run, read_run, summary
from mlrun.sweep.state import SweepState
from mlrun.tasks.nearby import files_near

_POLL_SECONDS, _QUEUE_SECONDS = 0.5, 30
_MOST_PLOTS, _MOST_FILES = 3, 5
_OWN_FILES = ("run.json", "config.yaml", "metrics.jsonl", "output.log", "traceback.txt")


def show_run(run: Run, as_json: bool) -> None:
    if as_json:
        submission = read_submission(run.dir)
        job = {"job": submission.job, "log": submission.log} if submission else {}
        recorded = run.record.document("owner", "settings", "statistics", "statistics_checksum", "calibration_checksum")
        print_json(recorded | summary(run) | job | {"config": _final_config(run)})
    else:
        blocks = [_aligned(_facts(run)), *_plots(run), _aligned(_config(run)), _aligned(_next_steps(run), wrap=False)]
        results.print(Text("\n\n").join(filter(None, blocks)), soft_wrap=True)


def _facts(run: Run) -> dict[str, Any]:
    record, submission = run.record, read_submission(run.dir)
    job = submission and f"{submission.job} on {submission.cluster}, logging to {short_path(Path(submission.log))}"
    if not record.has_begun:
        status, notes = f"{run.status}, before step 1", "\n".join(record.notes)
        return {"run": short_path(run.dir), "status": status, "error": run.error, "job": job, "notes": notes}
    trace, early = run.dir / "traceback.txt", run.status == "completed" and run.step < (record.total_steps or 0)
    length, output = f" of {record.total_steps:,}" if record.total_steps else "", run.dir / "output.log"
    return {
        "run": short_path(run.dir),
        "status": f"{run.status} at step {run.step:,}{length}" + (", stopped early" if early else ""),
        "error": run.error,
        "traceback": run.error and trace.is_file() and short_path(trace),
        "command": record.command,
        "output": output.is_file() and short_path(output),
        "saved": output.is_file() and _saved_files(run.dir),
        "engine": record.total_steps and record.engine_label,
        "stack": record.stack and f"trained as one of {len(record.stack):,} stacked trials",
        "model": record.total_steps and f"{record.model} ({record.tier} tier) on {record.data}",
        "tags": ", ".join(run.tags),
        **scores(run),
        "started": f"{datetime.fromtimestamp(record.created):%Y-%m-%d %H:%M:%S} on {record.host}",
        "job": job,
        "versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
        "commit": record.git
        and record.git["commit"][:12] + (" with uncommitted changes" if record.git["dirty"] else ""),
        "fork of": (origin := record.forked_from) and f"{origin['run']} at step {origin['step']:,}",
        "changes": "; ".join(f"{each['key']}={each['new']} after step {each['step']}" for each in record.changes),
        "best used": " ".join(f"{key}={as_text(value)}" for key, value in _settings_at_best(run).items()),
        "notes": "\n".join(record.notes),
    }


def _saved_files(folder: Path) -> str:
    """The first few that a script has left in its run's folder."""
    paths = (Path(entry) for entry in files_near(folder, folder / "code"))
    names = (name for path in paths if (name := os.path.relpath(path, folder)) not in _OWN_FILES)
    first = list(itertools.islice(names, _MOST_FILES + 1))
    return ", ".join(first[:_MOST_FILES]) + (" and more" if first[_MOST_FILES:] else "")


def _final_config(run: Run) -> dict[str, Any]:
    return read_config(run.dir) if run.record.has_begun else {}


def _settings_at_best(run: Run) -> dict[str, Any]:
    """The settings of the best checkpoint that have changed since."""
    final = _final_config(run) if run.record.changes else {}
    return {key: value for key, value in at_best_step(final, run).items() if value != final.get(key)}


def _config(run: Run) -> dict[str, str]:
    """A line for each section, without the keys that are not set."""
    sections: dict[str, list[str]] = {}
    for key, value in _final_config(run).items():
        section, _, name = key.partition(".")
        if value not in (None, []) and section not in ("runs_dir", "tags", "launcher", "sweep"):
            label = "" if name in ("", "name", "_target_") else f"{name}="
            sections.setdefault(section, []).append(label + as_text(value))
    return {section: " ".join(parts) for section, parts in sections.items()}


def _next_steps(run: Run) -> dict[str, Any]:
    folder, record = short_path(run.dir), run.record
    train = record.has_begun and f"mlrun train {shlex.quote(f'conf={folder}/config.yaml')}"
    rounds_otherwise = record.stack and not read_config(run.dir).get("engine.compile")
    caveat = "with the changes from step 1 on" if record.changes else "outside its stack" if rounds_otherwise else ""
    return {
        "repeat": not caveat and train,
        "restart": caveat and f"{train}\n{caveat}, so its numbers may differ",
        "resume": run.status in ("interrupted", "failed", "lost") and f"mlrun resume {shlex.quote(folder)}",
    }


def _aligned(facts: Mapping[str, Any], wrap: bool = True) -> Text:
    """Names and facts in two columns. Paths and commands stay on one line, so that they can be copied."""
    lines = []
    for name, fact in facts.items():
        parts = plain(fact).plain.split("\n") if fact else []
        if wrap and results.is_terminal and name not in ("run", "traceback", "output"):
            width = max(20, results.width - 11)
            parts = [line for part in parts for line in textwrap.wrap(part, width, break_on_hyphens=False)]
        lines += [Text.assemble(plain(f"{'' if n else name:<10} ", "bold"), part) for n, part in enumerate(parts)]
    return Text("\n").join(lines)


def _plots(run: Run, most: int = _MOST_PLOTS) -> list[Text]:
    quantities: dict[str, dict[str, Curve]] = {"loss": {}, Entry.of(run).monitor.partition("/")[2]: {}}
    for key, curve in read_curves(run.dir).items():
        split, _, name = key.partition("/")
        if split != "test" and name != "lr" and not name.startswith("grad_norm"):
            quantities.setdefault(name, {})[split] = curve
    drawable = [(name, each) for name, each in quantities.items() if any(len(c.steps) > 1 for c in each.values())]
    last = max((max(curve.steps) for _, each in drawable for curve in each.values()), default=0)
    unicode = results.encoding.startswith("utf")
    return [plot(name, each, min(results.width, 100), last, unicode=unicode) for name, each in drawable[:most]]


class _Poller:
    """Rereads a run's folder often, and its launcher's queue seldom."""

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


def follow_run(run: Run) -> Run:
    """On a terminal the curves are drawn again as they grow. Elsewhere there is a line for each newest record."""
    from rich.live import Live

    poller, last, due = _Poller(), "", 0.0
    with Live(console=messages, transient=True, auto_refresh=False) as live:
        while run.status in LIVE:
            record = newest_record(run.dir)
            values = [f"{record.get('split')}/{name} {number(record[name])}" for name in list(record)[4:8]]
            total = run.record.total_steps or 0
            status = f"{run.status}  step {record.get('step', 0):,}" if total or record else run.status
            status += f" of {total:,}" if total else ""
            line = "  ".join([status, *values])
            if line != last and time.monotonic() >= due:
                last, began = line, time.monotonic()
                if messages.is_terminal:
                    live.update(Text("\n").join([plain(line, "cyan"), *_plots(run, 2)]), refresh=True)
                else:
                    say(line)
                due = began + 10 * (time.monotonic() - began)  # a long log must not take a core from the run
            run = poller.again(run)
    return run


def follow_sweep(sweep: Run) -> Run:
    poller, state, last = _Poller(), SweepState(sweep.dir), ""
    while state.follow_plan().refresh(queue=poller.queue).status(sweep) in LIVE:
        if last != (last := status_counts(state)):
            say(last)
        sweep = poller.again(sweep)
    return sweep
