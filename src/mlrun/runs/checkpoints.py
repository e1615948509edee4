"""A run's checkpoints/ folder: `last`, `best`, and the earlier ones that a resume can fall back on."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from mlrun.errors import InputError
from mlrun.files import remove_partial_files, write_atomically
from mlrun.runs.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self.last, self.best = self.folder / "last.safetensors", self.folder / "best.safetensors"

    def save_all(self, checkpoints: Sequence[Checkpoint], keep: int) -> None:
        """Leaves the folder as saving each in turn would. They come in order of step.

        At every instant, each kept checkpoint and the best that it names are whole on disk.
        """
        newest, fallbacks = checkpoints[-1], checkpoints[-1 - keep : -1]
        numbered = {each.step for each in fallbacks} | {each.best_step for each in fallbacks} - {newest.best_step}
        for checkpoint in checkpoints:
            is_best = checkpoint.step == newest.best_step
            if not (is_best or checkpoint is newest or checkpoint.step in numbered):
                continue
            content = checkpoint.encode()
            if is_best:
                self._replace(self.best, content, checkpoint.step)
            if checkpoint is newest:
                self._replace(self.last, content, checkpoint.step)
            elif checkpoint.step in numbered:
                write_atomically(self._numbered(checkpoint.step), content)
        self._prune(newest, keep)

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if none was ever saved. Changes nothing."""
        others = [path for path in (*self._earlier(), self.best) if path.exists()]
        if not self.last.exists() and not others:
            return None
        try:
            return read_checkpoint(self.last)
        except DamagedCheckpoint as damage:
            for path in sorted(others, key=_step_in, reverse=True):
                with contextlib.suppress(DamagedCheckpoint):
                    checkpoint = read_checkpoint(path)
                    log.warning("%s Going back to the checkpoint of step %d.", damage, checkpoint.step)
                    return checkpoint
            raise InputError(
                f"{damage} No earlier checkpoint is whole either. Restore one from a copy, or start again with "
                f"`mlrun train conf={self.folder.with_name('config.yaml')}`."
            ) from damage

    def tidy(self) -> None:
        self.folder.mkdir(exist_ok=True)  # a copy of a run may have left out an empty folder
        remove_partial_files(self.folder)

    def rewind(self, checkpoint: Checkpoint) -> bool:
        """Makes the folder as it was when `checkpoint` was saved. False if the best that it names is lost."""
        if not _holds(self.last, checkpoint.step):
            write_atomically(self.last, checkpoint.encode())
        for path in self._earlier():
            if _step_in(path) >= checkpoint.step:
                path.unlink()
        if checkpoint.best_step is not None:
            for path in (self.best, self.last, self._numbered(checkpoint.best_step)):
                if _holds(path, checkpoint.best_step):
                    if path != self.best:
                        write_atomically(self.best, path.read_bytes())
                    return True
        self.best.unlink(missing_ok=True)
        return checkpoint.best_step is None

    def _numbered(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}.safetensors"

    def _earlier(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.safetensors"), reverse=True)

    def _replace(self, path: Path, content: bytes, step: int) -> None:
        """Keeps the old one as a fallback, unless it is of the same step, as after a signal within a validation."""
        old = _step_in(path)
        if old not in (-1, step) and not self._numbered(old).exists():
            try:
                os.link(path, self._numbered(old))  # so that `path` is never absent
            except OSError:
                path.rename(self._numbered(old))
        write_atomically(path, content)

    def _prune(self, newest: Checkpoint, keep: int) -> None:
        earlier = self._earlier()
        kept = set(earlier[:keep])
        for path in earlier[:keep]:
            with contextlib.suppress(DamagedCheckpoint):
                best_step = read_checkpoint(path, header_only=True).best_step
                if best_step is not None and best_step != newest.best_step:
                    kept.add(self._numbered(best_step))
        for path in set(earlier) - kept:
            path.unlink()


def _step_in(path: Path) -> int:
    try:
        return read_checkpoint(path, header_only=True).step
    except DamagedCheckpoint:
        return -1


def _holds(path: Path, step: int) -> bool:
    try:
        return read_checkpoint(path).step == step
    except DamagedCheckpoint:
        return False
