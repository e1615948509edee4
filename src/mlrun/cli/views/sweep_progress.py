"""A sweep as it goes: a line for each trial that ends and, on a terminal, a live table of those that run."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Group
from rich.live import Live

from mlrun.cli.terminal import messages, number, plain, say, say_facts, short_path
from mlrun.cli.views.sweep import briefly, describe, status_counts, trials_table
from mlrun.runs.record import LIVE
from mlrun.sweep.driver import SweepObserver
from mlrun.sweep.plan import trial_name
from mlrun.sweep.state import SweepState
from mlrun.tasks.kinds import recorded_kind


class SweepDisplay(SweepObserver):
    def __init__(self) -> None:
        self._has_seen_metrics = False
        self._ended: set[int] = set()  # so that one which failed is not shown again with the confirming trials

    def announce(self, state: SweepState, launch: str) -> None:
        kept = state.plan.trials - len(state.unfinished())
        trials = describe(state.plan) + (f"; {kept:,} already finished" if kept else "")
        say_facts({"sweep": short_path(state.folder), "trials": trials, "launcher": launch})

    @contextlib.contextmanager
    def watching(self, state: SweepState) -> Iterator[Callable[[], None]]:
        awaited, known = [each for each in state.unfinished() if each not in self._ended], state.plan.trials
        live = Live(console=messages, transient=True, auto_refresh=False)

        def show() -> None:
            nonlocal known
            awaited.extend(range(known, state.plan.trials))
            known = state.plan.trials
            for each in [each for each in awaited if state.trials[each].status not in LIVE]:
                awaited.remove(each)
                self._ended.add(each)
                trial = state.trials[each]
                if not self._has_seen_metrics and (record := state.run(each).record).metrics:
                    self._has_seen_metrics = True
                    if not recorded_kind(record.tier, record.data).knows_metrics:
                        say_facts({"metrics ": ", ".join(record.metrics)})
                score = f"{state.monitor} {number(trial.value):<8}  " if trial.value is not None else ""
                say(f"{trial_name(each)}  {trial.status:<11}  {score}{briefly(state.overrides(each))}")
            if messages.is_terminal:
                order = sorted(awaited, key=lambda each: state.trials[each].status != "running")
                table = trials_table(state, order[: max(1, min(12, messages.height - 4))])
                live.update(Group(table, plain(status_counts(state), "bold")), refresh=True)

        with live if messages.is_terminal else contextlib.nullcontext():
            yield show
