"""One split's DataLoader, which can be read from its start any number of times."""

import contextlib
import importlib.util
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset

from mlrun.engines.torch.attributes import Attributes
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.tasks.loaders.batches import checksum
from mlrun.tasks.loaders.passes import Passes, as_one_process, has_state

_FIRST_BATCHES = 3
_MANY_ROWS = 256


class Batching(NamedTuple):
    """How mlrun batches a split that came without a DataLoader."""

    batch_size: int = 32
    shuffle: bool = False
    drop_last: bool = False


class Loader:
    """`again` calls the user's code for a new DataLoader. Unless that `is_users`, it only holds a data set's parts."""

    def __init__(
        self, split: str, loader: DataLoader[Any], again: Callable[[], DataLoader[Any]], is_users: bool, dtype: str
    ) -> None:
        self.split, self.is_users, self.dtype = split, is_users, dtype
        self._again, self._must_rebuild = again, False
        self._hold(loader)

    def batched(self, batching: Batching) -> DataLoader[Any]:
        given = self._given
        if self.is_users:
            return given
        kind: Any = DataLoader
        if given.num_workers and has_state(given.dataset) and importlib.util.find_spec("torchdata"):
            from torchdata.stateful_dataloader import StatefulDataLoader  # type: ignore[import-untyped]

            kind = StatefulDataLoader
        return kind(given.dataset, **batching._asdict(), num_workers=given.num_workers, collate_fn=given.collate_fn)

    @property
    def dataset(self) -> Any:
        return self._given.dataset

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def length(self, batching: Batching) -> int | None:
        """In batches."""
        with self.as_built(), as_one_process(), contextlib.suppress(TypeError, NotImplementedError):
            return len(self.batched(batching))
        return None

    @contextlib.contextmanager
    def as_built(self) -> Iterator[None]:
        """Meanwhile the loader is as before any reading. That leaves no trace in what it shares with another split."""
        attributes = self.attributes
        before = attributes.changes()
        attributes.restore(None)
        try:
            yield
        finally:
            attributes.restore(before)

    @contextlib.contextmanager
    def reading(self, seed: int, batching: Batching) -> Iterator[Passes]:
        if self._must_rebuild:
            self._hold(self._again())
        with (
            self.as_built(),
            contextlib.closing(Passes(self.batched(batching), seed, self.split, self.dtype)) as passes,
        ):
            yield passes

    def first_pass(self, seed: int, batching: Batching, most: int | None = None) -> Generator[Arrays, None, None]:
        with self.reading(seed, batching) as passes:
            passes.begin(0)
            yield from itertools.islice(iter(passes.next, None), most)

    def first_batches(self, source: str) -> list[Arrays]:
        """Reads them twice, to find out what it takes to get the same ones again."""
        first = list(self.first_pass(0, Batching(), _FIRST_BATCHES))
        if not first:
            raise InputError(f"{source}: {self.split} gives no batch.")
        sums = list(map(checksum, first))

        def repeats() -> bool:
            return list(map(checksum, self.first_pass(0, Batching(), _FIRST_BATCHES))) == sums

        # State in a running iterator or in a closure cannot be put back.
        self._must_rebuild = bool(self.attributes.unsaved()) or not repeats()
        if self._must_rebuild and not repeats():
            raise InputError(
                f"{source}: {self.split} gives other batches each time that it is made, so the run could not be "
                "resumed. Draw from Python's, NumPy's or torch's global generator, which mlrun seeds, or from a seeded "
                "one that is made with the data set."
            )
        if self.is_stream and self._given.num_workers > 1 and len(sums) > 1 and sums[0] == sums[1]:
            raise InputError(
                f"{source}: each worker of {self.split} gives the same rows. Divide them among the workers by "
                "torch.utils.data.get_worker_info(), or use no workers."
            )
        return first

    def _hold(self, loader: DataLoader[Any]) -> None:
        self._given, self.attributes = loader, Attributes({"loader": loader}, _is_unwatched)


def _is_unwatched(owner: Any, name: str, value: Any) -> bool:
    """A map-style data set's content would be slow to watch. Hugging Face's streams reset `_state_dict` themselves."""
    if name == "_state_dict" and type(owner).__module__.startswith("datasets."):
        return True
    is_map_style = isinstance(owner, Dataset) and not isinstance(owner, IterableDataset)
    return is_map_style and isinstance(value, list | tuple | dict) and len(value) > _MANY_ROWS
