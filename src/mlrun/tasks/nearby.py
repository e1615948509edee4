"""A bounded walk over the files around a script, which leaves out data, environments and runs."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

SCRIPTS = (".py", ".sh", ".bash", ".r", ".jl", ".lua", ".js", ".pl", ".rb")
SOURCES = (*SCRIPTS, ".yaml", ".yml", ".toml", ".gin")
_MOST_FOLDERS = 2_000
_CROWDED = 1_000  # entries of a folder, which then holds data
_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages", "wandb", "lightning_logs", "mlruns")
_MARKERS = {"run.json", "pyvenv.cfg", "conda-meta"}  # of a run, and of an environment


def files_near(root: Path, runs_dir: Path) -> Iterator[os.DirEntry[str]]:
    """The nearest first, so that a limit cuts off what matters least."""
    folders = deque([root])
    for _ in range(_MOST_FOLDERS):
        if not folders:
            return
        folder = folders.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            entries = list(listing if folder == root else itertools.islice(listing, _CROWDED))
            if folder != root and (len(entries) == _CROWDED or _MARKERS.intersection(each.name for each in entries)):
                continue
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name in _NOT_SOURCE:
                    continue
                if not entry.is_dir(follow_symlinks=False):
                    yield entry
                elif Path(entry) != runs_dir:
                    folders.append(Path(entry))
