"""Sources: pure functions from (seed, step) to weighted microbatches. Nothing about their position is ever saved."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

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
        return len(self.arrays["weight"])


@dataclass(frozen=True)
class Draw:
    microbatches: list[Microbatch]
    metrics: Mapping[str, float] = field(default_factory=dict)  # measured on the host, and logged with the step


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


class Batches:
    """Epochs over a data set. Each example weighs 1 / (real examples in its batch), however the batch is cut."""

    needs_state = False

    def __init__(
        self, data: Dataset, seed: int, dtype: str, batch_size: int, microbatch_size: int, shuffle: bool
    ) -> None:
        self.data, self.seed, self.dtype, self.shuffle = data, seed, dtype, shuffle
        self.fill = True  # whether a short microbatch is filled up to the shape of the others
        self.batch_size, self.microbatch_size = batch_size, microbatch_size
        self.steps_per_epoch = math.ceil(len(data.splits["train"]) / batch_size)
        self.scored_splits = tuple(name for name in data.splits if name != "train")
        self._order = (-1, np.arange(0))

    def draw(self, step: int, state: State | None = None) -> Draw:
        return Draw([self.read(pick) for pick in self.picks(step)])

    def scoring(self, split: str, max_batches: int | None = None) -> Iterator[Microbatch]:
        return map(self.read, self.scoring_picks(split, max_batches))

    def picks(self, step: int) -> list[Pick]:
        epoch, place = divmod(step, self.steps_per_epoch)
        if self._order[0] != epoch:
            size = len(self.data.splits["train"])
            self._order = (
                epoch,
                stream(self.seed, "order", epoch).permutation(size) if self.shuffle else np.arange(size),
            )
        order, start = self._order[1], place * self.batch_size
        return self._cut(order[start : start + self.batch_size], order, Key(self.seed, "train", step, 0))

    def scoring_picks(self, split: str, max_batches: int | None = None) -> list[Pick]:
        rows = np.arange(len(self.data.splits[split]))
        if max_batches and max_batches * self.batch_size < len(rows):
            # A spread rather than the first rows, which in a sorted file are all of one class.
            rows = np.linspace(0, len(rows) - 1, max_batches * self.batch_size, dtype=int)
        return self._cut(rows, rows, Key(self.seed, split, 0, 0))

    def read(self, pick: Pick) -> Microbatch:
        weight = np.zeros(len(pick.rows), self.dtype)
        weight[: pick.real] = pick.weight
        arrays = self.data.splits[pick.key.split].take(pick.rows, pick.key)
        return Microbatch({**arrays, "weight": weight}, pick.real, pick.key)

    def _cut(self, rows: np.ndarray, spare: np.ndarray, key: Key) -> list[Pick]:
        size, picks = self.microbatch_size, []
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            real = len(part)
            if self.fill and real < size:  # with real examples, since BatchNorm counts them
                part = np.concatenate([part, spare.take(np.arange(size - real), mode="wrap")])
            picks.append(Pick(part, real, 1 / len(rows), key._replace(row=start)))
        return picks
