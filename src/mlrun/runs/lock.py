"""One writer to a run folder.

On one host the kernel's lock decides, and it goes with its process however that ends. Such locks cannot be trusted
across a network file system, so another host goes by the heartbeat in run.json. Until a holder has put its own there,
it signs the lock's file with its host's name.
"""

import contextlib
import fcntl
import os
import resource
import socket
import time
import weakref
from pathlib import Path

from mlrun.files import open_regular

NAME = ".lock"


class Lock:
    def __init__(self, folder: Path) -> None:
        """Raises BlockingIOError if another process holds the folder."""
        _make_room(len(_HELD) + 1)
        self._path = folder / NAME
        self._file = open_regular(self._path, "ab")
        _HELD.add(self)
        # `is_locked` holds the lock for an instant, which must not turn a writer away.
        for attempts_left in reversed(range(10)):
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if not attempts_left:
                    self.release()
                    raise
                time.sleep(0.03)
            except OSError:  # a file system without locks; the heartbeat still guards the run
                return

    def sign(self) -> None:
        """Shows other hosts that the holder is alive."""
        with contextlib.suppress(OSError):  # a full disk is reported by the first save
            if not os.fstat(self._file.fileno()).st_size:
                os.write(self._file.fileno(), socket.gethostname().encode())
            os.utime(self._file.fileno())

    def unsign(self) -> None:
        with contextlib.suppress(OSError):
            self._file.truncate(0)

    def is_in_place(self) -> bool:
        """Whether no other process has put a new file in the place of the one that is locked."""
        try:
            return os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
        except OSError:
            return False

    def release(self) -> None:
        _HELD.discard(self)
        self._file.close()


def is_locked(folder: Path, name: str = NAME) -> bool | None:
    """None where the file system cannot say."""
    try:
        with open_regular(folder / name) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def _make_room(runs: int) -> None:
    """Each open run holds a few files, and a process may start with a limit as low as 256."""
    wanted, (soft, hard) = 128 + 4 * runs, resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _drop_inherited() -> None:
    """A forked worker that outlived its parent would otherwise keep the run locked."""
    for lock in list(_HELD):
        lock.release()


_HELD: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_drop_inherited)
