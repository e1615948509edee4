"""From the splits that the user's code returns, some of them DataLoaders or streams, to a Dataset."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from mlrun.data.dataset import DataRequest
from mlrun.data.keys import Key
from mlrun.data.loader_splits import LoaderDataset, LoaderSplit
from mlrun.data.user_datasets import Collate, SampleSplit, described, is_pair, joined_targets, listed_targets
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.tasks.loaders.batches import can_cut, rows_in
from mlrun.tasks.loaders.loader import Batching, Loader
from mlrun.tasks.loaders.passes import as_one_process

_ROWS_AT_HAND = 16
# A stream's targets are read until an even share would have shown each class this often, within these bounds.
_TARGETS_PER_CLASS, _FEWEST_TARGETS, _MOST_TARGETS = 20, 1024, 2**21

Splits = Mapping[str, tuple[Any, Collate | None]]  # each with any collate_fn that was given beside it


def loader_dataset(
    splits: Splits, again: Callable[[], Splits], workers: int, wanted: DataRequest, source: str
) -> LoaderDataset:
    """`again` calls the user's code anew."""

    def made_again(name: str) -> DataLoader[Any]:
        return _as_loader(*again()[name], workers, f"{source}: {name}")

    # All are made before any is read, since they may share a data set or a generator.
    loaders = []
    for name, (split, collate) in splits.items():
        loader = _as_loader(split, collate, workers, f"{source}: {name}")
        loaders.append(Loader(name, loader, functools.partial(made_again, name), loader is split, wanted.dtype))
    data = described({loader.split: _split(loader, source) for loader in loaders}, wanted, source)
    return LoaderDataset(**{field.name: getattr(data, field.name) for field in dataclasses.fields(data)})


def _as_loader(split: Any, collate: Collate | None, workers: int, place: str) -> DataLoader[Any]:
    if isinstance(split, DataLoader):
        return split
    if is_pair(split) and len(split) == 2 and all(hasattr(each, "shape") for each in split):
        return DataLoader(TensorDataset(*map(torch.as_tensor, split)), Batching().batch_size)
    is_map_style = hasattr(split, "__getitem__") and isinstance(split, Sized) and not is_pair(split)
    if not isinstance(split, IterableDataset) and (not is_map_style or isinstance(split, Mapping)):
        raise InputError(f"{place} must be one DataLoader, a data set, an IterableDataset or a pair (x, y) of arrays.")
    return DataLoader(split, Batching().batch_size, num_workers=workers, collate_fn=collate)


def _split(loader: Loader, source: str) -> LoaderSplit:
    first, given = loader.first_batches(source), loader.batched(Batching())
    with loader.as_built(), as_one_process():
        rows, size = _spread_rows(given, loader.dtype) or _first_rows(first), _size(given)
    targets = functools.cache(lambda: _targets(loader))
    return LoaderSplit(rows, loader.dtype, loader=loader, size=size, read_targets=targets)


def _spread_rows(loader: DataLoader[Any], dtype: str) -> list[Arrays]:
    """From all over a map-style data set, so that they depend on no sampler, batch size or number of workers."""
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return []
    samples = SampleSplit(loader.dataset, dtype, loader.collate_fn)
    with contextlib.suppress(Exception):  # it need not take plain indices, nor work outside a worker
        rows = np.linspace(0, len(samples) - 1, min(len(samples), _ROWS_AT_HAND), dtype=int)
        return _first_rows([samples.take(row, Key(0, "val", 0, 0)) for row in rows[:, None]])
    return []


def _first_rows(batches: list[Arrays]) -> list[Arrays]:
    rows = [
        {name: array[row] for name, array in batch.items() if array.ndim and len(array)}
        for batch in batches
        for row in range(min(rows_in(batch), _ROWS_AT_HAND) if can_cut(batch) else 1)
    ]
    return rows[:_ROWS_AT_HAND]


def _size(loader: DataLoader[Any]) -> int | None:
    is_stream = isinstance(loader.dataset, IterableDataset)
    counted: Any = loader.sampler if loader.batch_size and not is_stream else loader.dataset
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(counted)
    return None


def _targets(loader: Loader) -> np.ndarray:
    listed = None if loader.is_stream else listed_targets(loader.dataset)
    if listed is not None and loader.batched(Batching()).collate_fn is default_collate:
        return listed
    reads_all = not loader.is_stream and loader.length(Batching()) is not None
    parts, count, classes = [], 0, 0.0
    with contextlib.closing(loader.first_pass(0, Batching())) as batches:
        for batch in batches:
            parts.append(batch["y"])
            count, classes = count + batch["y"].size, max(classes, batch["y"].max() + 1.0)
            if not reads_all and count >= np.clip(_TARGETS_PER_CLASS * classes, _FEWEST_TARGETS, _MOST_TARGETS):
                break
    return joined_targets(parts)
