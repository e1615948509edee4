"""Sums and counts over microbatches, divided once at the end."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrun.data.dataset import nest
from mlrun.data.source import Microbatch
from mlrun.data.span import Span
from mlrun.graph import Arrays
from mlrun.nn.metrics import Metric, per_target

Decode = Callable[[np.ndarray], np.ndarray]


def main_output(output: Any) -> Any:
    """What a built-in loss or metric reads of a tuple or dict: `logits` if there are any, else the first item."""
    if isinstance(output, np.ndarray):  # the usual case, and asking for a Mapping is slow
        return output
    if isinstance(output, Mapping):
        return main_output(output["logits"] if "logits" in output else next(iter(output.values())))
    return main_output(output[0]) if isinstance(output, tuple) else output


class Summary(dict[str, np.ndarray]):
    """A microbatch's outputs as ranks exchange them: sums and counts, and rows only for a metric that needs all."""


class Means:
    """Running means by name, in the order in which the names first came."""

    def __init__(self, saved: Sequence[Sequence[Any]] = ()) -> None:
        self._totals = {name: (total, count) for name, total, count in saved}

    def add(self, name: str, total: float, count: float = 1) -> None:
        before = self._totals.get(name, (0.0, 0))
        self._totals[name] = before[0] + total, before[1] + count

    def add_each(self, name: str, totals: Sequence[float], counts: Sequence[float]) -> None:
        """As `add` of each in turn."""
        total, count = self._totals.get(name, (0.0, 0))
        self._totals[name] = (
            functools.reduce(operator.add, totals, total),
            functools.reduce(operator.add, counts, count),
        )

    def add_terms(self, batch: Microbatch, outputs: Arrays) -> None:
        if isinstance(batch, Span):
            counts = batch.sums(batch.joined(outputs["count"])) if "count" in outputs else batch.reals
            for name in (name for name in outputs if name.startswith("term/")):
                self.add_each(name.removeprefix("term/"), batch.sums(batch.joined(outputs[name])), counts)
            return
        count = float(np.add.reduce(outputs["count"][: batch.real], dtype=float)) if "count" in outputs else batch.real
        for name, values in outputs.items():
            if name.startswith("term/"):
                self.add(name.removeprefix("term/"), float(np.add.reduce(values[: batch.real], dtype=float)), count)

    def values(self) -> dict[str, float]:
        return {name: total / count if count else math.nan for name, (total, count) in self._totals.items()}

    def saved(self) -> list[list[Any]]:
        return [[name, total, count] for name, (total, count) in self._totals.items()]


