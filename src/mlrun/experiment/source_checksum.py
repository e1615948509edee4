"""A checksum that all folds of one data set share. `compare` needs it, since each has a fingerprint of its own."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path
from typing import Any

from mlrun.data.listing import files_below
from mlrun.errors import InputError
from mlrun.files import open_regular


def source_checksum(data: Any) -> str | None:
    """Of `data.path`, for a run with folds. A folder counts by its files' names and sizes."""
    if not getattr(data, "folds", None) or not getattr(data, "path", None):
        return None
    path = Path(data.path)
    with contextlib.suppress(OSError, InputError):
        if not path.is_dir():
            return _file_checksum(path, path.stat().st_size, path.stat().st_ctime_ns)
        listing = "".join(f"{file.relative_to(path)} {file.stat().st_size}\n" for file in files_below(path))
        return hashlib.sha256(os.fsencode(listing)).hexdigest()
    return None


@functools.lru_cache(4)  # a sweep's worker starts many trials on one file
def _file_checksum(path: Path, size: int, changed: int) -> str:
    with open_regular(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
