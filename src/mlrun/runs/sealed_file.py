"""A safetensors file with a checksum of each array and of its own metadata, written and read a tensor at a time."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from mlrun.errors import InputError
from mlrun.files import open_regular, partial_path
from mlrun.runs.record import FORMAT
from mlrun.runs.tensor_file import Entry, make_header, read_header

# A single key, because safetensors writes several in a random order.
KEY = "mlrun"
_BLOCK_BYTES = 2**20  # it is still in the processor's cache when it is written, after its checksum


class DamagedCheckpoint(InputError):
    pass


@dataclass(frozen=True)
class Piece:
    """An array in a sealed file, which is a whole tensor or its rows from `start` on."""

    path: Path
    name: str
    entry: Entry
    checksum: str | None  # format 1 has one digest for the whole file, and another program's file has none
    start: int = 0

    def read(self, file: IO[bytes] | None = None) -> np.ndarray:
        """From `file`, if the caller has it open."""
        array = np.empty(self.entry.shape, self.entry.dtype)
        with reading(self.path), contextlib.nullcontext(file) if file else open_regular(self.path) as opened:
            opened.seek(self.entry.offset)
            whole = opened.readinto(_bytes_of(array)) == array.nbytes  # type: ignore[attr-defined]
        if not whole or (self.checksum and self.checksum != checksum(self.name, array)):
            raise mismatch(self.path)
        return array

    def verify(self, file: IO[bytes] | None = None) -> None:
        """As `read` does, but with room for only a block of it."""
        like = np.broadcast_to(np.zeros((), self.entry.dtype), self.entry.shape)
        running, left = _start_checksum(self.name, like), like.nbytes
        with reading(self.path), contextlib.nullcontext(file) if file else open_regular(self.path) as opened:
            opened.seek(self.entry.offset)
            while block := opened.read(min(left, _BLOCK_BYTES)):
                running.update(block)
                left -= len(block)
        if left or (self.checksum and self.checksum != running.hexdigest()):
            raise mismatch(self.path)


class SealedWriter:
    """Writes under a temporary name. Each array is given to `write`, in any order, and then the file is sealed."""

    def __init__(self, folder: Path, arrays: Mapping[str, Any], body: Mapping[str, Any]) -> None:
        self._arrays, self._body = arrays, {**body, "format": FORMAT}
        # Checksums are all of one length, so the real ones move nothing.
        self._checksums = dict.fromkeys(arrays, xxhash.xxh3_128().hexdigest())
        self._entries = self._header()[1]
        self.path = partial_path(folder / "new")
        self._file = self.path.open("wb", buffering=0)

    def write(self, name: str) -> None:
        array = np.asarray(self._arrays[name])
        content, running = _bytes_of(array), _start_checksum(name, array)
        for start in range(0, len(content), _BLOCK_BYTES):
            block = content[start : start + _BLOCK_BYTES]
            running.update(block)
            self._write_at(self._entries[name].offset + start, block)
        self._checksums[name] = running.hexdigest()

    def seal(self) -> str:
        """Closes the file, and returns the digest of all that it holds. It may not be on the disk yet."""
        self._write_at(0, memoryview(self._header()[0]))
        self._file.close()
        return digest_of(self._body | {"checksums": self._checksums})

    def discard(self) -> None:
        """Leaves nothing under the temporary name."""
        with contextlib.suppress(OSError):
            self._file.close()
        self.path.unlink(missing_ok=True)

    def _header(self) -> tuple[bytes, dict[str, Entry]]:
        body = self._body | {"checksums": self._checksums}
        return make_header(self._arrays, {KEY: _canonical(body | {"digest": digest_of(body)})})

    def _write_at(self, offset: int, content: memoryview) -> None:
        while content:  # a full disk first cuts a write short, and fails only the next
            written = os.pwrite(self._file.fileno(), content, offset)
            offset, content = offset + written, content[written:]


def read_seal(path: Path, file: IO[bytes]) -> tuple[dict[str, Any], str, dict[str, Piece]]:
    """The body, the digest and the pieces. The body is verified, unless it is of format 1."""
    with reading(path):
        entries, metadata = read_header(file)
    try:
        body = json.loads(metadata[KEY])
        intact = metadata[KEY] == _canonical(body)  # a float's last digit can change and still read the same
        digest, checksums = body.pop("digest"), dict.fromkeys(entries)
        if body["format"] != 1:
            checksums = body["checksums"]
            intact &= digest == digest_of(body) and checksums.keys() == entries.keys()
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        intact = False
    if not intact:
        raise mismatch(path)
    if body["format"] not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {body['format']}, and this mlrun reads up to {FORMAT}. Upgrade mlrun.")
    return body, digest, {name: Piece(path.absolute(), name, entry, checksums[name]) for name, entry in entries.items()}


def checksum(name: str, array: np.ndarray) -> str:
    running = _start_checksum(name, array)
    running.update(_bytes_of(array))
    return running.hexdigest()


def digest_of(body: Mapping[str, Any], rest: bytes = b"") -> str:
    return hashlib.sha256(_canonical(body).encode() + rest).hexdigest()


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{path} is missing.") from error
    except (OSError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is damaged or unreadable ({error}).") from error


def mismatch(path: Path) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"{path} is damaged: its content does not match its checksum.")


def _start_checksum(name: str, array: np.ndarray) -> xxhash.xxh3_128:
    # SHA-256 alone would take longer than all of torch.save.
    return xxhash.xxh3_128(json.dumps([name, array.dtype.name, array.shape]).encode())


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _canonical(document: Any) -> str:
    return json.dumps(document, sort_keys=True, separators=(",", ":"))