class MetricAccumulator:
    """Metrics over a split. Predictions are kept only if a metric needs them all at once."""

    def __init__(self, metrics: Sequence[Metric], decode: Decode | None, ignore_index: int | None) -> None:
        self._metrics, self._decode, self._ignore_index = metrics, decode, ignore_index
        self._keeps = not all(metric.each or metric.of_loss for metric in metrics)
        self._means = Means()
        self._kept: dict[str, list[np.ndarray]] = {}

    def add(self, batch: Microbatch, outputs: Arrays) -> None:
        if not self._metrics:
            return
        if isinstance(outputs, Summary):
            self._add_summary(outputs)
            return
        if isinstance(batch, Span):
            self._add_span(batch, outputs)
            return
        arrays = self._take(batch, outputs, lambda array: array[: batch.real])
        for metric in self._metrics:
            if metric.each:
                done = outputs.get(f"each/{metric.name}")  # by an engine that keeps the predictions to itself
                output, y, w = self._counted(arrays if done is None else arrays | {"prediction": done[: batch.real]})
                values = metric.each(output, y) if done is None else output
                if w is None:
                    self._means.add(metric.name, float(np.add.reduce(values, None, float)), values.size)
                else:
                    weights = per_target(w.astype(float), values)
                    self._means.add(metric.name, float((values * weights).sum()), float(weights.sum()))
            elif metric.of_loss:
                total, count = (outputs[name][: batch.real].sum(dtype=float) for name in ("term/loss", "count"))
                self._means.add(metric.name, float(total), float(count))

    def summarize(self, batch: Microbatch, outputs: Arrays) -> Summary:
        """What `add` and `Means.add_terms` take in the place of these outputs, with the same result."""
        alone = MetricAccumulator(self._metrics, self._decode, self._ignore_index)
        alone.add(batch, outputs)
        summary = Summary({f"metric/{name}": np.array(sums) for name, *sums in alone._means.saved()})
        summary.update({f"rows/{name}": array for name, (array,) in alone._kept.items()})
        for name, values in outputs.items():
            if name == "count" or name.startswith("term/"):
                summary[name] = np.add.reduce(values[: batch.real], dtype=float, keepdims=True)
            elif name in ("objective", "divisor"):
                summary[name] = values
        return summary

    def _add_span(self, span: Span, outputs: Arrays) -> None:
        """As `add` of each of its microbatches. Where every row counts alike, a metric sees them all at once."""
        if self._ignore_index is not None or "w" in span.arrays or any(metric.of_loss for metric in self._metrics):
            for part in span.parts(outputs):
                self.add(*part)
            return
        arrays = self._take(span, outputs, span.joined)
        for metric in self._metrics:
            if metric.each:
                output, y, _ = self._counted(arrays)
                values = metric.each(output, y).reshape(len(y), -1)
                self._means.add_each(metric.name, span.sums(values), [real * values.shape[1] for real in span.reals])

    def _take(self, batch: Microbatch, outputs: Arrays, real_rows: Callable[[np.ndarray], np.ndarray]) -> Arrays:
        """What the metrics read, in the targets' own units. It is also kept, if a metric needs all rows at once."""
        both = (*outputs.items(), *batch.arrays.items())
        arrays = {name: real_rows(array) for name, array in both if _is_scored(name)}
        if self._decode:
            arrays = {name: array if name == "w" else self._decode(array) for name, array in arrays.items()}
        if self._keeps:
            for name, array in arrays.items():
                self._kept.setdefault(name, []).append(array.copy())
        return arrays

    def _add_summary(self, summary: Summary) -> None:
        for key, array in summary.items():
            kind, _, name = key.partition("/")
            if kind == "metric":
                self._means.add(name, *array.tolist())
            elif kind == "rows":
                self._kept.setdefault(name, []).append(array)

    def values(self) -> dict[str, float]:
        means, whole = self._means.values(), self._whole()
        with np.errstate(all="ignore"):
            return {metric.name: _number(metric.name, self._value(metric, means, whole)) for metric in self._metrics}

    def _value(self, metric: Metric, means: Mapping[str, float], whole: Arrays) -> Any:
        if metric.each or metric.of_loss:
            return metric.score(means[metric.name])
        if metric.task:
            output, y, w = self._counted(whole)
            return metric.score(output, y, w) if len(y) else math.nan
        if self._ignore_index is not None and "y" in whole and whole["y"].ndim == 1:
            whole = {name: array[whole["y"] != self._ignore_index] for name, array in whole.items()}
        weights = {"sample_weight": whole.get("w")} if metric.weighted else {}
        return metric.score(nest("prediction", whole), nest("y", whole), **weights)

    def _counted(self, arrays: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The main output, the targets and their weights, without what is ignored."""
        output, y, w = main_output(nest("prediction", arrays)), arrays["y"], arrays.get("w")
        if self._ignore_index is None or y.dtype.kind != "i":
            return output, y, w
        kept = y != self._ignore_index
        output = output if output.ndim >= y.ndim else output.reshape(y.shape)
        return output[kept], y[kept], None if w is None else per_target(w, y)[kept]

    def saved(self) -> tuple[dict[str, Any], Arrays]:
        return {"means": self._means.saved(), "kept": list(self._kept)}, self._whole()

    def restore(self, record: Mapping[str, Any], arrays: Arrays) -> None:
        self._means = Means(record["means"])
        self._kept = {name: [arrays[name]] for name in record["kept"]}

    def _whole(self) -> Arrays:
        whole = {name: np.concatenate(self._padded(name, parts)) for name, parts in self._kept.items()}
        for array in whole.values():
            array.flags.writeable = False  # one metric must not change what the next one sees
        return whole

    def _padded(self, name: str, parts: list[np.ndarray]) -> list[np.ndarray]:
        """Microbatches that were each padded to their own length, at one length."""
        if self._ignore_index is None or len({part.shape[1:] for part in parts}) == 1:
            return parts
        shape, filler = np.max([part.shape[1:] for part in parts], 0), self._ignore_index if name == "y" else 0
        widths = ([(0, 0), *((0, short) for short in shape - part.shape[1:])] for part in parts)
        return [np.pad(part, width, constant_values=filler) for part, width in zip(parts, widths, strict=True)]


class Scores:
    """The loss terms and the metrics over a scored split."""

    def __init__(self, accumulator: MetricAccumulator) -> None:
        self._terms, self._metrics = Means(), accumulator

    def add(self, batch: Microbatch, outputs: Arrays) -> None:
        self._terms.add_terms(batch, outputs)
        self._metrics.add(batch, outputs)

    def values(self) -> dict[str, float]:
        return self._terms.values() | self._metrics.values() if self._terms.values() else {}


def is_target(name: str) -> bool:
    """Whether metrics read this array of a batch."""
    return name.partition("/")[0] in ("y", "w")


@functools.cache
def _is_scored(name: str) -> bool:
    return is_target(name) or name.partition("/")[0] == "prediction"


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"the metric '{name}' must return one number, not {type(value).__name__}") from None
