"""What training asks of an engine, and what an engine sees of training."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from mlrun.data.source import Microbatch
from mlrun.graph import Arrays, Program, State
from mlrun.settings import Count
from mlrun.wording import plural

# State entries under this prefix are one engine's own, such as a loss scale. They may differ from save to save.
ENGINE_STATE = "engine/"


class Step(NamedTuple):
    """One update: sum the microbatches' gradients, merge the buffers they write, and run the update Graph."""

    microbatches: list[Microbatch]
    hyper: Mapping[str, Any]  # floats; for a stack, a vector of each, and `active`
    metrics: Mapping[str, float]
    number: int = 0  # of finished updates
    # The rule's scalars at a step, for a parameter that has missed some number of the updates before it.
    rule_scalars: Callable[[int, int], Mapping[str, float]] | None = None


class Outcome(NamedTuple):
    outputs: Sequence[Arrays]  # of the train Graph, for each microbatch
    reports: Arrays  # of the update Graph: `finite`, and any `grad_norm...`


class Stepping(Protocol):
    """The Loop, as an engine sees it. driver.py shows the order of the calls."""

    @property
    def done(self) -> bool: ...

    @property
    def validation_due(self) -> bool: ...

    @property
    def save_due(self) -> bool: ...

    def next_steps(self, limit: int, state: Callable[[], State]) -> list[Step]:
        """From one to `limit` steps, ending no later than the next validation or counted save."""

    def after_steps(self, steps: Sequence[Step], outcomes: Sequence[Outcome]) -> None:
        """An engine stops at a step that is not finite, so there may be fewer outcomes than steps."""

    def scoring(self, split: str) -> Iterable[Microbatch]: ...

    def after_validation(self, scored: Iterable[tuple[Microbatch, Arrays]]) -> None: ...

    def save(self, state: State) -> None: ...


class TaskSession(Protocol):
    """Any Task that is open."""

    def fit(self, loop: Any) -> None:
        """Trains until the loop is done. That is the Loop which the Task has started, or a Stack."""

    def state(self) -> State: ...

    def load(self, state: State) -> None: ...


class Session(TaskSession, Protocol):
    """A Program and its State, open on an engine."""

    steps_per_call: int = 1  # the most that `train` is given

    def train(self, steps: Sequence[Step]) -> list[Outcome]: ...

    def live_state(self) -> State:
        """For a save, which has read the arrays by the time it returns. The next step may overwrite them."""
        return self.state()

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        """The outputs of the eval or predict Graph, by the averaged weights where there are any."""

    def forward_all(self, batches: Iterable[Microbatch], mode: str = "eval") -> Iterator[tuple[Microbatch, Arrays]]:
        """Each microbatch with its `forward`. An engine that can take several at once overrides this."""
        return ((batch, self.forward(batch, mode)) for batch in batches)

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        """The outputs of the train Graph, and the objective's gradient by State name. Changes no State."""


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The `engine` section. A subclass imports its heavy libraries only inside these methods."""

    name: ClassVar[str]
    has_float64: ClassVar[bool] = True
    threads: Count | None = None
    """For each process. It changes rounding, so it is saved with the run and restored on resume. By default NumPy has
    its own number, torch the cores divided by `devices`, and popxl 1."""

    @property
    def simulated(self) -> bool:
        return False

    @property
    def traces(self) -> bool:
        return True

    @property
    def compiled(self) -> bool:
        """Whether mlrun's own compiler makes its code. A trial then has the same bytes in a stack as alone."""
        return False

    @property
    def processes(self) -> int:
        """How many ranks train together, each with a Loop of its own."""
        return 1

    @property
    def stack_bytes(self) -> int:
        """How much memory a step of stacked trials may work on and still be faster. 0 if it cannot stack."""
        return 0

    def resolved(self) -> Self:
        """With whatever follows from this machine filled in, so that a resume repeats it."""
        raise NotImplementedError

    def resuming(self, stored: Self) -> Self:
        """With what it leaves open taken from the engine that a run has recorded."""
        return dataclasses.replace(self, threads=self.threads or stored.threads)

    def microbatch_size(self, batch_size: int, asked: int | None) -> int:
        """By default, an equal share for each device."""
        return asked or batch_size

    def check(self, program: Program) -> None:
        """Raises InputError for what this engine cannot run, before any folder exists."""
        raise NotImplementedError

    def open(self, program: Program, state: State) -> AbstractContextManager[Session]:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{self.name}, {plural(self.threads or 0, 'thread')}"
