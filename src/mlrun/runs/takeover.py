"""Taking the lock of an existing run, even where a network file system still holds it for a host that has died."""

import contextlib
import socket
import time
from pathlib import Path

from mlrun.errors import InputError
from mlrun.files import read_regular
from mlrun.runs.lock import NAME, Lock
from mlrun.runs.record import HEARTBEAT_SECONDS, LOST_AFTER_SECONDS, read_record

_WATCH_SECONDS = HEARTBEAT_SECONDS + 2.0


def take_lock(folder: Path) -> Lock:
    """Raises BlockingIOError if a live process holds the folder."""
    try:
        return Lock(folder)
    except BlockingIOError:
        silence = _silence(folder)
        if silence is None:
            raise
        # A live host whose clock is wrong seems silent too, but its heartbeat moves.
        time.sleep(_WATCH_SECONDS)
        if _silence(folder) != silence:
            raise
    (folder / NAME).unlink(missing_ok=True)  # the dead host keeps its lock on a file with no name
    lock = Lock(folder)
    time.sleep(0.5)  # of two processes that did this at once, the later one's file stays
    if not lock.is_in_place():
        lock.release()
        raise BlockingIOError
    return lock


def _silence(folder: Path) -> tuple[float, int, float] | None:
    """The last signs of life of the lock's holder, if it is on another host and they are old."""
    with contextlib.suppress(OSError, InputError):
        record, file = read_record(folder), (folder / NAME).stat()
        signer = read_regular(folder / NAME).decode(errors="replace")
        beats = record.status == "running" and record.has_recent_heartbeat
        signs = signer and abs(time.time() - file.st_mtime) < LOST_AFTER_SECONDS
        if (signer or record.host) != socket.gethostname() and not beats and not signs:
            return record.heartbeat, file.st_ino, file.st_mtime
    return None
