"""checkpoints/parts/: files that checkpoints refer to, which hold frozen weights or one rank's shards.

A part's name ends in the digest of its content, so it never changes, and a checkpoint that names it vouches for it.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.files import open_regular, sync
from mlrun.runs.lazy import LazyArray
from mlrun.runs.sealed_file import DamagedCheckpoint, Piece, SealedWriter, checksum, mismatch, read_seal, reading

PARTS = "parts"
FROZEN = "frozen"  # the label of the part with the frozen weights, where they are not sharded
# Under this size a checkpoint is one file, `best` is a copy of its own, and nothing is left to a thread.
SMALL_BYTES = 2**19


@dataclass(frozen=True, eq=False)
class StoredArray(LazyArray):
    """A tensor on the disk, as pieces in the order of their rows. It is verified whenever it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: tuple[Piece, ...]

    def read(self) -> np.ndarray:
        return self.pieces[0].read() if len(self.pieces) == 1 else self[:]

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Reads only the pieces that hold these rows."""
        start, stop, stride = rows.indices(self.shape[0])
        if stride != 1:
            return self.read()[rows]
        array = np.empty((max(0, stop - start), *self.shape[1:]), self.dtype)
        for piece in self.pieces:
            low, high = max(start, piece.start), min(stop, piece.start + piece.entry.shape[0])
            if low < high:
                array[low - start : high - start] = piece.read()[low - piece.start : high - piece.start]
        return array


def joined(pieces: Iterable[Piece]) -> dict[str, StoredArray]:
    """The tensors that these pieces make up."""
    by_name: dict[str, list[Piece]] = {}
    for piece in sorted(pieces, key=lambda piece: (piece.start, piece.entry.shape)):
        by_name.setdefault(piece.name, []).append(piece)
    return {name: _whole(each) for name, each in by_name.items()}


def read_part(path: Path) -> dict[str, Piece]:
    with reading(path), open_regular(path) as file:
        body, digest, pieces = read_seal(path, file)
    if path.name != _file_name(path.name.rpartition("-")[0], digest):
        raise mismatch(path)
    return {name: dataclasses.replace(piece, start=body["starts"].get(name, 0)) for name, piece in pieces.items()}


def write_part(folder: Path, label: str, arrays: Mapping[str, Any], starts: Mapping[str, int]) -> dict[str, Piece]:
    """Whoever commits a checkpoint that names the part makes it durable. One that none names is removed on resume."""
    folder.mkdir(exist_ok=True)
    writer = SealedWriter(folder, arrays, {"starts": {name: starts[name] for name in arrays if name in starts}})
    try:
        for name in arrays:
            writer.write(name)
        path = folder / _file_name(label, writer.seal())
        if path.exists():  # and so may be named already
            sync(writer.path)
        writer.path.replace(path)
    finally:
        writer.discard()
    return read_part(path)


def worth_a_part(state: Mapping[str, Any], untrained: Collection[str]) -> bool:
    """Whether the `untrained` weights are enough to cost each checkpoint its being a single file."""
    weights = sum(each.nbytes for name, each in state.items() if name.startswith("model/"))
    return sum(state[name].nbytes for name in untrained) >= max(SMALL_BYTES, weights / 10)


def store_once(
    folder: Path, label: str, arrays: Mapping[str, Any], starts: Mapping[str, int]
) -> tuple[Path, list[Piece]]:
    """The part that the first save wrote for these arrays, and the pieces of those that have not changed since.

    Nothing but its values shows that a tensor is frozen: a buffer or a teacher's weight changes without a gradient.
    """
    for path in sorted(folder.glob(_file_name(label, "*"))):
        with contextlib.suppress(DamagedCheckpoint):
            return path, [
                piece
                for name, piece in read_part(path).items()
                if name in arrays
                and (piece.start, piece.checksum) == (starts.get(name, 0), checksum(name, np.asarray(arrays[name])))
            ]
    pieces = list(write_part(folder, label, arrays, starts).values())
    return pieces[0].path, pieces


def _file_name(label: str, digest: str) -> str:
    return f"{label}-{digest[:16]}.safetensors"


def _whole(pieces: Sequence[Piece]) -> StoredArray:
    first, rows = pieces[0].entry, 0
    if len(pieces) == 1 and not pieces[0].start:
        return StoredArray(first.shape, first.dtype, tuple(pieces))
    for piece in pieces:
        if piece.start != rows or not piece.entry.shape or piece.entry.shape[1:] != first.shape[1:]:
            raise DamagedCheckpoint(f"{piece.path} does not fit the other shards of {piece.name}.")
        rows += piece.entry.shape[0]
    return StoredArray((rows, *first.shape[1:]), first.dtype, tuple(pieces))
