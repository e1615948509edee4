"""Machine code on disk. It is run as it is found, so only a whole file that no one else could have written is used."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable
from pathlib import Path

import platformdirs

from mlrun.files import open_regular, write_atomically

MOST_FILES = 1000  # of some tens of kilobytes each
_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    return platformdirs.user_cache_path("mlrun") / "compiled"


def cached(description: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives. The `description` must hold all that decides it, the processor included."""
    key = hashlib.sha256(description.encode()).hexdigest()
    path = cache_folder() / key
    with contextlib.suppress(OSError), open_regular(path) as file:
        if _is_private(os.fstat(file.fileno())) and _is_private(path.parent.stat()):
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, code):
                return code
    code = make()
    with contextlib.suppress(OSError):  # without a cache, every run compiles
        _keep(path, _checksum(key, code) + code)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    """With the key, so that a file under another's name is not taken for it."""
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _keep(path: Path, content: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_private(path.parent.stat()):
        return
    write_atomically(path, content)
    path.chmod(0o600)
    files = list(path.parent.iterdir())
    if len(files) > MOST_FILES:
        for oldest in sorted(files, key=os.path.getmtime)[: len(files) // 2]:
            oldest.unlink(missing_ok=True)
