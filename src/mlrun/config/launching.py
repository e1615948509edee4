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
    cases: tuple[dict[str, Any], ...] = ()
    trials: Annotated[int, Range(at_least=1, at_most=MAX_TRIALS)] | None = None
    sampler: Literal["auto", "grid", "random", "tpe"] = "auto"
    pruner: Literal["none", "median", "halving"] | None = None
    seed: Seed = 0
    startup_trials: Index = 5
    warmup_validations: Count = 1
    reduction_factor: Annotated[int, Range(at_least=2)] = 3
    confirm: Annotated[int, Range(at_least=0, at_most=1000)] = 0
    stack: Literal["auto", False] = "auto"
