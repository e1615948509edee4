"""A sweep as it goes: a line for each trial that ends and, on a terminal, a live table of those that run."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Group
from rich.live import Live

from mlrun.cli.sweep_views import accumulator, briefly, describe, trials_table
from mlrun.cli.terminal import messages, number, plain, say, say_facts, short_path
from mlrun.sweep.driver import Audience
from mlrun.sweep.ledger import LIVE, Ledger
from mlrun.sweep.plan import trial_name


class SweepDisplay(Audience):
    def announce(self, ledger: Ledger, launch: str) -> None:
        kept = ledger.plan.trials - len(ledger.unfinished())
        trials = describe(ledger.plan) + f"; {kept:,} already finished" * bool(kept)
        say_facts({"sweep": short_path(ledger.folder), "trials": trials, "launcher": launch})

    @contextlib.contextmanager
    def watching(self, ledger: Ledger) -> Iterator[Callable[[], None]]:
        awaited = ledger.unfinished()
        live = Live(console=messages, transient=True, auto_refresh=False)

        def show() -> None:
            for each in [each for each in awaited if ledger.trials[each].status not in LIVE]:
                awaited.remove(each)
                trial = ledger.trials[each]
                score = f"{ledger.monitor} {number(trial.value):<8}  " * (trial.value is not None)
                say(f"{trial_name(each)}  {trial.status:<11}  {score}{briefly(ledger.overrides(each))}")
            if messages.is_terminal:
                order = sorted(awaited, key=lambda each: ledger.trials[each].status != "running")
                table = trials_table(ledger, order[: max(1, min(12, messages.height - 4))])
                live.update(Group(table, plain(accumulator(ledger), "bold")), refresh=True)

        if messages.is_terminal:
            live.start()
        try:
            yield show
        finally:
            live.stop()
