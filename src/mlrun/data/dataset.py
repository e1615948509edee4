"""A data set: its splits, and what is known about its inputs and targets."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np

from mlrun.data.keys import Key
from mlrun.graph import Arrays

TargetKind = Literal["classification", "regression"]
# Mixed: a table's several targets, each of its own kind. `preprocessing["target"]["parts"]` describes them.
DataKind = TargetKind | Literal["mixed"]
SPLITS = ("train", "val", "test")


class Split(Protocol):
    def __len__(self) -> int: ...

    def take(self, rows: np.ndarray, key: Key) -> Arrays:
        """The rows as `x` or `x/<key>`, `y` or `y/<key>`, and any sample weights as `w`.

        Any randomness follows from `key`.
        """

    def targets(self) -> np.ndarray:
        """`y` of every row."""

    def digest(self) -> bytes:
        """A hash of the split's content."""


@dataclass(frozen=True)
class DataRequest:
    """What the rest of the config asks of the data."""

    dtype: str
    task: TargetKind | None = None  # as the loss implies it
    own_loss: bool = False  # the user's code reads the targets, so they need not make sense to mlrun
    ignore_index: int | None = None  # a class target that stands for none


@dataclass(frozen=True)
class ArraySplit:
    """Rows of arrays that stay as they were stored until a batch is taken."""

    arrays: Arrays
    dtype: str
    rows: np.ndarray | None = None  # which of the arrays' rows, if not all
    transform: Callable[[Arrays, Key], Arrays] | None = None
    # Shared with subsets, so that a large array is read once. Each entry keeps its array, and so its id, alive.
    _digests: dict[int, tuple[np.ndarray, bytes]] = field(default_factory=dict, repr=False, compare=False)

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())) if self.rows is None else self.rows)

    def subset(self, rows: np.ndarray) -> "ArraySplit":
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def take(self, rows: np.ndarray, key: Key) -> Arrays:
        rows = rows if self.rows is None else self.rows[rows]
        batch = {name: _rows_of(array, rows) for name, array in self.arrays.items()}
        return as_batch(self.transform(batch, key) if self.transform else batch, self.dtype)

    def targets(self) -> np.ndarray:
        return self.arrays["y"] if self.rows is None else self.arrays["y"][self.rows]

    def digest(self) -> bytes:
        arrays = self.arrays if self.rows is None else {**self.arrays, "rows": self.rows}
        for array in arrays.values():
            if id(array) not in self._digests:
                self._digests[id(array)] = array, digest_array(array)
        return b"".join(name.encode() + self._digests[id(arrays[name])][1] for name in sorted(arrays))


