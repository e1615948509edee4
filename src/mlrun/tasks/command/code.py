"""A script's source files: finding them for a run's copy, and running from that copy once they have been edited."""

import contextlib
import functools
import itertools
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from mlrun.files import same_bytes
from mlrun.runs.record import Code, code_record
from mlrun.tasks.nearby import SCRIPTS, SOURCES, files_near

log = logging.getLogger(__name__)

_MOST_FILES, _MOST_BYTES, _LARGEST_FILE = 2_000, 20 * 2**20, 2**20


def script_of(words: Sequence[str]) -> str | None:
    """The word that names the script, if there is one."""
    plain = (word for word in words if not word.startswith("-") and not {*word} & {*"={\n"})
    return next((word for word in plain if word.lower().endswith(SCRIPTS) or word.startswith("./")), None)


def find_code(words: Sequence[str], directory: Path, runs_dir: Path, kept: Path | None) -> Code:
    """The sources in the directory, or beside a script that lies outside it. With `kept`, those in that copy."""
    script = Path(os.path.abspath(directory / word)) if (word := script_of(words)) else None
    root = script.parent if script and not script.is_relative_to(directory) else directory
    if kept:
        names = _names_in(kept, kept.stat().st_ctime_ns)
        return Code(roots=[str(root)], files={name: os.path.join(root, name) for name in names})
    files, size = dict[str, Path](), 0
    sources = (Path(entry) for entry in files_near(root, runs_dir) if entry.name.lower().endswith(SOURCES))
    for path in itertools.chain([script] if script else [], sources):
        if not os.path.isfile(path) or not os.access(path, os.R_OK) or path.stat().st_size > _LARGEST_FILE:
            continue
        if len(files) >= _MOST_FILES or (size := size + path.stat().st_size) > _MOST_BYTES:
            log.warning("%s has too many source files to copy, so only the nearest %d are kept.", root, len(files))
            break
        files[str(path.relative_to(root))] = path
    return code_record([root], files)


@functools.lru_cache(1)  # every trial of a sweep takes the same copy
def _names_in(copy: Path, changed: int) -> list[str]:
    return [str(path.relative_to(copy)) for path in sorted(copy.rglob("*")) if path.is_file()]


class Workplace:
    """Where a script runs: in its own directory while its sources are as the run has kept them, and else in a mirror.

    The mirror has the kept sources, and a link to all that lies beside or above them, so relative paths still hold.
    """

    def __init__(self, folder: Path, code: Code, directory: Path) -> None:
        copies = {Path(original): folder / "code" / name for name, original in code["files"].items()}
        # Where a copy is lost, there is only the original to run.
        self._copies = {original: copy for original, copy in copies.items() if os.path.isfile(copy)}
        self._mirror: Path | None = None
        self.directory = directory
        if changed := [str(original) for original, copy in self._copies.items() if not same_bytes(original, copy)]:
            log.warning(
                "%s has changed or moved since it was launched, so the copy from then is run. "
                "`mlrun resume --current-code` takes the files as they are now for one run or trial, and so does a "
                "new sweep.",
                ", ".join(changed[:5]),
            )
            self._mirror = folder / ".mirror"
            self._build(directory)
            self.directory = self._mirrored(directory)

    def word(self, word: str) -> str:
        """A word of the command, which may name a source file by its full path."""
        return str(self._mirrored(Path(word))) if self._mirror and Path(word) in self._copies else word

    def close(self) -> None:
        """Moves what the script has written in the mirror to where it meant it to be."""
        if not self._mirror:
            return
        for parent, children, names in os.walk(self._mirror):
            children[:] = [name for name in children if name != "__pycache__"]
            for path in (Path(parent, name) for name in names):
                original = "/" / path.relative_to(self._mirror)
                if not path.is_symlink() and original not in self._copies and _is_newer(path, original):
                    original.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(path, original)
        shutil.rmtree(self._mirror, ignore_errors=True)

    def _mirrored(self, path: Path) -> Path:
        assert self._mirror
        return self._mirror / path.relative_to("/")

    def _build(self, directory: Path) -> None:
        folders = {directory, *directory.parents, *(parent for path in self._copies for parent in path.parents)}
        for folder in sorted(folders):
            if self._mirrored(folder).is_symlink():  # left by an attempt that was killed, under other code
                self._mirrored(folder).unlink()
            self._mirrored(folder).mkdir(exist_ok=True)
        for original, copy in self._copies.items():
            self._mirrored(original).unlink(missing_ok=True)
            shutil.copyfile(copy, self._mirrored(original))
            self._mirrored(original).chmod(0o755)
        for folder in folders:
            with contextlib.suppress(PermissionError, FileNotFoundError):
                for path in folder.iterdir():
                    if path.name != "__pycache__" and not os.path.lexists(self._mirrored(path)):
                        self._mirrored(path).symlink_to(path)


def _is_newer(path: Path, original: Path) -> bool:
    return not original.exists() or path.stat().st_mtime >= original.stat().st_mtime
