"""Data from a user's own code: `{split: (x, y)}` of arrays, or `{split: Dataset}` of `(x, y)`."""

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlrun.data.arrays import from_arrays
from mlrun.data.dataset import SPLITS, DataRequest, Dataset, as_batch, flatten, rarer_class
from mlrun.data.keys import Key, reseed_globals
from mlrun.data.targets import understand
from mlrun.errors import InputError, suggest
from mlrun.graph import Arrays
from mlrun.graph.digest import digest_arrays

Collate = Callable[[list[Any]], Any]
EXTRAS = ("classes", "tokenizer")  # what the user's code may return beside its splits, for `with_extras`


@dataclass(frozen=True)
class SampleSplit:
    """A map-style data set, read a sample at a time."""

    samples: Any
    dtype: str
    collate: Collate | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def sample(self, row: int, key: Key) -> Any:
        """Random augmentation in the user's code follows from where the sample lies in the run."""
        reseed_globals(*key, "sample")
        return self.samples[row]

    def take(self, rows: np.ndarray, key: Key) -> Arrays:
        samples = [self.sample(int(row), key._replace(row=key.row + place)) for place, row in enumerate(rows)]
        batch = named_arrays(self.collate(samples)) if self.collate else _stacked(list(map(named_arrays, samples)))
        for name, array in batch.items():
            if array.shape[:1] != (len(rows),):
                raise ValueError(f"collate_fn gave {name} the shape {array.shape}, which is not {len(rows)} rows")
        return as_batch(batch, self.dtype)

    @cached_property
    def _targets(self) -> np.ndarray:
        if (listed := listed_targets(self.samples)) is not None:
            return listed
        starts = range(0, len(self), 64)
        parts = [self.take(np.arange(row, min(row + 64, len(self))), Key(0, "val", 0, row))["y"] for row in starts]
        return joined_targets(parts)

    def targets(self) -> np.ndarray:
        return self._targets

    def digest(self) -> bytes:
        """Of the length and a spread of samples, since reading them all could take as long as an epoch."""
        rows = np.linspace(0, len(self) - 1, min(len(self), 16), dtype=int)
        return (
            b"".join(digest_arrays(self.take(rows[[n]], Key(0, "val", 0, 0))) for n in range(len(rows)))
            + str(len(self)).encode()
        )


def listed_targets(samples: Any) -> np.ndarray | None:
    """torchvision's data sets list their targets, which spares reading every image."""
    listed = getattr(samples, "targets", None)
    if listed is not None and len(listed) == len(samples) and not getattr(samples, "target_transform", None):
        return np.asarray(listed)
    return None


