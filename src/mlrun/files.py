"""Writing files so that a reader, or a crash, sees the old content or the new and nothing between."""

import contextlib
import errno
import json
import math
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

PARTIAL = ".partial"
Result = TypeVar("Result")


def partial_path(path: Path) -> Path:
    """A new name for what is to become `path`. It is beside it, as a rename is atomic only within one file system."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block has ended without an error."""
    partial = partial_path(path)
    try:
        with partial.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def copy_atomically(source: Path, target: Path) -> None:
    with open_regular(source) as content, replacing(target) as file:
        shutil.copyfileobj(content, file)


def link_atomically(source: Path, target: Path) -> None:
    """For a file that is never changed in place. Where there can be no hard link, it is copied."""
    partial = partial_path(target)
    try:
        os.link(source, partial)
    except OSError:
        copy_atomically(source, target)
    else:
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Makes what any process of this host has written to the file outlast a power cut."""
    with open_regular(path) as file:
        os.fsync(file.fileno())


def remove_partial_files(folder: Path) -> None:
    """Those of a writer that was killed. A folder stays: it may be a trial that another process is creating."""
    for path in folder.glob(f".*{PARTIAL}"):
        if not path.is_dir():
            path.unlink(missing_ok=True)


def open_regular(path: Path, mode: str = "rb") -> IO[bytes]:
    """For a file in a folder that may be someone else's, where a pipe or a device would hang whoever opens it."""
    # A link is never written through, since it may lead out of the folder.
    flags = os.O_NONBLOCK | (0 if mode == "rb" else os.O_NOFOLLOW)
    file = open(path, mode, opener=lambda name, usual: os.open(name, usual | flags, 0o666))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    return file


def read_regular(path: Path) -> bytes:
    def read() -> bytes:
        with open_regular(path) as file:
            return file.read()

    return again_if_stale(read)


def same_bytes(one: Path, other: Path) -> bool:
    """False if either cannot be read."""
    try:
        return one.read_bytes() == other.read_bytes()
    except OSError:
        return False


def is_file(path: Path) -> bool:
    """As `os.path.isfile`, which would take a stale handle for a missing file."""
    try:
        return stat.S_ISREG(again_if_stale(path.stat).st_mode)
    except (OSError, ValueError):
        return False


def again_if_stale(read: Callable[[], Result]) -> Result:
    """NFS answers ESTALE for a file that another host has just replaced. Opening it again finds the new one."""
    for pause in (0, 0.05, 0.2, 0.5, 1):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return read()


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, document: Any) -> None:
    write_atomically(path, (to_json(document, indent=2) + "\n").encode())


def create_json(path: Path, document: Any) -> None:
    """Leaves a file that is there already. A link is atomic on NFS too, and leaves no lock to go stale."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    write_json(draft, document)
    try:
        os.link(draft, path)
    except OSError:
        if not path.exists():  # a file system without links
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def to_json(document: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity, which it cannot hold, become null."""
    return json.dumps(_finite(document), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
