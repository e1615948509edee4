"""Sources give each step's weighted microbatches. `Batches` is a function of (seed, step), so it saves nothing."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from mlrun.data.dataset import Dataset
from mlrun.data.keys import Key, stream
from mlrun.graph import Arrays, State


class Microbatch(NamedTuple):
    arrays: Arrays  # as graph/program.py names them
    real: int  # rows from this one on only fill the shape, at weight 0
    key: Key

    @property
    def rows(self) -> int:
        return self.arrays["weight"].shape[-1]


class Unread(Microbatch):
    """Another rank's microbatch: its place and weights, without its data."""


class Draw(NamedTuple):
    microbatches: list[Microbatch]
    metrics: Mapping[str, float] = MappingProxyType({})  # measured on the host, and logged with the step


class Source(Protocol):
    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def needs_state(self) -> bool:
        """Whether a draw depends on the weights. If so, engines take one step a call and never prefetch."""

    @property
    def scored_splits(self) -> tuple[str, ...]:
        """Which of val and test there are."""

    def draw(self, step: int, state: State | None = None) -> Draw:
        """The batch of the update that follows `step` finished ones."""

    def scoring(self, split: str, max_batches: int | None = None) -> Iterator[Microbatch]: ...


class Pick(NamedTuple):
    """A microbatch before it is read."""

    rows: np.ndarray
    real: int
    weight: float
    key: Key


