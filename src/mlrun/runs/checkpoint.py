"""Reading one checkpoint: a sealed file with the Loop's record in its metadata, and any parts that it names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlrun.files import open_regular
from mlrun.graph import Arrays
from mlrun.graph.digest import digest_arrays
from mlrun.runs.parts import PARTS, joined, read_part
from mlrun.runs.sealed_file import KEY, DamagedCheckpoint, Piece, digest_of, mismatch, read_seal, reading
from mlrun.runs.tensor_file import read_header

__all__ = ["Checkpoint", "DamagedCheckpoint", "read_checkpoint", "read_weights"]

_LAZY_BYTES = 4096  # a smaller array is not worth opening a file for


@dataclass(frozen=True)
class Checkpoint:
    arrays: dict[str, Any]  # NumPy's, or those of lazy.py
    record: dict[str, Any]  # has `step`, and `best`, which is null or has a `step`
    untrained: tuple[str, ...] = ()  # of one that is to be saved: the weights that get no update
    path: Path | None = None  # of one that was read
    parts: Mapping[str, list[str]] = field(default_factory=dict)  # of one that was read: the arrays in each part

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def best_step(self) -> int | None:
        return (self.record["best"] or {}).get("step")

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


def read_checkpoint(path: Path, header_only: bool = False, lazy: bool | Callable[[str], bool] = False) -> Checkpoint:
    """Reads and verifies a checkpoint. With `header_only` it has no arrays, and they are not verified.

    With `lazy`, the State's large arrays stay on the disk, and can be read for as long as `path` is this file.
    A function chooses them by name.
    """
    with reading(path), open_regular(path) as file:  # once, since a live run may replace it
        body, digest, own = read_seal(path, file)
        checkpoint = _described(path, body)
        if header_only:
            return checkpoint
        pieces = [*own.values(), *_pieces_in_parts(path, checkpoint.parts)]
        for name, stored in joined(pieces).items():
            is_lazy = lazy(name) if callable(lazy) else lazy
            if is_lazy and stored.nbytes > _LAZY_BYTES and not name.startswith("loop/"):
                for piece in stored.pieces:
                    piece.verify(file if name in own else None)
                checkpoint.arrays[name] = stored
            else:
                checkpoint.arrays[name] = own[name].read(file) if name in own else stored.read()
    if body["format"] == 1 and digest != digest_of(body, digest_arrays(checkpoint.arrays)):
        raise mismatch(path)
    return checkpoint


def read_weights(path: Path) -> Arrays:
    """The arrays of any safetensors file, verified if mlrun wrote it."""
    with reading(path), open_regular(path) as file:
        entries, metadata = read_header(file)
        if KEY not in metadata:
            return {name: Piece(path, name, entries[name], None).read(file) for name in sorted(entries)}
    return read_checkpoint(path).arrays


def _described(path: Path, body: dict[str, Any]) -> Checkpoint:
    try:
        parts = {name: list(names) for name, names in body.get("parts", {}).items()}
        checkpoint = Checkpoint({}, body["record"], path=path, parts=parts)
        intact = isinstance(checkpoint.step, int) and isinstance(checkpoint.best_step, int | None)
    except (KeyError, TypeError, AttributeError):
        intact = False
    if not intact or any(name != Path(name).name or name.startswith(".") for name in parts):
        raise mismatch(path)
    return checkpoint


def _pieces_in_parts(path: Path, parts: Mapping[str, list[str]]) -> list[Piece]:
    pieces = []
    for part, names in parts.items():
        stored = read_part(path.parent / PARTS / part) if names else {}
        if not all(isinstance(name, str) and name in stored for name in names):
            raise mismatch(path)
        pieces += [stored[name] for name in names]
    return pieces
