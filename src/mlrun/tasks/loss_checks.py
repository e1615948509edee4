"""Checks at launch that a loss which is one number adds up over the parts of a batch, as its count says."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrun.data.source import DataSource, Microbatch
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.training.noise import at_step
from mlrun.training.terms import is_column_against_vector, named_terms, paired_rows

log = logging.getLogger(__name__)

_ROWS = 12
_ACROSS = "looks across its batch"  # as a contrastive or a Dice loss does, which sees one microbatch
_MIXED = "adds up means over different things"
_FIX = "Return one mean as `loss`, with the number of its items as `loss_count`"


def cannot_cut(fault: str) -> str:
    return (
        f"The loss {fault}, so training in microbatches or on several devices would change it. {_FIX}, or set "
        "trainer.microbatch_size to the whole batch."
    )


class Proportions:
    """One count can stand for the several means in a loss only while their counts keep the same proportions."""

    def __init__(self, exempt: Sequence[bool]) -> None:
        self._exempt = np.array(exempt, bool)  # counts that do not add up over rows, as of a penalty on the weights
        self._first: np.ndarray | None = None

    def fault(self, parts: Sequence[Any]) -> str | None:
        if len(parts) != len(self._exempt) or (~self._exempt).sum() < 2:
            return None
        counts = np.array([float(part) for part in parts])[~self._exempt]
        if not counts.sum():
            return None
        shares = counts / counts.sum()
        self._first = shares if self._first is None else self._first
        return None if np.allclose(shares, self._first, atol=1e-4) else _MIXED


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
    parts: Sequence[float] = ()


class LossProbe:
    """Scores a few training rows alone and together. `score` gives the eval outputs of a microbatch.

    They also hold `parts`: the count of each mean in the loss.
    """

    def __init__(self, score: Callable[[Microbatch], Arrays], source: DataSource, tolerance: float = 1e-3) -> None:
        self._score, self._source, self._tolerance = score, source, tolerance
        self._batch = source.spread(_ROWS)
        self._rows = self._batch.rows if self._batch else 0
        self._pairs = [(row, row + 1) for row in range(0, self._rows - 1, 2)]

    def counts_add_up(self) -> bool:
        """The margin allows for an epsilon that keeps a count above 0."""
        counts = ((self._mean([a]).items + self._mean([b]).items, self._mean([a, b]).items) for a, b in self._pairs)
        return not any(abs(apart - together) > 1e-3 * max(together, 1) for apart, together in counts)

    def check(self) -> Proportions | None:
        """Where the batch is cut, returns what the counts of later microbatches must keep to."""
        one, twice = self._mean([0]).parts, self._mean([0, 0]).parts
        proportions = Proportions(
            [not math.isclose(2 * a, b, rel_tol=1e-3, abs_tol=1e-3) for a, b in zip(one, twice, strict=False)]
        )
        rows = range(self._rows if len(one) > 1 else 0)
        faults = [
            *(proportions.fault(self._mean([row]).parts) for row in rows),
            *(self._fault(*each) for each in self._pairs),
        ]
        fault = next((each for each in faults if each and each != _ACROSS), None)
        is_cut = self._source.is_cut
        if fault and is_cut:
            raise InputError(cannot_cut(fault))
        if fault:
            log.warning("The loss %s, so its logged value depends on the batch size. %s.", fault, _FIX)
        elif _ACROSS in faults:
            log.warning(
                "The loss or the model looks across its batch, so the loss is computed on %d rows at a time, and then "
                "averaged. It depends on trainer.microbatch_size.",
                self._source.microbatch_size,
            )
        return proportions if is_cut else None

    def _fault(self, a: int, b: int) -> str | None:
        first, second, both = self._mean([a]), self._mean([b]), self._mean([a, b])
        values = first.value, second.value, both.value
        if not all(map(math.isfinite, values)):
            return None
        expected = (first.value * first.items + second.value * second.items) / (first.items + second.items)
        if self._close(both.value, expected):
            return None
        # A mean is near the sum too, where one row's loss is small and weighs little. Only a sum doubles with its row.
        if first.value * second.value > 0 and math.isclose(both.value, first.value + second.value, rel_tol=0.2):
            doubles = self._mean([a, a]).value / first.value
            if self._close(doubles, 2) or (self._is_random([a, b], both) and doubles > 1.5):
                return "is a sum over the batch"
            if abs(both.value) > max(abs(first.value), abs(second.value)) and not self._is_random([a, b], both):
                return _ACROSS
        if self._is_random([a, b], both):
            return None
        if not self._close(first.items, second.items):
            return "is not one mean over the batch's labels"
        # A weighted mean lies between its parts, and the same weights then predict it for any other mixture.
        share = (both.value - second.value) / (first.value - second.value) if first.value != second.value else -1
        doubled = (2 * share * first.value + (1 - share) * second.value) / (1 + share) if share >= 0 else math.nan
        if share <= 1 + 1e-6 and math.isclose(self._mean([a, a, b]).value, doubled, rel_tol=self._tolerance / 30):
            return "is a mean over something other than rows"
        return _ACROSS

    def _is_random(self, rows: Sequence[int], seen: _Mean) -> bool:
        return self._mean(rows, step=1).value != seen.value

    def _close(self, one: float, other: float) -> bool:
        return math.isclose(one, other, rel_tol=self._tolerance)

    def _mean(self, rows: Sequence[int], step: int = 0) -> _Mean:
        if self._batch is None:
            return _Mean(math.nan, math.nan)
        arrays = {name: array[list(rows)] if array.ndim else array for name, array in self._batch.arrays.items()}
        try:
            with np.errstate(all="ignore"):
                outputs = self._score(at_step(Microbatch(arrays, len(rows), self._batch.key._replace(step=step)), 0))
        except Exception:  # a model need not take so few rows, and then nothing can be told
            return _Mean(math.nan, math.nan)
        total, count = (float(outputs[name].sum(dtype=float)) for name in ("term/loss", "count"))
        return _Mean(total / count if count else math.nan, count, list(outputs["parts"]))
