"""Deleting a run or a sweep."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from mlrun.errors import InputError
from mlrun.files import PARTIAL
from mlrun.runs.record import PENDING, pending_path
from mlrun.runs.takeover import take_lock


def size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in () if folder.is_symlink() else os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def remove(folder: Path) -> None:
    """The folder leaves the listing at once and under its lock, so no resume or half-deleted run is left there."""
    if _is_behind_a_link(folder):
        return
    try:
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            hidden = folder.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
            lock = take_lock(folder)
            try:
                folder.rename(hidden)
            finally:
                lock.release()
            shutil.rmtree(hidden)
        if not _is_behind_a_link(pending_path(folder)):
            pending_path(folder).unlink(missing_ok=True)
    except BlockingIOError:
        raise InputError(f"{folder.name} is running. Stop it first, with `mlrun cancel`.") from None
    except OSError as error:
        raise InputError(f"Cannot remove {error.filename or folder}: {error.strerror}.") from error


def _is_behind_a_link(path: Path) -> bool:
    """Whether one of the folders that mlrun keeps beside the runs has been made to lead elsewhere."""
    return path.parent.name in (PENDING, ".slurm") and path.parent.is_symlink()
