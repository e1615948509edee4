"""Saving a sharded State: each rank writes its own rows, and rank 0's checkpoint names their files."""

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.errors import RunError
from mlrun.files import sync
from mlrun.runs.checkpoints import Checkpoints, saving_in
from mlrun.runs.lazy import Shard
from mlrun.runs.parts import joined, read_part, store_once, worth_a_part, write_part
from mlrun.runs.sealed_file import DamagedCheckpoint, Piece, checksum


class _FrozenPart:
    """The whole frozen weights that were stored before the ranks began, which spare them a second copy."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        name = checkpoints.frozen_part()
        self.path = checkpoints.parts / name if name else None
        self._checksums: dict[str, str] = {}  # of this rank's rows, so that the file is read only once

    def matching(self, shards: dict[str, Shard]) -> dict[str, Piece]:
        """The tensors in which this rank's rows have not changed."""
        with contextlib.suppress(DamagedCheckpoint):
            pieces = read_part(self.path) if self.path else {}
            return {name: each for name, each in pieces.items() if name in shards and self._holds(each, shards[name])}
        return {}

    def _holds(self, piece: Piece, shard: Shard) -> bool:
        if piece.entry.shape != tuple(shard.shape):
            return False
        if piece.name not in self._checksums:
            self._checksums[piece.name] = checksum(piece.name, piece.read()[shard.start :][: shard.local.shape[0]])
        return self._checksums[piece.name] == checksum(piece.name, np.asarray(shard.local))


@dataclass(frozen=True)
class ShardWriter:
    run_folder: Path
    rank: int
    gather: Callable[[Any], list[Any]]  # a value from each rank
    own_host: bool  # whether this rank is on another host than rank 0, which syncs the files of its own

    def __call__(self, state: dict[str, Any], step: int, untrained: Collection[str]) -> dict[str, Any]:
        """Every rank calls it. In the State that it returns, each Shard has become the whole tensor, on the disk."""
        shards = {name: each for name, each in state.items() if isinstance(each, Shard)}
        with saving_in(self.run_folder):
            stored = self._stored({name: shards[name] for name in untrained if name in shards})
            shards = {name: each for name, each in shards.items() if name not in stored}
            pieces = self._write(shards, step, [name for name in untrained if name in shards])
            if self.own_host:
                for path in {piece.path for piece in pieces}:
                    sync(path)
        whole = joined(piece for each in self.gather(pieces) for piece in each)
        for name, shard in shards.items():
            if whole[name].shape != tuple(shard.shape):
                raise RunError(f"The ranks' shards of {name} do not make up its shape, {shard.shape}.")
        return state | whole | joined(stored.values())

    @functools.cached_property
    def _frozen(self) -> _FrozenPart:
        return _FrozenPart(Checkpoints(self.run_folder))

    def _stored(self, untrained: dict[str, Shard]) -> dict[str, Piece]:
        """The tensors that every rank finds unchanged in the frozen part."""
        pieces = self._frozen.matching(untrained) if untrained else {}
        # A rank outside the first group has no rows to write, and so no say, but must still take part.
        found = self.gather(list(pieces) if untrained else None)
        names = set(pieces).intersection(*(each for each in found if each is not None))
        if not names:  # so no checkpoint may name the part for much longer, and then it is removed
            self._frozen.path = None
        return {name: each for name, each in pieces.items() if name in names}

    def _write(self, shards: dict[str, Shard], step: int, untrained: list[str]) -> list[Piece]:
        folder, pieces = Checkpoints(self.run_folder).parts, list[Piece]()
        arrays = {name: shard.local for name, shard in shards.items()}
        # Ranks beyond the last row have none, wherever they would start.
        starts = {name: min(shard.start, shard.shape[0]) for name, shard in shards.items()}
        if worth_a_part(shards, untrained):
            # Another number of ranks cuts the rows elsewhere, and so has parts of other names.
            name = max(untrained, key=lambda name: (shards[name].shape[0], name))
            label = f"frozen.rank{self.rank}.rows{starts[name]}+{arrays[name].shape[0]}"
            pieces = store_once(folder, label, {name: arrays[name] for name in untrained}, starts)[1]
        for piece in pieces:
            del arrays[piece.name]
        if arrays:
            pieces += write_part(folder, f"step{step}.rank{self.rank}", arrays, starts).values()
        return pieces
