"""Several microbatches in a row, read together."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from mlrun.data.builtin import Standardise
from mlrun.data.dataset import ArraySplit
from mlrun.data.keys import Key
from mlrun.data.source import Batches, Microbatch, Pick, Source
from mlrun.graph import Arrays


class Span(Microbatch):
    """Microbatches of one shape along a leading axis. `key` is the first one's, and `real` the last's.

    All but the last are full. In training each is a step, and otherwise they follow one another in their split.
    Pixels and noise may come in the short forms that compiler/decoding.py lists.
    """

    @property
    def length(self) -> int:
        return len(self.arrays["weight"])

    @property
    def reals(self) -> list[int]:
        return [self.rows] * (self.length - 1) + [self.real]

    def each_key(self) -> list[Key]:
        seed, split, step, row = self.key
        steps, rows = (1, 0) if split == "train" else (0, self.rows)
        return [Key(seed, split, step + each * steps, row + each * rows) for each in range(self.length)]

    def parts(self, outputs: Arrays) -> Iterator[tuple[Microbatch, Arrays]]:
        """Each microbatch, with its share of the Span's outputs."""
        for place, (real, key) in enumerate(zip(self.reals, self.each_key(), strict=True)):
            arrays, own = ({name: array[place] for name, array in each.items()} for each in (self.arrays, outputs))
            yield Microbatch(arrays, real, key), own

    def joined(self, array: np.ndarray) -> np.ndarray:
        """The real rows of all the microbatches, along one axis."""
        return array.reshape(-1, *array.shape[2:])[: len(array) * self.rows - self.rows + self.real]

    def sums(self, joined: np.ndarray) -> list[float]:
        """Of each microbatch's rows, rounded as they would be alone."""
        values = joined.astype(float, order="C").reshape(len(joined), -1)
        full = (self.length - 1) * self.rows
        first = np.add.reduce(values[:full].reshape(self.length - 1, self.rows * values.shape[1]), 1)
        return [*first.tolist(), float(np.add.reduce(values[full:], None))]


def reads_spans(source: Source) -> bool:
    return type(source) is Batches and not source.workers and source.microbatch_size >= source.batch_size


def training_span(source: Batches, first: int, most: int) -> Span:
    """The steps after `first` finished ones: at least one, and none past the end of the epoch."""
    epoch, place = divmod(first, source.steps_per_epoch)
    count, size = min(most, source.steps_per_epoch - place), source.batch_size
    (last,) = source.picks(first + count - 1)
    if len(last.rows) < size and count > 1:
        return training_span(source, first, count - 1)
    full = source.order(epoch)[place * size : (place + count - 1) * size]
    return _read(source, full, 1 / size, last, last.key._replace(step=first))


def scoring_spans(source: Batches, split: str, max_batches: int | None, most: int) -> Iterator[Span]:
    for _, alike in groupby(source.scoring_picks(split, max_batches), lambda pick: len(pick.rows)):
        picks: Sequence[Pick] = list(alike)
        for start in range(0, len(picks), most):
            *before, last = part = picks[start : start + most]
            full = np.array([pick.rows for pick in before], int).reshape(-1)
            yield _read(source, full, last.weight, last, part[0].key)


def _read(source: Batches, full: np.ndarray, weight: float, last: Pick, key: Key) -> Span:
    """`full` holds the rows of all the microbatches but the last, each of this `weight`."""
    split, rows = source.data.splits[key.split], np.concatenate([full, last.rows]).reshape(-1, len(last.rows))
    weights = np.full(rows.shape, weight, source.dtype)
    weights[-1, : last.real], weights[-1, last.real :] = last.weight, 0
    span = Span({"weight": weights}, last.real, key)
    if isinstance(split, ArraySplit) and (taken := _take_together(split, rows.reshape(-1), key)):
        span.arrays.update({name: array.reshape(*rows.shape, *array.shape[1:]) for name, array in taken.items()})
        if isinstance(scaled := split.transform, Standardise) and "bytes/x" in taken:
            span.arrays["scaling/x"] = np.full((len(rows), 2), (scaled.mean, 1 / scaled.std), scaled.dtype)
    else:
        parts = [split.take(*each) for each in zip(rows, span.each_key(), strict=True)]
        span.arrays.update({name: np.array([part[name] for part in parts]) for name in parts[0]})
    return span


def _take_together(split: ArraySplit, rows: np.ndarray, key: Key) -> Arrays | None:
    """None unless a row is the same in whichever batch it is taken. A transform says so by `ignores_key`."""
    if isinstance(split.transform, Standardise) and split.arrays["x"].dtype == np.uint8:
        stored = rows if split.rows is None else split.rows[rows]
        return {"bytes/x": split.arrays["x"].take(stored, 0), "y": split.arrays["y"].take(stored).astype(np.int64)}
    return split.take(rows, key) if getattr(split.transform, "ignores_key", split.transform is None) else None
