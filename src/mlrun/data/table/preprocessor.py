"""Turns a table's cells into a model's inputs, as the JSON of a run's preprocessing says. Training uses it too."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.data.keys import Key
from mlrun.data.table.chunk import Chunk, Reading
from mlrun.data.table.dates import find_day_first, read_dates
from mlrun.data.table.labels import numbered, read_labels
from mlrun.data.table.numbers import read_booleans, read_numbers
from mlrun.data.table.reader import read_chunks
from mlrun.graph import Arrays

Column = Mapping[str, Any]
CYCLES = {"year": 365.2425 * 86400, "week": 7 * 86400, "day": 86400}
_FAR = 1e6  # standard deviations; keeps a wild cell from overflowing the model


def read_values(chunk: Chunk, column: Column, fix: str = "") -> np.ndarray:
    """A column that is not of categories, as float64 with NaN for a missing value."""
    name = column["name"]
    if column["kind"] == "date":
        found = find_day_first(chunk, name)
        return read_dates(chunk, name, column.get("day_first") if found is None else found)
    if column["kind"] == "boolean":
        return read_booleans(chunk, name)
    return read_numbers(chunk, name, column.get("unit"), fix)


class Preprocessor:
    """Inputs are the scaled columns, each followed by its missing flag and cycles, and then the one-hot categories."""

    def __init__(self, preprocessing: Mapping[str, Any], dtype: str = "float32") -> None:
        self.saved, self.dtype = preprocessing, dtype
        self._scaled = [column for column in preprocessing["columns"] if column["kind"] != "category"]
        self._categorical = [column for column in preprocessing["columns"] if column["kind"] == "category"]
        self._dense = sum(1 + column["flag_missing"] + 2 * len(column.get("cycles", ())) for column in self._scaled)
        self._offsets = np.cumsum([self._dense, *(len(column["categories"]) for column in self._categorical)])
        self.width = int(self._offsets[-1])

    def chunks(self, path: Path, keep: Sequence[str] = (), **settings: Any) -> Iterator[Chunk]:
        """A new file, a part at a time. `chunk.text(name)` gives a column in `keep` as it was typed.

        `settings` are fields of Reading, for a file that needs them.
        """
        saved, names = self.saved["reading"], [column["name"] for column in self.saved["columns"]]
        reading = Reading(
            missing=tuple(saved["missing"]),
            block_bytes=max(2**20, 2**9 * len(names)),  # small, so that memory stays flat
            usual_decimal=saved["decimal"],
            usual_encoding=saved["encoding"],
            expected=(*names, *keep),
            verbatim=(*(column["name"] for column in self._categorical), *keep),
        )
        return read_chunks(path, dataclasses.replace(reading, **settings))

    def inputs(self, chunk: Chunk) -> np.ndarray:
        """`x` for each row. Columns are found by name, others are passed over, and an unseen category is all zeros."""
        return self.expand(self.compact([chunk]))["x"]

    def compact(self, chunks: Sequence[Chunk]) -> Arrays:
        """The rows of all the chunks, with each category still a number: one-hot, a large table might not fit."""
        rows = sum(chunk.rows for chunk in chunks)
        # A row here is a column of the table, so that each is written in one piece.
        dense, codes = np.empty((self._dense, rows), self.dtype), np.empty((len(self._categorical), rows), np.int32)
        start = 0
        for chunk in chunks:
            part = slice(start, start + chunk.rows)
            features = (each for column in self._scaled for each in _features(read_values(chunk, column), column))
            for index, feature in enumerate(features):
                dense[index, part] = feature
            for index, column in enumerate(self._categorical):
                codes[index, part] = numbered(read_labels(chunk, column["name"]), column["categories"])
            start = part.stop
        return {"dense": dense.T, "codes": codes.T}

    def expand(self, batch: Arrays, key: Key | None = None) -> Arrays:
        codes = batch["codes"]
        x = np.zeros((len(codes), self.width), self.dtype)
        x[:, : self._dense] = batch["dense"]
        rows, columns = np.nonzero(codes >= 0)
        x[rows, self._offsets[columns] + codes[rows, columns]] = 1
        return {"x": x} | {name: array for name, array in batch.items() if name not in ("dense", "codes")}

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """A regression's targets or predictions, in the user's units."""
        target = self.saved["target"]
        return outputs.astype(np.float64) * np.array(target["std"]) + np.array(target["mean"])


def _features(values: np.ndarray, column: Column) -> Iterator[np.ndarray]:
    missing = np.isnan(values)
    scaled = values - column["mean"]
    scaled /= column["std"]
    scaled[missing] = 0  # the training mean
    yield np.clip(scaled, -_FAR, _FAR, out=scaled)
    if column["flag_missing"]:
        yield missing
    for cycle in column.get("cycles", ()):
        angle = values % CYCLES[cycle] * (2 * np.pi / CYCLES[cycle])
        yield from (np.where(missing, 0, wave(angle)) for wave in (np.sin, np.cos))
