"""Reading the rows of a split as it is scored, and keeping a sample of them of a bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mlrun.data.dataset import nest
from mlrun.data.source import Microbatch
from mlrun.graph import Arrays
from mlrun.training.scores import main_output

Scored = Iterable[tuple[Microbatch, Arrays]]


class Rows(NamedTuple):
    output: np.ndarray  # the one that the built-in losses and metrics read
    y: np.ndarray
    w: np.ndarray


def watching(*readers: Callable[[Rows], object]) -> Callable[[Scored], Scored]:
    """A `watch` for Task.evaluate, which shows the readers each microbatch that has outputs and targets."""

    def watch(scored: Scored) -> Iterator[tuple[Microbatch, Arrays]]:
        for batch, outputs in scored:
            output, y = nest("prediction", outputs), batch.arrays.get("y")
            if output is not None and y is not None and batch.real:
                w = batch.arrays.get("w", np.ones(len(y))).astype(np.float64)
                rows = Rows(*(each[: batch.real] for each in (main_output(output), y, w)))
                for read in readers:
                    read(rows)
            yield batch, outputs

    return watch


class Sample:
    """At most `limit` rows, in their order. They are drawn at random, since a stride could keep step with the data."""

    def __init__(self, limit: int) -> None:
        self.seen, self._limit, self._generator = 0, limit, np.random.default_rng(0)
        self._parts: list[list[np.ndarray]] = []  # each begins with its rows' lots, and the lowest stay
        self._held = 0

    def add(self, *columns: np.ndarray) -> None:
        rows = len(columns[0])
        self._parts.append([self._generator.random(rows), *map(np.array, columns)])
        self.seen, self._held = self.seen + rows, self._held + rows
        if self._held > 2 * self._limit:
            self.columns()

    def columns(self) -> list[np.ndarray]:
        whole = [np.concatenate(parts) for parts in zip(*self._parts, strict=True)]
        kept = np.sort(np.argsort(whole[0])[: self._limit])
        self._parts, self._held = [[column[kept] for column in whole]], len(kept)
        return self._parts[0][1:]
