"""Sums and counts over microbatches, divided once at the end."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrun.data.dataset import nest
from mlrun.data.source import Microbatch
from mlrun.graph import Arrays
from mlrun.nn.metrics import Metric

Decode = Callable[[np.ndarray], np.ndarray]


def main_output(output: Any) -> Any:
    """What a built-in loss or metric reads of a tuple or dict: `logits` if there are any, else the first item."""
    if isinstance(output, np.ndarray):  # the usual case, and asking for a Mapping is slow
        return output
    if isinstance(output, Mapping):
        return main_output(output["logits"] if "logits" in output else next(iter(output.values())))
    return main_output(output[0]) if isinstance(output, tuple) else output


class Means:
    """Running means by name, in the order in which the names first came."""

    def __init__(self, saved: Sequence[Sequence[Any]] = ()) -> None:
        self._totals = {name: (total, count) for name, total, count in saved}

    def add(self, name: str, total: float, count: int = 1) -> None:
        before = self._totals.get(name, (0.0, 0))
        self._totals[name] = before[0] + total, before[1] + count

    def add_terms(self, batch: Microbatch, outputs: Arrays) -> None:
        for name, values in outputs.items():
            if name.startswith("term/"):
                self.add(
                    name.removeprefix("term/"), float(np.add.reduce(values[: batch.real], dtype=float)), batch.real
                )

    def values(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self._totals.items()}

    def saved(self) -> list[list[Any]]:
        return [[name, total, count] for name, (total, count) in self._totals.items()]


class Tally:
    """Metrics over a split. Predictions are kept only if a metric needs them all at once."""

    def __init__(self, metrics: Sequence[Metric], decode: Decode | None = None) -> None:
        self._metrics, self._decode = metrics, decode
        self._keeps = not all(metric.each for metric in metrics)
        self._means = Means()
        self._kept: dict[str, list[np.ndarray]] = {}

    def add(self, batch: Microbatch, outputs: Arrays) -> None:
        if not self._metrics:
            return
        both = (*outputs.items(), *batch.arrays.items())
        arrays = {name: array[: batch.real] for name, array in both if _is_scored(name)}
        if self._decode:
            arrays = {name: self._decode(array) for name, array in arrays.items()}
        for metric in self._metrics:
            if metric.each:
                values = metric.each(main_output(nest("prediction", arrays)), arrays["y"])
                self._means.add(metric.name, float(np.add.reduce(values, None, float)), values.size)
        if self._keeps:
            for name, array in arrays.items():
                self._kept.setdefault(name, []).append(array.copy())

    def values(self) -> dict[str, float]:
        means, whole = self._means.values(), self._whole()
        output, y = nest("prediction", whole), nest("y", whole)
        with np.errstate(all="ignore"):
            return {
                metric.name: _number(
                    metric.name,
                    metric.score(means[metric.name])
                    if metric.each
                    else metric.score(main_output(output) if metric.task else output, y),
                )
                for metric in self._metrics
            }

    def saved(self) -> tuple[dict[str, Any], Arrays]:
        return {"means": self._means.saved(), "kept": list(self._kept)}, self._whole()

    def restore(self, record: Mapping[str, Any], arrays: Arrays) -> None:
        self._means = Means(record["means"])
        self._kept = {name: [arrays[name]] for name in record["kept"]}

    def _whole(self) -> Arrays:
        whole = {name: np.concatenate(parts) for name, parts in self._kept.items()}
        for array in whole.values():
            array.flags.writeable = False  # one metric must not change what the next one sees
        return whole


class Scores:
    """The loss terms and the metrics over a scored split."""

    def __init__(self, metrics: Sequence[Metric], decode: Decode | None) -> None:
        self._terms, self._tally = Means(), Tally(metrics, decode)

    def add(self, batch: Microbatch, outputs: Arrays) -> None:
        self._terms.add_terms(batch, outputs)
        self._tally.add(batch, outputs)

    def values(self) -> dict[str, float]:
        return self._terms.values() | self._tally.values() if self._terms.values() else {}


@functools.cache
def _is_scored(name: str) -> bool:
    return name.partition("/")[0] in ("prediction", "y")


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"the metric '{name}' must return one number, not {type(value).__name__}") from None
