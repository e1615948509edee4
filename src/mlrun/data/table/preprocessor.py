"""Turns a table's cells into a model's inputs, as the JSON of a run's preprocessing says. Training uses it too."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.data.keys import Key
from mlrun.data.listing import shown
from mlrun.data.table.chunk import Chunk, Reading
from mlrun.data.table.kinds import read_values
from mlrun.data.table.labels import Labels, identity, numbered, read_labels
from mlrun.data.table.reader import read_chunks
from mlrun.data.table.text import Vocabulary
from mlrun.graph import Arrays

log = logging.getLogger(__name__)

Column = Mapping[str, Any]
CYCLES = {"year": 365.2425 * 86400, "week": 7 * 86400, "day": 86400}
FAR = 1e6  # standard deviations; keeps a wild cell from overflowing the model


def read_categories(chunk: Chunk, column: Column) -> Labels:
    """A column's labels. Among codes, 02139, 2139 and 2139.0 are one, since programs save them in each way."""
    labels = read_labels(chunk, column["name"])
    if not column.get("codes"):
        return labels
    return labels._replace(
        typed=["" if label.lower() in chunk.reading.missing_marks else _as_code(label) for label in labels.typed]
    )


def _as_code(label: str) -> str:
    try:
        return f"{float(label):.17g}"
    except ValueError:
        return label


def caseless(label: str) -> str:
    return identity(label).casefold().rstrip(".")


class Preprocessor:
    """Inputs are the scaled columns, each with its missing flag and cycles; the one-hot categories; and the terms."""

    def __init__(self, preprocessing: Mapping[str, Any], dtype: str = "float32") -> None:
        self.saved, self.dtype = preprocessing, dtype
        self._scaled = [column for column in preprocessing["columns"] if "mean" in column]
        self._categorical = [column for column in preprocessing["columns"] if column["kind"] == "category"]
        self._texts = [Vocabulary(column) for column in preprocessing["columns"] if column["kind"] == "text"]
        self._respelt: set[str] = set()  # the columns that this has been said of
        read = preprocessing["reading"]
        self.reading = Reading(
            missing=tuple(read["missing"]),
            version=read.get("version", 1),
            usual_decimal=read["decimal"],
            usual_encoding=read["encoding"],
        )
        sizes = {each["name"]: 1 + each["flag_missing"] + 2 * len(each.get("cycles", ())) for each in self._scaled}
        self._dense = sum(sizes.values())
        sizes |= {each["name"]: len(each["categories"]) for each in self._categorical}
        sizes |= {text.name: text.size for text in self._texts}
        self.width, ends = sum(sizes.values()), np.cumsum(list(sizes.values())).tolist()
        # Where each column's inputs lie in `x`.
        self.spans = {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}
        self._offsets = np.array([self.spans[column["name"]].start for column in self._categorical], int)

    def chunks(self, path: Path, keep: Sequence[str] = (), **settings: Any) -> Iterator[Chunk]:
        """A new file, a part at a time. `chunk.text(name)` gives a column in `keep` as it was typed.

        `settings` are fields of Reading, for a file that needs them.
        """
        names = [column["name"] for column in self.saved["columns"]]
        usual: dict[str, Any] = {
            "block_bytes": max(2**20, 2**9 * len(names)),  # small, so that memory stays flat
            "expected": (*names, *keep),
            "verbatim": (*(each["name"] for each in self._categorical), *(text.name for text in self._texts), *keep),
        }
        return read_chunks(path, dataclasses.replace(self.reading, **usual | settings))

    def compact(self, chunks: Sequence[Chunk]) -> Arrays:
        """The rows of all the chunks, with categories and terms still numbers: one-hot, a large table might not fit."""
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
                codes[index, part] = self._numbered(chunk, column)
            start = part.stop
        terms = {
            f"terms/{index}": np.concatenate([text.numbered(chunk) for chunk in chunks])
            for index, text in enumerate(self._texts)
        }
        return {"dense": dense.T, "codes": codes.T, **terms}

    def _numbered(self, chunk: Chunk, column: Column) -> np.ndarray:
        """Each row's category number. An unseen spelling, such as CLAY, counts as the only known one, such as clay."""
        labels, known = read_categories(chunk, column), column["categories"]
        places = numbered(Labels(labels.typed, np.arange(len(labels.typed))), known)
        if self.reading.version > 1 and (places < 0).any():
            alike: dict[str, int] = {}
            for place, key in enumerate(map(caseless, known)):
                alike[key] = -1 if key in alike or len(key) < 2 else place
            for index in np.flatnonzero(places < 0):
                places[index] = alike.get(caseless(labels.typed[index]), -1)
                if places[index] >= 0 and column["name"] not in self._respelt:
                    self._respelt.add(column["name"])
                    names = map(shown, (labels.typed[index], column["name"], known[places[index]]))
                    log.warning("%s: %s in the column %s counts as %s, as training spells it.", chunk.path, *names)
        return places[labels.which]

    def expand(self, batch: Arrays, key: Key | None = None) -> Arrays:
        """`x` for compact rows. An unseen category is all zeros."""
        codes = batch["codes"]
        x = np.zeros((len(codes), self.width), self.dtype)
        x[:, : self._dense] = batch["dense"]
        rows, columns = np.nonzero(codes >= 0)
        x[rows, self._offsets[columns] + codes[rows, columns]] = 1
        for index, text in enumerate(self._texts):
            text.write(batch[f"terms/{index}"], x[:, self.spans[text.name]])
        return {"x": x} | {name: array for name, array in batch.items() if name in ("y", "w")}

    expand.ignores_key = True  # type: ignore[attr-defined]  # so that several batches may be taken at once

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        """A regression's targets or predictions, in the user's units. Quantiles repeat the targets for each level."""
        target = self.saved["target"]
        by_target = outputs.astype(np.float64).reshape(-1, len(target["std"]))
        return (by_target * np.array(target["std"]) + np.array(target["mean"])).reshape(outputs.shape)


def _features(values: np.ndarray, column: Column) -> Iterator[np.ndarray]:
    missing = np.isnan(values)
    scaled = values - column["mean"]
    if "limits" in column:
        lowest, low, high, highest = (limit - column["mean"] for limit in column["limits"])
        if np.fmin.reduce(scaled, initial=0) < low or np.fmax.reduce(scaled, initial=0) > high:
            scaled = np.where((scaled < lowest) | (scaled > highest), 0, np.clip(scaled, low, high))
    scaled /= column["std"]
    scaled[missing] = 0  # the training mean
    yield np.clip(scaled, -FAR, FAR, out=scaled)
    if column["flag_missing"]:
        yield missing
    for cycle in column.get("cycles", ()):
        angle = values % CYCLES[cycle] * (2 * np.pi / CYCLES[cycle])
        yield from (np.where(missing, 0, wave(angle)) for wave in (np.sin, np.cos))