def _rows_of(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Selects rows. `take` is faster, but would first copy the whole of a strided or misaligned array."""
    return array.take(rows, 0) if array.flags.c_contiguous and array.flags.aligned else array[rows]


def slabs(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """A few megabytes of rows at a time, each with its first row's number, so that no pass copies a mapped file."""
    rows = max(1, 2**22 // max(1, array[:1].nbytes))
    return ((start, array[start : start + rows]) for start in range(0, len(array), rows))


def digest_array(array: np.ndarray) -> bytes:
    digest = hashlib.sha256(f"{array.dtype.str} {array.shape}".encode())
    for _, slab in slabs(array):
        digest.update(np.ascontiguousarray(slab).reshape(-1).view(np.uint8).data)
    return digest.digest()


def as_batch(arrays: Arrays, dtype: str) -> Arrays:
    """Floats in the run's dtype and whole numbers as int64, which is all that engines need to expect."""
    kinds = {"f": dtype, "i": "int64", "u": "int64", "b": "bool"}
    return {name: np.asarray(array, kinds[array.dtype.kind]) for name, array in arrays.items()}


def flatten(name: str, value: Any) -> dict[str, Any]:
    """A dict or tuple as `name/<key>` entries, nested to any depth, and anything else as `name`."""
    if not isinstance(value, Mapping | tuple):
        return {name: value}
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {flat: leaf for key, item in items for flat, leaf in flatten(f"{name}/{key}", item).items()}


def nest(name: str, flat: Mapping[str, Any]) -> Any:
    """Undoes `flatten`; None if there is no such entry."""
    if name in flat:
        return flat[name]
    keys = dict.fromkeys(key[len(name) + 1 :].split("/")[0] for key in flat if key.startswith(f"{name}/"))
    nested = {key: nest(f"{name}/{key}", flat) for key in keys}
    if nested and all(key.isdecimal() for key in nested):
        return tuple(nested[key] for key in sorted(nested, key=int))
    return nested or None


def rarer_class(y: np.ndarray) -> int:
    """Which of the classes 0 and 1 is rarer; 1 on a tie."""
    return int(np.count_nonzero(y == 1) <= np.count_nonzero(y == 0))


@dataclass(frozen=True)
class Dataset:
    splits: Mapping[str, Split]
    task: DataKind | None
    # The label of each class number. Empty with classification means that each target column is a yes or no.
    classes: tuple[Any, ...] = ()
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # as JSON: what turns a stored input into `x`
    # Turns targets and predictions back into the user's units for metrics, where training scales them.
    decode: Callable[[np.ndarray], np.ndarray] | None = None
    positive: int | None = None  # of two classes, the number of the one that f1 is about
    split: Mapping[str, Any] = field(default_factory=dict)  # as JSON: what chose the validation rows
    ignore_index: int | None = None  # where the targets may hold it
    # As JSON: how a table's targets with a unit are read, so that those of a new file are converted to it.
    units: Mapping[str, Any] = field(default_factory=dict)
    numbered: bool = False  # the user's code names the classes, but its targets are their numbers
    tokenizer: Any = field(default=None, repr=False)  # or another processor of the user's code, for an export

    def example(self) -> Arrays:
        """The first training row, without the batch axis."""
        batch = self.splits["train"].take(np.arange(1), Key(0, "train", 0, 0))
        return {name: np.asarray(array[0]) for name, array in batch.items()}

    @property
    def input_shape(self) -> Any:
        """A list of sizes, or a dict of them where `x` is a dict."""
        return nest("x", {name: list(array.shape) for name, array in self.example().items()})

    @property
    def num_outputs(self) -> int:
        if self.task == "mixed":
            return sum(len(part.get("classes", ())) or 1 for part in self.preprocessing["target"]["parts"])
        return len(self.classes) or math.prod(np.shape(self.example().get("y", 0)))

    def fingerprint(self) -> str:
        digests = (name.encode() + self.splits[name].digest() for name in sorted(self.splits))
        meaning = repr(self.classes) + json.dumps(dict(self.preprocessing), sort_keys=True)
        return hashlib.sha256(b"".join(digests) + meaning.encode()).hexdigest()

    def document(self) -> dict[str, Any]:
        """What a run keeps as data.json."""
        example = self.example()
        return {
            "rows": {name: len(split) for name, split in self.splits.items()},
            "arrays": {name: {"shape": array.shape, "dtype": array.dtype.name} for name, array in example.items()},
            "task": self.task,
            "classes": self.classes,
            "preprocessing": dict(self.preprocessing),
            **({} if self.positive is None else {"positive": self.positive}),
            **({"split": dict(self.split)} if self.split else {}),
            **({"units": dict(self.units)} if self.units else {}),
            **({"numbered": True} if self.numbered else {}),
            **({} if self.tokenizer is None else {"tokenizer": True}),
        }

    def __str__(self) -> str:
        rows = ", ".join(f"{len(split):,} {name}" for name, split in self.splits.items())
        shape = self.input_shape
        inputs = "x".join(map(str, shape or [1])) if isinstance(shape, list) else shape
        if self.classes:
            return f"{rows} rows of {inputs}; {len(self.classes):,} classes"
        if self.task == "mixed":
            return f"{rows} rows of {inputs}; {len(self.preprocessing['target']['parts'])} targets"
        if self.task is None and nest("y", self.example()) is None:
            return f"{rows} rows of {inputs}"
        kind = {"classification": "yes-or-no labels", "regression": "regression outputs", None: "target values"}
        return f"{rows} rows of {inputs}; {kind[self.task]}: {self.num_outputs}"
