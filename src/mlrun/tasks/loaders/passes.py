"""Iterating over a DataLoader, so that its batches follow from the seed and not from what else the process does."""

import contextlib
import copy
import functools
import os
import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes, is_in_torch_dispatch_mode
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from mlrun.data.keys import reseed_globals
from mlrun.graph import Arrays
from mlrun.tasks.loaders.batches import as_arrays
from mlrun.tasks.loaders.workers import tie_workers

_ONE_PROCESS = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


class Passes:
    """Passes over a copy of a loader. It has Python's, NumPy's and torch's global generators to itself."""

    def __init__(self, loader: DataLoader[Any], seed: int, split: str, dtype: str) -> None:
        self._loader = loader = copy.copy(loader)
        self._key, self._dtype = (seed, split), dtype
        self._iterator: Any = None
        self._generators: Any = None
        self._workers_generators: dict[int, Any] = {}
        # A stream's lasting workers may count the passes. Others would only carry generators that no resume can reach.
        lasting = loader.persistent_workers and isinstance(loader.dataset, IterableDataset)
        vars(loader).update(persistent_workers=lasting, in_order=True, pin_memory=False, _iterator=None)
        holders = (loader,) if loader.num_workers else (loader, loader.dataset)
        self._stateful: Any = next(filter(has_state, holders), None)
        self._loads_here = self._stateful is not None and not loader.num_workers
        self._kept_states: list[tuple[dict[str, Any], str, str]] = []  # a data set's attributes, a name and a repr
        self._reports_generators = bool(loader.num_workers) and self._stateful is not None
        if self._reports_generators:
            loader.collate_fn = functools.partial(_collate_with_generators, loader.collate_fn)
            loader.worker_init_fn = functools.partial(_start_worker, self._workers_generators, loader.worker_init_fn)
        if loader.num_workers:
            tie_workers(loader)

    def begin(self, number: int, state: Mapping[str, Any] | None = None) -> None:
        """Starts the pass that follows `number` finished ones, or goes on within it from a `state()`."""
        loader = self._loader
        self._workers_generators.clear()
        self._workers_generators.update(state["workers"] if state else {})
        reseed_globals(*self._key, number, "loader")
        with as_one_process(), _unwidened():
            parts = (loader.dataset, loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", 0))
            for part in {id(each): each for each in parts if hasattr(each, "set_epoch")}.values():
                part.set_epoch(number)  # type: ignore[union-attr]
            empty = [(own, name) for own in self._attributes() for name in own if state and own[name] is None]
            if state:
                self._stateful.load_state_dict(state["own"])
            self._iterator = iter(loader)
        self._kept_states = [(own, name, repr(own[name])) for own, name in empty if isinstance(own[name], dict)]
        self._generators = state["generators"] if state else _generators()

    def next(self) -> Arrays | None:
        """None once the pass has ended."""
        if self._iterator is None:
            return None
        _set_generators(self._generators)
        try:
            with as_one_process(), _unwidened():
                batch = next(self._iterator)
        except StopIteration:
            self._iterator = None
            self._drop_kept_states()
            return None
        self._generators = _generators()
        if self._reports_generators:
            batch, worker, generators = batch
            self._workers_generators[worker] = generators
        return as_arrays(batch, self._dtype)

    def state(self) -> dict[str, Any] | None:
        """The loader's own, if it has one, and the global generators, which it leaves out."""
        if self._stateful is None:
            return None
        workers = dict(sorted(self._workers_generators.items()))
        return {"own": self._stateful.state_dict(), "generators": self._generators, "workers": workers}

    def counters(self) -> int:
        """A checksum that shows whether loading a state has left an offset in the data set, for later passes."""
        numbers = [sorted(item for item in own.items() if isinstance(item[1], int)) for own in self._attributes()]
        return zlib.crc32(repr(numbers).encode())

    def close(self) -> None:
        for iterator in (self._iterator, self._loader._iterator):
            if hasattr(iterator, "_shutdown_workers"):
                iterator._shutdown_workers()  # type: ignore[union-attr]
        self._iterator = self._loader._iterator = None

    def _attributes(self) -> list[dict[str, Any]]:
        """Of the data set and of those that it wraps, if a state is loaded into them and not into workers' copies."""
        found = [self._loader.dataset] if self._loads_here else []
        for dataset in found:
            inner = (each for each in getattr(dataset, "__dict__", {}).values() if isinstance(each, IterableDataset))
            found += [each for each in inner if not any(each is other for other in found)]
        return [getattr(each, "__dict__", {}) for each in found]

    def _drop_kept_states(self) -> None:
        """Some data sets keep a loaded state for good, as Hugging Face's do. An unbroken run's would have none."""
        for own, name, loaded in self._kept_states:
            if repr(own[name]) == loaded:
                own[name] = None


def has_state(holder: Any) -> bool:
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


@contextlib.contextmanager
def as_one_process() -> Iterator[None]:
    """Hides the other ranks. A loader gives whole batches, so one that divides its rows among ranks would lose some."""
    variables = {name: os.environ[name] for name in _ONE_PROCESS if name in os.environ}
    group = dist.GroupMember.WORLD if dist.is_available() else None
    os.environ.update({name: _ONE_PROCESS[name] for name in variables})
    if group:
        dist.GroupMember.WORLD = None
    try:
        yield
    finally:
        os.environ.update(variables)
        if group:
            dist.GroupMember.WORLD = group


def _unwidened() -> contextlib.AbstractContextManager[Any]:
    """Leaves the mode in which `verify` widens a model's arithmetic. Tensors cannot pass between processes in it."""
    return _disable_current_modes() if is_in_torch_dispatch_mode() else contextlib.nullcontext()


def _generators() -> tuple[Any, ...]:
    version, words, spare = random.getstate()
    return (version, np.array(words), spare), np.random.get_state(), torch.get_rng_state().numpy()


def _set_generators(states: tuple[Any, ...]) -> None:
    (version, words, spare), numpys, torchs = states
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(numpys)
    torch.set_rng_state(torch.from_numpy(torchs))


def _collate_with_generators(collate: Callable[[Any], Any], samples: Any) -> tuple[Any, int, Any]:
    """Also tells which worker made the batch, and how that left its generators."""
    worker = get_worker_info()
    assert worker
    return collate(samples), worker.id, _generators()


def _start_worker(generators: Mapping[int, Any], users_init: Callable[[int], None] | None, worker: int) -> None:
    if users_init:
        users_init(worker)
    if worker in generators:
        _set_generators(generators[worker])
