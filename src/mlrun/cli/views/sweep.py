"""A sweep as tables: its trials, its leaderboard and its errors."""

import shlex
import signal
import statistics
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console
from rich.table import Table

from mlrun.cli.terminal import (
    messages,
    number,
    plain,
    print_json,
    results,
    say,
    say_facts,
    say_left_running,
    short_path,
    status_text,
)
from mlrun.cli.views.columns import new_table, print_table
from mlrun.config.interpolation import Spelt
from mlrun.experiment.significance import Versus
from mlrun.launchers.queue import Queue
from mlrun.reporting.notes import notes_of
from mlrun.reporting.versus import HEADINGS, is_tested, lead_of_best, notes_on_verdicts, versus_cells
from mlrun.runs.record import LIVE
from mlrun.runs.run import Run
from mlrun.sweep.leaderboard import Row, against_winner, document, ranked, winner
from mlrun.sweep.plan import Plan, as_arguments, as_text, trial_name
from mlrun.sweep.state import LEADERS, SweepState
from mlrun.sweep.unstacked import why_unstacked
from mlrun.wording import plural

if TYPE_CHECKING:
    from mlrun.sweep.driver import Ending

_MOST_SCORES = 6


def describe(plan: Plan) -> str:
    how = {"grid": "on a grid", "random": "drawn at random", "tpe": "chosen by TPE"}[plan.sampler]
    parts = [f"{plan.trials:,}: {plural(plan.points, 'setting')} {how}"]
    if plan.repeated:
        parts.append(f"each over {plan.repeats:,} of {' and '.join(axis.key for axis in plan.repeated)}")
    if plan.search["pruner"]:
        parts.append(f"with {plan.search['pruner']} pruning")
    if plan.fresh_seeds:
        parts.append(f"and the best {min(LEADERS, plan.points)} again on {plural(len(plan.fresh_seeds), 'fresh seed')}")
    return ", ".join([*parts, "on a simulated device"] if plan.layout.simulated else parts)


def status_counts(state: SweepState) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in state.counts().most_common())


