"""The Source whose batches come from DataLoaders. Rank 0 reads them, and deals out their microbatches."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import default_collate

from mlrun.data.dataset import Dataset
from mlrun.data.keys import Key
from mlrun.data.loader_splits import LoaderSplit
from mlrun.data.source import DataSource, Draw, Microbatch, Unread, describe_epochs
from mlrun.engines.torch.patching import assigned
from mlrun.errors import InputError, users_code
from mlrun.graph import Arrays, State
from mlrun.tasks.loaders.batches import can_cut, rows_in, select_rows
from mlrun.tasks.loaders.loader import Batching, Loader
from mlrun.tasks.loaders.reader import Position, Reader

log = logging.getLogger(__name__)

STREAM_EPOCH = 1000  # the steps that count as an epoch, for a loader without a length
_LONG_SCORING = 10_000  # batches


class LoaderBatches(DataSource):
    """A step takes `joined` batches of the training loader. They are cut only once `cut_to` has been called."""

    def __init__(self, data: Dataset, seed: int, batching: Batching, joined: int, max_steps: int | None) -> None:
        self.data, self.seed, self._joined, self._max_steps = data, seed, joined, max_steps
        self._loaders: dict[str, Loader] = {
            name: split.loader for name, split in data.splits.items() if isinstance(split, LoaderSplit)
        }
        self._train, self._batching = self._loaders["train"], batching
        self.scored_splits = tuple(name for name in data.splits if name != "train")
        self._length = self._train.length(batching)
        self.has_length = self._length is not None
        self.steps_per_epoch = STREAM_EPOCH if self._length is None else math.ceil(self._length / joined)
        with users_code("The training loader cannot be read"):
            self._first = list(self._train.first_pass(seed, batching, joined))
        if not self._first:
            raise InputError("The training loader gives no batch. Lower its batch size, or do not drop the last batch.")
        self.batch_size, self.microbatch_size = sum(map(rows_in, self._first)), rows_in(self._first[0])
        self.can_cut, self._cuts = can_cut(self._first[0]), False
        self.classes: int | None = None  # how many the model was built for, if the first targets decided that
        self._share = 0, 1
        self._reader: Reader | None = None  # while `reading`
        self._step = 0
        self._position: Position | None = None

    def cut_to(self, microbatch_size: int) -> None:
        self.microbatch_size, self._cuts = microbatch_size, True

    @property
    def is_cut(self) -> bool:
        largest = max(self._train.batched(self._batching).batch_size or math.inf, rows_in(self._first[0]))
        return self._joined > 1 or (self._cuts and self.microbatch_size < largest)

    def describe_length(self, steps: int) -> str:
        length = describe_epochs(steps, self.steps_per_epoch) if self.has_length else f"{steps:,} steps"
        batches = "one batch" if self._joined == 1 else f"{self._joined} batches"
        parts = f", in parts of {self.microbatch_size}" if self._cuts and self.is_cut else ""
        epoch = "" if self.has_length else f"; {STREAM_EPOCH:,} steps count as an epoch"
        return f"{length} of {batches} from the loader (first {self.batch_size} rows){parts}{epoch}"

    def resume_at(self, step: int, record: Mapping[str, Any] | None, arrays: Arrays) -> None:
        self._step, self._position = step, Position.restored(record, arrays) if record else None

    def position(self) -> tuple[dict[str, Any] | None, Arrays]:
        return self._position.saved() if self._position else (None, {})

    @contextlib.contextmanager
    def reading(self, must_stop: Callable[[], bool]) -> Iterator[None]:
        with contextlib.closing(Reader(self._train, self.seed, self._batching, self._length)) as reader:
            is_in_place = not must_stop() and reader.seek(self._position, must_stop)
            with assigned(self, _reader=reader if is_in_place else None):
                yield

    def serving(self, rank: int = 0, ranks: int = 1) -> contextlib.AbstractContextManager[None]:
        return assigned(self, _share=(rank, ranks))

    def draw(self, step: int, state: State | None = None) -> Draw:
        if self._share[0]:
            return Draw(self._dealt([]))
        if self._reader:
            assert step == self._step, "a loader's batches are drawn in order"
            batches = self._reader.take(self._joined)
            self._step, self._position = step + 1, self._reader.position()
        else:
            assert step == 0, "only the first step can be drawn without `reading`"
            batches = self._first
        return Draw(self._dealt(self._cut(batches, Key(self.seed, "train", step, 0))))

    def scoring(self, split: str, max_batches: int | None = None) -> Iterator[Microbatch]:
        rank, ranks = self._share
        microbatches = iter(()) if rank else self._scored(split, max_batches)
        while several := self._dealt(list(itertools.islice(microbatches, ranks))):
            yield from several

    def spread(self, count: int) -> Microbatch | None:
        if not self.can_cut:
            return None
        return self._resized(min(count, rows_in(self._first[0])), 0)

    def samples(self, mode: str, max_val_batches: int | None) -> Iterator[tuple[Microbatch, Microbatch]]:
        sizes = {self.microbatch_size}
        for split in ("train",) if mode == "train" else self.scored_splits:
            if split not in self.filled:
                whole = self._batch_sizes(split) or range(1, self.microbatch_size)
                sizes |= {size % self.microbatch_size for size in whole} - {0}
        return ((self._resized(size, 0), self._resized(size, 1)) for size in sorted(sizes))

    def _batch_sizes(self, split: str) -> set[int]:
        """The rows that a batch can have, or nothing if that is not known."""
        loader, size = self._loaders[split], getattr(self.data.splits[split], "size", None)
        batched = loader.batched(self._batching_of(split))
        if not batched.batch_size or batched.collate_fn is not default_collate:
            return set()
        if batched.drop_last:
            return {batched.batch_size}
        return {batched.batch_size, size % batched.batch_size} - {0} if size and not loader.is_stream else set()

    def _batching_of(self, split: str) -> Batching:
        if split == "train":
            return self._batching
        return Batching(rows_in(self._first[0]) if self._train.is_users else self._batching.batch_size)

    def _scored(self, split: str, max_batches: int | None) -> Iterator[Microbatch]:
        loader, row = self._loaders[split], 0
        if loader is self._train and not self.has_length:  # it may never end
            max_batches = max_batches or (self._max_steps or 1) * self._joined
        may_not_end = not max_batches and loader.length(self._batching_of(split)) is None
        for number, batch in enumerate(loader.first_pass(self.seed, self._batching_of(split), max_batches)):
            if may_not_end and number == _LONG_SCORING:
                fix = "set trainer.max_val_batches" if split == "val" else "give it an end"
                log.warning("The %s stream has given %s batches. If it is endless, %s.", split, f"{number:,}", fix)
            yield from self._cut([batch], Key(self.seed, split, 0, row))
            row += rows_in(batch)

    def _cut(self, batches: Sequence[Arrays], key: Key) -> list[Microbatch]:
        """Each row weighs 1 / (the rows of all the batches)."""
        microbatches, weight = [], 1 / sum(map(rows_in, batches))
        for batch in batches:
            rows = rows_in(batch)
            size = self.microbatch_size if self._cuts else rows
            self._require_known_classes(batch, key.split)
            if size < rows and not can_cut(batch):
                raise _cannot_cut(batch)
            for start in range(0, rows, size):
                real = min(size, rows - start)
                if real < size and key.split in self.filled:  # with real examples, so that every value is finite
                    part = select_rows(batch, np.arange(start, start + size) % rows)
                else:
                    part = batch if real == rows else select_rows(batch, slice(start, start + real))
                weights = np.zeros(rows_in(part), self._train.dtype)
                weights[:real] = weight
                microbatches.append(Microbatch(part | {"weight": weights}, real, key))
                key = key._replace(row=key.row + real)
        return microbatches

    def _require_known_classes(self, batch: Arrays, split: str) -> None:
        y = batch.get("y", np.zeros(0))
        if self.classes and (largest := y[y != self.data.ignore_index].max(initial=0)) >= self.classes:
            raise InputError(
                f"The {split} loader gives the class {largest}, but the model was built for the {self.classes} that "
                "were seen at launch. Shuffle the data, or give a model._target_ its number of outputs yourself."
            )

    def _resized(self, size: int, first: int) -> Microbatch:
        """Rows of the first batch, repeated as needed."""
        batch = self._first[0]
        arrays = select_rows(batch, np.arange(first, first + size) % rows_in(batch))
        weights = np.full(size, 1 / size, self._train.dtype)
        return Microbatch(arrays | {"weight": weights}, size, Key(self.seed, "train", 0, 0))

    def _dealt(self, microbatches: list[Microbatch]) -> list[Microbatch]:
        """Rank 0's microbatches. Each other rank gets its own, and only the place and weights of the rest."""
        rank, ranks = self._share
        if ranks == 1:
            return microbatches
        shares = [
            [each if index % ranks == other else _unread(each) for index, each in enumerate(microbatches)]
            for other in range(1, ranks)
        ]
        received: list[Any] = [None]
        dist.scatter_object_list(received, None if rank else [None, *shares], src=0)
        return received[0] if rank else microbatches


def _unread(batch: Microbatch) -> Unread:
    return Unread({"weight": batch.arrays["weight"]}, batch.real, batch.key)


def _cannot_cut(batch: Arrays) -> InputError:
    lengths = ", ".join(f"{name} has {len(array)}" for name, array in batch.items() if array.ndim)
    return InputError(
        f"The loader's batch cannot be cut into microbatches, since its arrays differ in their rows: {lengths}. "
        "For several devices or a larger batch, set trainer.batch_size to a multiple of the loader's batch_size."
    )
