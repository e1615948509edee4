"""Writing one checkpoint in two stages, of which training waits only for the first."""

import contextlib
from pathlib import Path
from typing import Any

from mlrun.files import sync
from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.lazy import LiveArray
from mlrun.runs.parts import FROZEN, PARTS, StoredArray, store_once, worth_a_part
from mlrun.runs.sealed_file import SealedWriter


class Draft:
    """Making it hands the arrays to the operating system's cache, so it keeps no copy and training may go on.

    Those with a lock are left for `finish`, which any thread may call, and the lock is held until they are written.
    """

    def __init__(self, folder: Path, checkpoint: Checkpoint) -> None:
        self.step, self._parts_folder = checkpoint.step, folder.absolute() / PARTS
        self._parts = self._place_in_parts(checkpoint)
        elsewhere = {name for names in self._parts.values() for name in names}
        arrays = {name: array for name, array in checkpoint.arrays.items() if name not in elsewhere}
        self._late = {name: each.lock for name, each in arrays.items() if isinstance(each, LiveArray) and each.lock}
        self._locks = contextlib.ExitStack()
        self._writer = SealedWriter(folder, arrays, {"record": checkpoint.record, "parts": self._parts})
        self.path = self._writer.path
        try:
            for name in arrays:
                if name not in self._late:
                    self._writer.write(name)
            for lock in set(self._late.values()):
                self._locks.enter_context(lock)
        except BaseException:
            self.discard()
            raise

    def finish(self) -> None:
        """Afterwards the file at `path` is whole, and outlasts a power cut."""
        with self._locks:
            for name in self._late:
                self._writer.write(name)
        self._writer.seal()
        for name in self._parts:
            sync(self._parts_folder / name)
        sync(self.path)

    def discard(self) -> None:
        self._locks.close()
        self._writer.discard()

    def _place_in_parts(self, checkpoint: Checkpoint) -> dict[str, list[str]]:
        """The names of the arrays that each part holds for this checkpoint."""
        arrays, parts = checkpoint.arrays, dict[str, list[str]]()
        pieces = [piece for each in arrays.values() if self._is_in_parts(each) for piece in each.pieces]
        untrained = {name: arrays[name] for name in checkpoint.untrained if not self._is_in_parts(arrays[name])}
        if worth_a_part(arrays, untrained):
            part, unchanged = store_once(self._parts_folder, FROZEN, untrained, {})
            # It is named even if nothing in it is used, or it would be removed, and written again with other values.
            parts[part.name] = [piece.name for piece in unchanged]
        for piece in pieces:
            parts.setdefault(piece.path.name, []).append(piece.name)
        return {part: sorted(names) for part, names in parts.items()}

    def _is_in_parts(self, array: Any) -> bool:
        return isinstance(array, StoredArray) and array.pieces[0].path.parent == self._parts_folder