def briefly(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={_brief(value)}" for key, value in settings.items())


def _brief(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) and not isinstance(value, Spelt) else as_text(value)


def trials_table(state: SweepState, numbers: Iterable[int]) -> Table:
    rows = []
    for each in numbers:
        trial = state.trials[each]
        step = "-" if trial.total_steps is None else f"{trial.step:,}"
        step += f"/{trial.total_steps:,}" if trial.total_steps else ""
        settings = briefly(state.overrides(each))
        rows.append((trial_name(each), status_text(trial.status), step, number(trial.value), settings))
    return new_table(("trial", "status", "step", state.monitor or "best", "settings"), rows)


def print_leaderboard(state: SweepState, console: Console, limit: int) -> None:
    rows = [row for row in ranked(state) if row.mean is not None]
    keys = list(dict.fromkeys(key for row in rows[:limit] for key in row.overrides))
    repeated = any(len(row.trials) > 1 for row in rows)
    in_columns = sum(len(key) + 2 for key in keys) <= 48  # more would not fit a terminal
    scores = [state.monitor, "std", "count"] if repeated else [state.monitor]
    headings, lines = ["rank", *(keys if in_columns else ["settings"]), *scores, "status", "trial"], []
    for rank, row in enumerate(rows[:limit], 1):
        settings = [_brief(row.overrides.get(key, "-")) for key in keys] if in_columns else [briefly(row.overrides)]
        cells, names = [rank, *settings, number(row.mean)], _trial_names(row.trials)
        if repeated:
            cells += [number(row.std), row.runs]
        names += " (fresh seeds)" if row.searched else ""
        names += " (changed)" if row.changed else ""
        lines.append([*cells, status_text(row.status), names])
    if len(rows) > limit:
        lines.append(["..."])
    if rows:
        print_table(new_table(headings, lines), console)
        _print_versus(state, rows, console, limit)


def _trial_names(numbers: tuple[int, ...]) -> str:
    """Consecutive ones as a range."""
    starts = [each for each in numbers if each - 1 not in numbers]
    ends = [each for each in numbers if each + 1 not in numbers]
    return ",".join("-".join(map(trial_name, sorted({*pair}))) for pair in zip(starts, ends, strict=True))


def _print_versus(state: SweepState, rows: list[Row], console: Console, limit: int) -> None:
    found = against_winner(state, rows)
    if is_tested(found.values()):
        shown = enumerate(rows[:limit], 1)
        lines = ([rank, *versus_cells(found[row.trials])] for rank, row in shown if row.trials in found)
        console.print(plain(f"\n{state.monitor} against rank 1, paired by seed and fold:"), soft_wrap=True)
        print_table(new_table(["rank", *HEADINGS], lines), console)
        for note in notes_on_verdicts(found.get(row.trials) for row in rows[:limit]):
            console.print(plain(note), soft_wrap=True)


def print_errors(state: SweepState, console: Console, limit: int) -> None:
    """Each cause once, with the trials that met it."""
    causes: dict[tuple[str, ...], dict[str, str]] = {}
    for each, trial in enumerate(state.trials):
        if trial.error:
            lines = trial.error.split("\n")
            # Between these a command's error has what the script printed before, which differs in every trial.
            telling = (trial.error,) if state.plan.layout.in_process else (lines[0], lines[-1])
            causes.setdefault(telling, {})[trial_name(each)] = trial.error
    for errors in list(causes.values())[:limit]:
        names, cause = list(errors), next(iter(errors.values()))
        if len({*errors.values()}) > 1:
            cause += f"\nThat is {names[0]}'s. Each of these ends in the same line."
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        say_facts({", ".join(names[:3]) + more: cause}, console)


def next_steps(state: SweepState, status: str) -> dict[str, str]:
    folder, rows, steps = short_path(state.folder), ranked(state), {}
    best = winner(rows)
    if stacked := sum(bool(trial.stack) for trial in state.trials):
        steps["stacked"] = f"{stacked:,} of {state.plan.trials:,} trials; sweep.stack=false trains each alone"
    if status not in LIVE and (reasons := why_unstacked(state)):
        steps["speed"] = reasons
    if best:
        over = f", the mean of {best.runs}" if best.runs > 1 else ""
        if best.searched:
            over = (
                f" on {plural(len(state.plan.fresh_seeds), 'fresh seed')}; {number(best.searched.mean)} in the search"
            )
        steps["best"] = f"{as_arguments(best.overrides)}  ({state.monitor} {number(best.mean)}{over})".lstrip()
        if scores := _other_scores(state, best):
            steps["its scores"] = scores
        first = short_path(state.trial_folder(best.trials[0]))
        steps["its folder"] = f"{first}  (the first of {_trial_names(best.trials)})" if best.trials[1:] else first
        if others := against_winner(state, rows):
            steps["its lead"] = lead_of_best([*others.values()])
            if status == "completed" and (setting := _more_seeds(state.plan, others.values())):
                steps["more seeds"] = f"mlrun resume {shlex.quote(folder)} {setting}"
        baselines: list[Any] = [state.run(trial).record.baseline or {} for trial in best.trials]
        values = [each.get("metrics", {}).get(state.monitor) for each in baselines]
        if None not in values:
            score = number(statistics.fmean(values))
            steps["baseline"] = f"{state.monitor} {score}  (always {baselines[0]['answer']})"
    if best and status not in LIVE and any(axis.key == "data.fold" and axis.size > 1 for axis in state.plan.repeated):
        steps["use it"] = f"mlrun predict {shlex.quote(folder)} FILE"  # best.yaml would train the first fold alone
    elif best and status not in LIVE and (state.folder / "best.yaml").exists():
        steps["train it"] = f"mlrun train {shlex.quote(f'conf={folder}/best.yaml')}"
    if status not in (*LIVE, "completed") and not state.halted:
        steps["resume"] = f"mlrun resume {shlex.quote(folder)}"
    return steps


def _other_scores(state: SweepState, row: Row) -> str:
    """The mean of each validation score but the monitored one, at each trial's best step."""
    found = [best["metrics"] for trial in row.trials if (best := state.run(trial).best)]
    names = [name for each in found[:1] for name in each if name.startswith("val/") and name != state.monitor]
    scores: dict[str, list[Any]] = {name: [each.get(name) for each in found] for name in names}
    means = [f"{name} {number(sum(each) / len(each))}" for name, each in scores.items() if None not in each]
    return "  ".join(means[:_MOST_SCORES])


def _more_seeds(plan: Plan, others: Iterable[Versus]) -> str | None:
    """The override that should settle the first unclear difference."""
    more = next((each.more_seeds for each in others if each.verdict == "unclear"), None)
    if more and plan.fresh_seeds:
        return f"sweep.confirm={len(plan.fresh_seeds) + more}"
    seeds = [plan.repeat_settings(trial).get("seed") for trial in plan.trials_of(0)]
    if not more or None in seeds:
        return None
    first = max(map(int, filter(None, seeds)), default=0) + 1
    return shlex.quote(f"seed=range({first},{first + more})")


def list_planned(plan: Plan, as_json: bool) -> None:
    planned = [plan.planned_point(index) for index in range(plan.points)]
    trials = {
        trial_name(each): {} if (point := planned[plan.point_of(each)]) is None else plan.settings(point, each)
        for each in range(plan.trials)
    }
    say_facts({"trials": describe(plan)})
    if as_json:
        print_json({"dry_run": True, "trials": [{"id": name, "overrides": own} for name, own in trials.items()]})
    elif plan.sampler == "tpe":
        for axis in plan.axes:
            values = [axis.value(position) for position in axis.extremes()]
            space = (", " if axis.kind == "choice" else " to ").join(map(as_text, values))
            say_facts({axis.key: f"{space} (log)" if axis.log else space}, results)
    else:
        say_facts({name: as_arguments(settings) for name, settings in trials.items()}, results)
    checked = "Each choice and both ends of each interval are" if plan.sampler == "tpe" else "Every config is"
    say(f"{checked} valid. Nothing was written.")


def show_sweep(sweep: Run, as_json: bool) -> None:
    queue = Queue()
    state = SweepState(sweep.dir).refresh(queue=queue)
    status = state.status(sweep)
    begun = {trial_name(n): state.run(n) for n, each in enumerate(state.trials) if each.total_steps is not None}
    notes = [*sweep.record.notes, *notes_of(begun)]
    if as_json:
        print_json({"notes": notes} | document(state, status, queue))
        return
    facts = {
        "sweep": short_path(sweep.dir),
        "status": f"{status}: {status_counts(state)}",
        "trials": describe(state.plan),
        "command": sweep.record.command,
    }
    say_facts(facts | next_steps(state, status), results)
    for note in notes:
        results.print(plain(f"Note: {note}", "yellow"), soft_wrap=True)
    results.line()
    print_table(trials_table(state, range(state.plan.trials)))
    results.line()
    print_leaderboard(state, results, limit=20)
    print_errors(state, results, limit=50)


def finish_sweep(ending: "Ending", as_json: bool) -> None:
    state, status, folder = ending.state, ending.status, short_path(ending.state.folder)
    if status in LIVE:
        say_left_running(folder)
    else:
        print_leaderboard(state, messages, limit=20)
        print_errors(state, messages, limit=10)
        say(f"{status_counts(state)}. The results are in {folder}", "green" if status == "completed" else "")
        say_facts(next_steps(state, status))
    if as_json:
        print_json(document(state, status, Queue()))
    if status == "failed" or (status == "interrupted" and not ending.signal and any(t.error for t in state.trials)):
        raise typer.Exit(1)
    if status == "interrupted" or (status in LIVE and ending.signal):
        raise typer.Exit(128 + (ending.signal or signal.SIGTERM))