def joined_targets(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(_alike(parts))


def _alike(parts: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Flat, if each batch or split is padded to its own length."""
    return parts if len({part.shape[1:] for part in parts}) == 1 else [part.ravel() for part in parts]


def packs(samples: Any, collate: Collate) -> bool:
    """Whether a collate_fn gives other than a row for each sample."""
    for count in {min(len(samples), 2), min(len(samples), 5)}:
        try:
            batch = named_arrays(collate([samples[row] for row in range(count)]))
        except Exception:  # which a whole batch will show, if it is not just that these are too few
            continue
        if any(array.shape[:1] != (count,) for array in batch.values()):
            return True
    return False


def _stacked(samples: list[Arrays]) -> Arrays:
    shapes = [{name: array.shape for name, array in each.items()} for each in samples]
    if other := next((each for each in shapes if each != shapes[0]), None):
        raise ValueError(f"samples differ in shape: {shapes[0]} and {other}. Pad them, or set data.collate_fn.")
    return {name: np.stack([each[name] for each in samples]) for name in samples[0]}


def named_arrays(sample: Any) -> Arrays:
    if isinstance(sample, Mapping) or hasattr(sample, "shape"):
        flat = flatten("x", sample)
    elif isinstance(sample, tuple | list) and len(sample) == 2:
        flat = flatten("x", sample[0]) | flatten("y", sample[1])
    else:
        raise TypeError(f"a data set's sample must be a pair (x, y) or a dict, not {type(sample).__name__}")
    arrays = {name: np.asarray(value) for name, value in flat.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "fiub":
            raise TypeError(f"a sample's {name} must hold numbers, not {array.dtype}")
    return arrays


def splits_in(returned: Any, source: str) -> dict[str, Any]:
    if not isinstance(returned, Mapping) or "train" not in returned:
        raise InputError(f"{source} must return a dict such as {{'train': (x, y), 'val': (x, y)}}.")
    for name in returned:
        if name not in SPLITS:
            raise InputError(f"{source} returned a split named '{name}'. {suggest(name, SPLITS, 'splits')}")
    if returned["train"] is None:
        raise InputError(f"{source} returned None as its train split.")
    return {name: returned[name] for name in SPLITS if returned.get(name) is not None}


def from_users_code(
    returned: Any, wanted: DataRequest, source: str, collates: Mapping[str, Collate] | None = None
) -> Dataset:
    given = splits_in(returned, source)
    if all(is_pair(split) for split in given.values()):
        if collates:
            raise InputError(f"{source} returns arrays, which have no samples to collate. Remove collate_fn.")
        return from_arrays(given, wanted, source)
    for name, split in given.items():
        if is_pair(split) or not hasattr(split, "__getitem__") or not hasattr(split, "__len__") or not len(split):
            raise InputError(
                f"{source}: {name} must be like the other splits: a pair (x, y) of arrays, or a data set with "
                "__getitem__, __len__ and at least one sample. It may also be a DataLoader or an IterableDataset."
            )
    splits = {name: SampleSplit(split, wanted.dtype, (collates or {}).get(name)) for name, split in given.items()}
    return described(splits, wanted, source)


def described(splits: Mapping[str, SampleSplit], wanted: DataRequest, source: str) -> Dataset:
    """With the task and the classes that the targets show."""
    first = Dataset(splits, None).example().get("y")
    if first is None or (wanted.own_loss and first.ndim):
        return Dataset(splits, None, ignore_index=wanted.ignore_index)
    if wanted.task == "regression" or (wanted.task is None and first.dtype.kind == "f"):
        return Dataset(splits, "regression")
    if first.dtype.kind == "f":
        return Dataset(splits, "classification", () if first.size > 1 else (0, 1))
    read = _alike([split.targets() for split in splits.values()])
    targets = understand(dict(zip(splits, read, strict=True)), wanted, source, renumber=False)
    if targets.classes != tuple(range(len(targets.classes))):
        raise InputError(f"{source}: a data set's classes must be numbered from 0, but one is {targets.classes[0]}.")
    positive = rarer_class(targets.arrays["train"]) if len(targets.classes) == 2 else None
    # Any batch may hold the index, since a collate function pads and masks as it goes.
    return Dataset(splits, targets.task, targets.classes, positive=positive, ignore_index=wanted.ignore_index)


def with_extras(data: Dataset, source: str, classes: Any = None, tokenizer: Any = None) -> Dataset:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise InputError(
            f"{source}: the tokenizer must have save_pretrained, which a {type(tokenizer).__name__} lacks."
        )
    if classes is None:
        return replace(data, tokenizer=tokenizer)
    is_list = isinstance(classes, Collection) and not isinstance(classes, str | Set | Mapping)
    names = tuple(map(str, classes)) if is_list else ()
    if not names or len(set(names)) < len(names):
        raise InputError(f"{source}: classes must be a list of different names, in the order of their numbers.")
    if not data.classes or data.classes != tuple(range(len(data.classes))):
        raise InputError(f"{source} names classes, so it must give (x, y) with class numbers from 0 as y.")
    if len(names) < len(data.classes):
        raise InputError(
            f"{source}: the targets go up to {data.classes[-1]}, so classes needs {len(data.classes)} names."
        )
    positive = data.positive if len(names) == 2 else None
    return replace(data, classes=names, positive=positive, numbered=True, tokenizer=tokenizer)


def is_pair(split: Any) -> bool:
    """`(x, y)` or `(x, y, w)`, and not a list of two or three samples."""
    if not isinstance(split, tuple | list) or len(split) not in (2, 3):
        return False
    return not isinstance(split[1], tuple) and not isinstance(split[-1] if len(split) == 3 else None, Mapping)
