"""The user's code as it is at launch, so that an edit made later does not reach a trial that is still waiting."""

import os
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mlrun.errors import InputError
from mlrun.settings import SettingError

SOURCES = ("*.py", "*.yaml", "*.yml")
MAX_FILES, MAX_BYTES, MAX_SEEN = 5_000, 50 * 2**20, 500_000

_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages")
_MARKERS = {"run.json", "pyvenv.cfg", "conda-meta"}  # of a run, and of an environment


def snapshot(code: Mapping[str, Any], globs: Sequence[str] | None, runs_dir: Path) -> dict[str, bytes]:
    """Files by their path in the copy: the imported modules, and unless `globs` is None all that a job may import."""
    paths = {name: Path(path) for name, path in code["files"].items()}
    if globs is not None and (paths or globs):
        found = dict(_matching([Path(root) for root in reversed(code["roots"])], globs or SOURCES, runs_dir))
        for pattern in globs:
            if not any(_matches(name, pattern) for name in found):
                raise SettingError("launcher.snapshot", f"has '{pattern}', which matches no file. Check the glob.")
        paths = found | paths
    try:
        if len(paths) > MAX_FILES or sum(path.stat().st_size for path in paths.values()) > MAX_BYTES:
            raise _too_large()
        return {f"code/{name}": path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise InputError(f"Cannot copy {error.filename} for the jobs: {error.strerror}.") from error


def _matches(name: str, pattern: str) -> bool:
    """`*` crosses folders, and a folder's name takes all that is in it."""
    pattern = pattern.removeprefix("./").rstrip("/")
    return any(fnmatchcase(name, each) for each in (pattern, pattern.replace("**/", ""), f"{pattern}/*"))


def _matching(roots: Sequence[Path], globs: Sequence[str], runs_dir: Path) -> Iterator[tuple[str, Path]]:
    seen = 0
    for root in roots:
        for folder, children, files in os.walk(root):
            if folder != str(root) and (Path(folder) == runs_dir or _MARKERS.intersection(files + children)):
                children.clear()
                continue
            children[:] = [name for name in children if not name.startswith(".") and name not in _NOT_SOURCE]
            if tuple(globs) != SOURCES:  # so that narrow globs spare the walk through a large data set
                children[:] = [name for name in children if _may_hold(Path(folder, name).relative_to(root), globs)]
            if (seen := seen + len(files)) > MAX_SEEN:
                raise _too_large()
            prefix = "" if folder == str(root) else f"{os.path.relpath(folder, root)}/"
            for name in files:
                if any(_matches(prefix + name, each) for each in globs) and os.path.isfile(Path(folder, name)):
                    yield prefix + name, Path(folder, name)


def _may_hold(folder: Path, globs: Sequence[str]) -> bool:
    starts = [pattern.removeprefix("./").split("/")[0] for pattern in globs]
    return any(fnmatchcase(folder.parts[0], start) or "*" in start for start in starts)


def _too_large() -> InputError:
    return InputError(
        f"The code to copy for the jobs passes {MAX_FILES:,} files or {MAX_BYTES >> 20} MB, or lies among over "
        f"{MAX_SEEN:,} others. Name what they need, as in launcher.snapshot=[src/*.py]."
    )
