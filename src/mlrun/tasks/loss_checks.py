"""Checks at launch that a loss which is one number adds up over the parts of a batch, as its count says."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrun.data.source import Batches, Microbatch
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.training.terms import is_column_against_vector, named_terms, paired_rows

log = logging.getLogger(__name__)

_PAIRS = 3


def require_rows_apart(loss: Callable[[np.ndarray, np.ndarray], Any], sample: Arrays) -> None:
    """A mean hides that a column was broadcast against a vector, but then the order of the targets does not matter."""
    output, y = sample.get("prediction"), sample.get("y")
    if output is None or y is None or not is_column_against_vector(output, y) or (y == y[0]).all():
        return
    rising, y = np.linspace(0.1, 0.9, len(y), dtype=output.dtype)[:, None], np.sort(y)
    one, other = (float(named_terms(loss(rising, each))["loss"]) for each in (y, y[::-1].copy()))
    # A loss that is not about the targets at all stays as it is when they are all alike.
    alike = float(named_terms(loss(rising, np.full_like(y, y[0])))["loss"])
    if abs(one - other) < 1e-4 * abs(one - alike):
        raise paired_rows("loss", len(y))


class _Mean(NamedTuple):
    value: float
    items: float


class LossProbe:
    """Scores a few training rows alone and together. `score` gives the eval outputs of a microbatch."""

    def __init__(self, score: Callable[[Microbatch], Arrays], source: Batches, tolerance: float = 1e-3) -> None:
        self._score, self._source, self._tolerance = score, source, tolerance
        self._batch = source.spread(2 * _PAIRS)
        self._pairs = [(row, row + 1) for row in range(0, self._batch.rows - 1, 2)]

    def counts_add_up(self) -> bool:
        return all(
            not abs(self._mean([a]).items + self._mean([b]).items - (both := self._mean([a, b]).items)) > 1e-3 * both
            for a, b in self._pairs
        )

    def check(self) -> None:
        """A loss that looks across its batch, such as a contrastive one, passes: it sees one microbatch."""
        fault = next(filter(None, (self._fault(a, b) for a, b in self._pairs)), None)
        if fault and self._source.microbatch_size < self._source.batch_size:
            raise InputError(
                f"loss: {fault}, so training in microbatches would change it. Return one mean as `loss`, with the "
                "number of its items as `loss_count`, or set trainer.microbatch_size to the whole batch."
            )
        if fault:
            log.warning(
                "The loss %s, so its logged value depends on the batch size. Return one mean as `loss`, with the "
                "number of its items as `loss_count`.",
                fault.removeprefix("it "),
            )

    def _fault(self, a: int, b: int) -> str | None:
        first, second, both = self._mean([a]), self._mean([b]), self._mean([a, b])
        values = first.value, second.value, both.value
        if not all(map(math.isfinite, values)):
            return None
        if first.value * second.value > 0 and math.isclose(both.value, first.value + second.value, rel_tol=0.2):
            if self._close(self._mean([a, a]).value, 2 * first.value) or self._is_random([a, b], both):
                return "it is a sum over the batch"
            return None
        expected = (first.value * first.items + second.value * second.items) / (first.items + second.items)
        if self._close(both.value, expected) or self._is_random([a, b], both):
            return None
        if not self._close(first.items, second.items):
            return "it is not one mean over the batch's labels"
        # A weighted mean lies between its parts, and the same weights then predict it for any other mixture.
        share = (both.value - second.value) / (first.value - second.value) if first.value != second.value else -1
        doubled = (2 * share * first.value + (1 - share) * second.value) / (1 + share) if share > 0 else math.nan
        if share < 1 and math.isclose(self._mean([a, a, b]).value, doubled, rel_tol=self._tolerance / 30):
            return "it is a mean over something other than rows"
        return None

    def _is_random(self, rows: Sequence[int], seen: _Mean) -> bool:
        return self._mean(rows, step=1).value != seen.value

    def _close(self, one: float, other: float) -> bool:
        return math.isclose(one, other, rel_tol=self._tolerance)

    def _mean(self, rows: Sequence[int], step: int = 0) -> _Mean:
        arrays = {name: array[list(rows)] for name, array in self._batch.arrays.items()}
        try:
            with np.errstate(all="ignore"):
                outputs = self._score(Microbatch(arrays, len(rows), self._batch.key._replace(step=step)))
        except Exception:  # a model need not take so few rows, and then nothing can be told
            return _Mean(math.nan, math.nan)
        total, count = (float(outputs[name].sum(dtype=float)) for name in ("term/loss", "count"))
        return _Mean(total / count if count else math.nan, count)
