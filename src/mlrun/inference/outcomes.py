"""Predictions beside their targets, in a bounded size: a confusion matrix with curves, or a sample of pairs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrun.inference.curves import class_curves
from mlrun.inference.heads import Head
from mlrun.nn.metrics import log_probabilities, per_target
from mlrun.training.calibration import calibrated_logits
from mlrun.training.sampled import Rows, Sample

MAX_CLASSES, MAX_PAIRS = 30, 2000
_MOST_SCORES = 2**20  # that curves are drawn from


class Outcomes:
    def __init__(self, heads: Sequence[Head], ignore_index: int | None) -> None:
        self._heads = {
            f", {head.names[0]}" if len(heads) > 1 else "": (
                _Classes(head, ignore_index) if head.task == "classification" else _Pairs(head)
            )
            for head in heads
            if head.task
        }

    def add(self, rows: Rows) -> None:
        for each in self._heads.values():
            each.add(rows)

    def documents(self, split: str) -> dict[str, Any]:
        """By the split's name, followed by the target's where their kinds are mixed."""
        return {split + name: drawn for name, each in self._heads.items() if (drawn := each.document())}


class _Pairs:
    def __init__(self, head: Head) -> None:
        self._head, self._sample = head, Sample(MAX_PAIRS)

    def add(self, rows: Rows) -> None:
        actual = self._head.decoded(self._head.targets_of(rows.y))
        predicted = self._head.answers(rows.output).values
        if predicted.shape == actual.shape:
            self._sample.add(*(each.reshape(len(each), -1)[:, 0].astype(np.float64) for each in (actual, predicted)))

    def document(self) -> dict[str, Any] | None:
        if not self._sample.seen:
            return None
        actual, predicted = (each.tolist() for each in self._sample.columns())
        target = (self._head.names or ["target"])[0]
        return {
            "kind": "scatter",
            "target": target,
            "rows": self._sample.seen,
            "actual": actual,
            "predicted": predicted,
        }


class _Classes:
    def __init__(self, head: Head, ignore_index: int | None) -> None:
        self._head, self._ignore_index, self._counts = head, ignore_index, Counter[tuple[int, int]]()
        self._labels = head.classes or ("no", "yes")
        self._sample = Sample(max(1000, _MOST_SCORES // len(self._labels)))

    def add(self, rows: Rows) -> None:
        logits, y = self._head.logits(rows.output), self._head.targets_of(rows.y)
        if logits is None or logits.shape[:-1] != y.shape:
            return
        counted = y != self._ignore_index
        logits, w, y = logits[counted], per_target(rows.w, y)[counted], y[counted].round().astype(np.int64)
        pairs, counts = np.unique(np.stack([y, logits.argmax(-1)], 1), return_counts=True, axis=0)
        self._counts.update(dict(zip(map(tuple, pairs.tolist()), counts.tolist(), strict=True)))
        self._sample.add(logits, y, w)

    def document(self) -> dict[str, Any] | None:
        if not self._counts:
            return None
        classes, sizes = self._labels, Counter[int]()
        for (actual, _), count in self._counts.items():
            sizes[actual] += count
        few = len(classes) <= MAX_CLASSES
        kept = range(len(classes)) if few else sorted(number for number, _ in sizes.most_common(MAX_CLASSES - 1))
        places = {number: place for place, number in enumerate(kept) if 0 <= number < len(classes)}
        labels = [str(classes[number]) for number in places] + ([] if few else ["(others)"])
        matrix = np.zeros((len(labels), len(labels)), int)
        for (actual, predicted), count in self._counts.items():
            if not few or actual in places:
                matrix[places.get(actual, -1), places.get(predicted, -1)] += count
        counts = {"labels": labels, "rows": int(matrix.sum()), "counts": matrix.tolist()}
        return {"kind": "confusion", **counts, **self._curves()}

    def _curves(self) -> dict[str, Any]:
        logits, y, w = self._sample.columns()
        if not np.isfinite(logits).all():
            return {}
        probabilities = np.exp(log_probabilities(calibrated_logits(logits, self._head.calibration)))
        return {"curves": class_curves(self._labels, self._head.positive, logits, probabilities, y, w), "drawn": len(y)}
