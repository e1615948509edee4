"""Predictions beside their targets, in a bounded size: a confusion matrix, or a sample of pairs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mlrun.data.dataset import nest
from mlrun.data.source import Microbatch
from mlrun.graph import Arrays
from mlrun.inference.answers import interpret
from mlrun.tasks.saved_run import SavedRun
from mlrun.training.scores import main_output

MAX_CLASSES, MAX_PAIRS = 30, 2000


class Outcomes:
    def __init__(self, saved: SavedRun) -> None:
        self._saved, self._counts = saved, Counter[tuple[int, int]]()
        self._pairs, self._seen, self._stride = np.empty((0, 2)), 0, 1

    def watch(self, scored: Iterable[tuple[Microbatch, Arrays]]) -> Iterator[tuple[Microbatch, Arrays]]:
        for batch, outputs in scored:
            output, y = nest("prediction", outputs), batch.arrays.get("y")
            if (
                output is not None
                and y is not None
                and self._saved.described["task"]
                and self._saved.data_kind != "text"
            ):
                self._add(main_output(output)[: batch.real], y[: batch.real])
            yield batch, outputs

    def _add(self, output: np.ndarray, y: np.ndarray) -> None:
        answers = interpret(self._saved, output)
        if answers.values.shape != y.shape:
            return
        if answers.probabilities is not None:
            counted = y != self._saved.ignore_index
            pairs, counts = np.unique(np.stack([y[counted], answers.values[counted]], 1), return_counts=True, axis=0)
            self._counts.update(dict(zip(map(tuple, pairs.round().astype(int).tolist()), counts.tolist(), strict=True)))
        elif self._saved.described["task"] == "regression":
            both = [each.reshape(len(y), -1)[:, 0] for each in (interpret(self._saved, y).values, answers.values)]
            self._pairs = np.concatenate([self._pairs, np.stack(both, 1)[-self._seen % self._stride :: self._stride]])
            self._seen += len(y)
            while len(self._pairs) > MAX_PAIRS:
                self._pairs, self._stride = self._pairs[::2], self._stride * 2

    def document(self) -> dict[str, Any] | None:
        if len(self._pairs):
            target = self._saved.preprocessing.get("target", {}).get("names", ["target"])[0]
            pairs = dict(zip(("actual", "predicted"), self._pairs.T.tolist(), strict=True))
            return {"kind": "scatter", "target": target, "rows": self._seen, **pairs}
        if not self._counts:
            return None
        classes, sizes = self._saved.classes or ("no", "yes"), Counter[int]()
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
        return {"kind": "confusion", "labels": labels, "rows": int(matrix.sum()), "counts": matrix.tolist()}