class DataSource(Source):
    """Batches of a data set. Each example weighs 1 / (real examples in its batch), however the batch is cut."""

    needs_state = False
    data: Dataset
    seed: int
    batch_size: int
    microbatch_size: int
    steps_per_epoch: int = 1
    scored_splits: tuple[str, ...] = ()
    # The splits whose short microbatches are filled up to the shape of the others, at weight 0. That is right only
    # where rows cannot affect one another.
    filled: tuple[str, ...] = ()
    can_cut = True  # whether every array of a batch has a row for each example

    @property
    def is_cut(self) -> bool:
        """Whether a step may have several microbatches."""
        return self.microbatch_size < self.batch_size

    def describe_length(self, steps: int) -> str:
        parts = f" in parts of {self.microbatch_size}" if self.is_cut else ""
        return f"{describe_epochs(steps, self.steps_per_epoch)} of batch {self.batch_size}{parts}"

    def serving(self, rank: int = 0, ranks: int = 1) -> contextlib.AbstractContextManager[None]:
        """Meanwhile only this rank's microbatches have their data."""
        raise NotImplementedError

    def spread(self, count: int) -> Microbatch | None:
        """Up to `count` training rows, for checks at launch. None unless it `can_cut`."""
        raise NotImplementedError

    def samples(self, mode: str, max_val_batches: int | None) -> Iterator[tuple[Microbatch, Microbatch]]:
        """For each size of microbatch that `mode` can meet, two of that size with different rows."""
        raise NotImplementedError

    def leftover_row(self) -> Microbatch | None:
        """An epoch's last microbatch, if that is known to be a single row."""

    # A Source that is no function of the step overrides the rest.

    def position(self) -> tuple[dict[str, Any] | None, Arrays]:
        """For a checkpoint, as JSON and as arrays: where the last draw has left it."""
        return None, {}

    def resume_at(self, step: int, record: Mapping[str, Any] | None, arrays: Arrays) -> None:
        """Takes a saved `position`."""

    def reading(self, must_stop: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
        """Surrounds training on rank 0. It first goes to its position, unless it `must_stop` before."""
        return contextlib.nullcontext()


def describe_epochs(steps: int, steps_per_epoch: int) -> str:
    epochs = steps / steps_per_epoch
    return f"{epochs:.4g} {'epoch' if epochs == 1 else 'epochs'}, {steps:,} steps"


class Batches(DataSource):
    """Epochs over a data set whose rows mlrun picks itself."""

    def __init__(
        self,
        data: Dataset,
        seed: int,
        dtype: str,
        batch_size: int,
        microbatch_size: int,
        shuffle: bool,
        drop_last: bool = False,
    ) -> None:
        self.data, self.seed, self.dtype, self.shuffle = data, seed, dtype, shuffle
        self.batch_size, self.microbatch_size = batch_size, microbatch_size
        self.steps_per_epoch = (math.floor if drop_last else math.ceil)(len(data.splits["train"]) / batch_size)
        self.scored_splits = tuple(name for name in data.splits if name != "train")
        self.workers = 0  # processes that read ahead while `serving`
        self._order = (-1, np.arange(0))
        self._share, self._depth = (0, 1), 0
        self._begin_reading: Callable[[Pick], Callable[[], Microbatch]] = self._when_needed
        self._ahead: dict[int, list[Callable[[], Microbatch]]] = {}

    @contextlib.contextmanager
    def serving(self, rank: int = 0, ranks: int = 1) -> Iterator[None]:
        """Meanwhile only this rank's microbatches are read, by the workers if there are any."""
        with contextlib.ExitStack() as stack:
            if self.workers:
                from mlrun.data.workers import reading_in_workers

                self._begin_reading = stack.enter_context(reading_in_workers(self.read, self.workers))
            self._share, self._depth = (rank, ranks), 2 * self.workers
            try:
                yield
            finally:
                self._share, self._depth, self._begin_reading, self._ahead = (0, 1), 0, self._when_needed, {}

    def draw(self, step: int, state: State | None = None) -> Draw:
        if not self._depth and self._share[1] == 1:
            return Draw([self.read(pick) for pick in self.picks(step)])
        self._ahead = {
            each: self._ahead.get(each) or [self._request(*numbered) for numbered in enumerate(self.picks(each))]
            for each in range(step, step + self._depth + 1)
        }
        return Draw([result() for result in self._ahead.pop(step)])

    def scoring(self, split: str, max_batches: int | None = None) -> Iterator[Microbatch]:
        requested: deque[Callable[[], Microbatch]] = deque()
        for numbered in enumerate(self.scoring_picks(split, max_batches)):
            requested.append(self._request(*numbered))
            if len(requested) > self._depth * self._share[1]:
                yield requested.popleft()()
        while requested:
            yield requested.popleft()()

    def picks(self, step: int) -> list[Pick]:
        epoch, place = divmod(step, self.steps_per_epoch)
        order, start = self.order(epoch), place * self.batch_size
        return self._cut(order[start : start + self.batch_size], order, Key(self.seed, "train", step, 0))

    def order(self, epoch: int) -> np.ndarray:
        """The training rows, as this epoch takes them."""
        if self._order[0] != epoch:
            size = len(self.data.splits["train"])
            self._order = (
                epoch,
                stream(self.seed, "order", epoch).permutation(size) if self.shuffle else np.arange(size),
            )
        return self._order[1]

    def scoring_picks(self, split: str, max_batches: int | None = None) -> list[Pick]:
        rows = np.arange(len(self.data.splits[split]))
        if max_batches and max_batches * self.batch_size < len(rows):
            # A spread rather than the first rows, which in a sorted file are all of one class.
            rows = np.linspace(0, len(rows) - 1, max_batches * self.batch_size, dtype=int)
        return self._cut(rows, rows, Key(self.seed, split, 0, 0))

    def spread(self, count: int) -> Microbatch:
        """From all over the split."""
        rows = np.unique(np.linspace(0, len(self.data.splits["train"]) - 1, count, dtype=int))
        return self.read(Pick(rows, len(rows), 1 / len(rows), Key(self.seed, "train", 0, 0)))

    def samples(self, mode: str, max_val_batches: int | None) -> Iterator[tuple[Microbatch, Microbatch]]:
        picks = self.picks(0)
        if mode == "train":
            picks += self.picks(self.steps_per_epoch - 1)
        else:
            picks = picks[:1]
            for split in self.scored_splits:
                for most in (None, max_val_batches):
                    scored = self.scoring_picks(split, most)
                    picks += scored[:1] + scored[-1:]
        for pick in {len(pick.rows): pick for pick in reversed(picks)}.values():
            others = (pick.rows + 1) % len(self.data.splits[pick.key.split])
            yield self.read(pick), self.read(pick._replace(rows=others))

    def leftover_row(self) -> Microbatch | None:
        last = self.picks(self.steps_per_epoch - 1)[-1]
        return self.read(last) if last.real == 1 else None

    def read(self, pick: Pick) -> Microbatch:
        arrays = self.data.splits[pick.key.split].take(pick.rows, pick.key)
        return Microbatch({**arrays, "weight": self._weights(pick)}, pick.real, pick.key)

    def _weights(self, pick: Pick) -> np.ndarray:
        weight = np.zeros(len(pick.rows), self.dtype)
        weight[: pick.real] = pick.weight
        return weight

    def _request(self, index: int, pick: Pick) -> Callable[[], Microbatch]:
        rank, ranks = self._share
        if index % ranks == rank:
            return self._begin_reading(pick)
        return lambda: Unread({"weight": self._weights(pick)}, pick.real, pick.key)

    def _when_needed(self, pick: Pick) -> Callable[[], Microbatch]:
        return functools.partial(self.read, pick)

    def _cut(self, rows: np.ndarray, spare: np.ndarray, key: Key) -> list[Pick]:
        size, picks = self.microbatch_size, []
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            real = len(part)
            if real < size and key.split in self.filled:  # with real examples, so that every value is finite
                part = np.concatenate([part, spare.take(np.arange(size - real), mode="wrap")])
            picks.append(Pick(part, real, 1 / len(rows), Key(*key[:3], start)))
        return picks
