"""A run's checkpoints/ folder: `last`, `best`, the earlier ones that a resume can go back to, and their parts."""

import contextlib
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlrun.errors import InputError, RunError
from mlrun.files import copy_atomically, link_atomically, remove_partial_files, sync
from mlrun.graph import Arrays
from mlrun.runs.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint
from mlrun.runs.draft import Draft
from mlrun.runs.parts import FROZEN, PARTS, SMALL_BYTES, write_part

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Retention:
    """Which checkpoints stay beside the newest. Each stays with the best that it names."""

    keep: int  # of the most recent
    branch_step: int | None = None  # the last one up to this step stays too, since a longer run goes on from there

    def fallbacks(self, earlier: Iterable[int]) -> set[int]:
        steps = sorted(earlier)
        shared = [step for step in steps if self.branch_step is not None and step <= self.branch_step]
        return {*steps[-self.keep :], *shared[-1:]}

    def kept(self, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Those that saving each in turn would leave. They come in order of step."""
        by_step = {each.step: each for each in checkpoints}
        *earlier, newest = by_step
        steps = {newest, *self.fallbacks(earlier)}
        bests = {by_step[step].best_step for step in steps}
        return [each for each in by_step.values() if each.step in steps | bests]


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / "checkpoints"
        self.last, self.best = self.folder / "last.safetensors", self.folder / "best.safetensors"
        self.parts = self.folder.absolute() / PARTS
        self._known: dict[str, tuple[int, Checkpoint]] = {}  # each earlier file's time and header

    def commit(self, drafts: Sequence[Draft], best_step: int | None, retention: Retention) -> None:
        """Leaves the folder as saving each in turn would. They are finished, and come in order of step.

        At every instant, each kept checkpoint and the best that it names are whole on disk.
        """
        # Not every part that is unnamed afterwards, since other ranks may be writing the next checkpoint's.
        named = {name for each in self._headers() if each for name in each.parts}
        for draft in drafts:
            if draft.step == best_step:
                self._retire(self.best, draft.step)
                _duplicate(draft.path, self.best)
            if draft is drafts[-1]:
                self._retire(self.last, draft.step)
                draft.path.replace(self.last)
            else:
                draft.path.replace(self._numbered(draft.step))
        self._prune(best_step, retention)
        self._remove_unnamed(named)

    def replace_last(self, checkpoint: Checkpoint) -> Checkpoint:
        """Saves another form of the newest checkpoint, and returns it as it is then stored."""
        draft = Draft(self.folder, checkpoint)
        try:
            draft.finish()
            draft.path.replace(self.last)
        finally:
            draft.discard()
        return read_checkpoint(self.last, lazy=True)

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint, read lazily, or None if none was ever saved. Changes nothing."""
        if not (self.last.exists() or self.best.exists() or self._earlier()):
            return None
        try:
            return read_checkpoint(self.last, lazy=True)
        except DamagedCheckpoint as damage:
            if checkpoint := self.newest_up_to(math.inf):
                log.warning("%s Going back to the checkpoint of step %d.", damage, checkpoint.step)
                return checkpoint
            raise InputError(
                f"{damage} No earlier checkpoint is whole either. Restore one from a copy, or start again with "
                f"`mlrun train conf={self.folder.with_name('config.yaml')}`."
            ) from damage

    def newest_up_to(self, step: float) -> Checkpoint | None:
        """The newest whole checkpoint that is not past `step`, read lazily."""
        for path in sorted((*self._earlier(), self.best, self.last), key=_step_in, reverse=True):
            if _step_in(path) <= step and (checkpoint := _read(path, lazy=True)):
                return checkpoint
        return None

    def by_step(self) -> dict[int, Path]:
        """A file for each step that has one, in order. Only their headers are read."""
        steps = {_step_in(path): path for path in (self.best, *self._earlier(), self.last)}
        return {step: path for step, path in sorted(steps.items()) if step >= 0}

    def frozen_part(self) -> str | None:
        """The name that the last checkpoint has for it."""
        header = _read(self.last, header_only=True)
        return next((name for name in header.parts if name.startswith(f"{FROZEN}-")), None) if header else None

    def restore_frozen(self, untrained: Arrays) -> bool:
        """Writes the frozen part again. False if these are not the very weights that it held."""
        path = next(iter(write_part(self.parts, FROZEN, untrained, {}).values())).path
        if path.name != self.frozen_part():
            path.unlink()
            return False
        sync(path)
        return True

    def set_aside(self, step: int) -> None:
        """Keeps `last` and `best` of a run that ended at `step`, under names that nothing replaces or removes."""
        for path in (self.last, self.best):
            if path.exists():
                _duplicate(path, self.folder / f"ended-{step:09d}-{path.name}")

    def copy_to(self, other: "Checkpoints", step: int | None) -> None:
        """Those up to `step`. A live run saves meanwhile, and in this order what one file names is still there."""
        other.folder.mkdir()
        for paths in (lambda: [self.last, self.best], self._earlier):
            for path in paths():
                if step is None or _step_in(path) <= step:
                    with contextlib.suppress(FileNotFoundError):
                        _duplicate(path, other.folder / path.name)
        for part in self.parts.glob("*.safetensors"):
            other.parts.mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                _duplicate(part, other.parts / part.name)

    def tidy(self) -> None:
        self.folder.mkdir(exist_ok=True)  # a copy of a run may have left out an empty folder
        remove_partial_files(self.folder)
        remove_partial_files(self.parts)

    def rewind(self, checkpoint: Checkpoint) -> tuple[Checkpoint, bool]:
        """Makes the folder as it was when `checkpoint` was saved.

        Returns it as it is read from there on, and False if the best that it names is lost.
        """
        if checkpoint.path != self.last:
            assert checkpoint.path
            _duplicate(checkpoint.path, self.last)
            checkpoint = read_checkpoint(self.last, lazy=True)
        has_best = self._restore_best(checkpoint.best_step)
        for path in self._earlier():
            if _step_in(path) >= checkpoint.step:
                path.unlink()
        self.remove_unnamed_parts()
        return checkpoint, has_best

    def remove_unnamed_parts(self) -> None:
        """Those of a save that was cut short. No rank may be writing."""
        self._remove_unnamed({path.name for path in self.parts.glob("*.safetensors")})

    def _restore_best(self, step: int | None) -> bool:
        if step is not None:
            for path in (self.best, self.last, self._numbered(step)):
                if _step_in(path) == step and _read(path, lazy=True):
                    if path != self.best:
                        _duplicate(path, self.best)
                    return True
        self.best.unlink(missing_ok=True)
        return step is None

    def _numbered(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}.safetensors"

    def _earlier(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.safetensors"), reverse=True)

    def _retire(self, path: Path, step: int) -> None:
        """Keeps it as a fallback, unless its successor is of the same step, as after a signal within a validation."""
        old = _step_in(path)
        if old not in (-1, step) and not self._numbered(old).exists():
            try:
                os.link(path, self._numbered(old))  # so that `path` is never absent
            except OSError:
                path.rename(self._numbered(old))

    def _prune(self, best_step: int | None, retention: Retention) -> None:
        earlier = {path.name: self._header(path) for path in self.folder.glob("step-*.safetensors")}
        whole = {each.step: each for each in earlier.values() if each}
        steps = retention.fallbacks(whole)
        steps |= {step for each in steps if (step := whole[each].best_step) is not None and step != best_step}
        for name in earlier.keys() - {self._numbered(step).name for step in steps}:
            (self.folder / name).unlink()
            self._known.pop(name, None)

    def _headers(self) -> list[Checkpoint | None]:
        return [self._header(path) for path in self.folder.glob("*.safetensors")] if self.parts.exists() else []

    def _header(self, path: Path) -> Checkpoint | None:
        """An earlier file's is read once, or each save would take longer the more checkpoints are kept."""
        if not path.name.startswith("step-"):
            return _read(path, header_only=True)
        changed = path.lstat().st_mtime_ns
        if self._known.get(path.name, (None,))[0] != changed:
            if not (header := _read(path, header_only=True)):
                return None
            self._known[path.name] = changed, header
        return self._known[path.name][1]

    def _remove_unnamed(self, parts: set[str]) -> None:
        headers = self._headers()
        if all(headers):  # one that cannot be read just now may name any of them
            for name in parts.difference(*(each.parts for each in headers if each)):
                (self.parts / name).unlink(missing_ok=True)


@contextlib.contextmanager
def saving_in(run_folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write to {run_folder}: {error.strerror}. The checkpoint before is whole; mend that and resume."
        ) from error


def _duplicate(source: Path, target: Path) -> None:
    """A hard link takes no room and no time. A small file is copied, so that damage to one spares the other."""
    if source.stat().st_size < SMALL_BYTES:
        copy_atomically(source, target)
    else:
        link_atomically(source, target)


def _read(path: Path, **how: bool) -> Checkpoint | None:
    """None if it is missing or damaged."""
    try:
        return read_checkpoint(path, **how)
    except DamagedCheckpoint:
        return None


def _step_in(path: Path) -> int:
    header = _read(path, header_only=True)
    return header.step if header else -1
