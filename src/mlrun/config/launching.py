"""The `launcher` and `sweep` sections: where runs are carried out, and which ones."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from mlrun.settings import Count, Index, Range, Seed

MAX_TRIALS = 10_000


@dataclass(frozen=True, kw_only=True)
class LauncherSettings:
    """What the packages below launchers/ know of a `Launcher`."""

    name: ClassVar[str]
    # Without a queue, a run trains in the command's own process, and a sweep in its pool of workers.
    has_queue: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    hints: ClassVar = {"n_trials": "Use sweep.trials.", "workers": "Use launcher.workers."} | dict.fromkeys(
        ("metric", "monitor", "direction", "mode"), "Trials are ranked by trainer.monitor and trainer.mode."
    )

    params: dict[str, Any] = field(default_factory=dict)
    """The values to try, by key. A list is a list of choices. A key on the command line replaces its entry."""
    cases: tuple[dict[str, Any], ...] = ()
    """Settings that go together. Each is crossed with the other values."""
    trials: Annotated[int, Range(at_least=1, at_most=MAX_TRIALS)] | None = None
    """How many different settings a search draws. Each is run for every seed and fold."""
    sampler: Literal["auto", "grid", "random", "tpe"] = "auto"
    """`auto` is `tpe` when `trials` is set, and else `grid`."""
    pruner: Literal["none", "median", "halving"] | None = None
    """`median` stops a trial whose best score is worse than the median of the completed ones at the same validation.
    `halving` is asynchronous successive halving."""
    seed: Seed = 0
    """Of the sampler."""
    startup_trials: Index = 5
    """Results that are needed before TPE stops drawing at random, and before `median` prunes."""
    warmup_validations: Count = 1
    """The first validation at which a trial can be pruned."""
    reduction_factor: Annotated[int, Range(at_least=2)] = 3
    """With 3, `halving` keeps the best third at validations 1, 3, 9 and so on."""
    confirm: Annotated[int, Range(at_least=0, at_most=1000)] = 0
    """Runs the three leading settings again on this many fresh seeds, and ranks them by those scores."""
    stack: Literal["auto", False] = "auto"
    """`auto` trains small trials several at once, and false never does."""
