"""A script and all that it starts, as one process group that cannot outlive this process.

A process that leaves the group, as by setsid, is found in /proc by a variable that it has inherited. It is spared if
the script ends well, since it may be a server that later trials share.
"""

import contextlib
import os
import secrets
import selectors
import signal
import subprocess
import termios
import time
import tty
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, cast

# It leads the group, and waits on a pipe that closes when this process dies, however that happens. The TERM is for
# launchers such as torchrun, whose workers are in groups of their own. It is told the script's id, since
# a program such as `timeout` makes a new group of that number.
_WATCHDOG = """trap '' HUP INT TERM USR1 USR2; read id; read _
kill -TERM ${id:+-$id} 0; sleep 1
kill -KILL $(grep -lF "$0" /proc/[0-9]*/environ | cut -d/ -f3) ${id:+-$id} 0"""
_LINGERING_SECONDS = 2  # for what the script has left running, such as a logger's uploader, before it is told to stop
_READ_BYTES = 2**18
_ALIVE = 0  # beside the streams 1 and 2: a pipe that every descendant inherits and none writes to


class ProcessGroup:
    def __init__(
        self, words: Sequence[str], directory: Path, environment: Mapping[str, str], grace: float, lock: IO[bytes]
    ) -> None:
        """`grace` is the seconds between a request to stop and SIGKILL. `lock` stays open while the group may live."""
        self.was_stopped = False  # whether it was told to stop before it ended
        self._has_succeeded = False
        self._grace, self._selector = grace, selectors.DefaultSelector()
        self._stop_at = self._kill_at = float("inf")
        self._variable = f"MLRUN_GROUP_{secrets.token_hex(8)}"  # in the name, so that a nested run keeps it too
        self._asked: set[int] = set()  # the processes outside the group that have been told to stop
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as theirs:
            undo.callback(self._selector.close)
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, self._variable],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=lock,
                stderr=subprocess.DEVNULL,
                env={"PATH": environment.get("PATH", os.defpath)},
                process_group=0,
            )
            self._groups = [undo.enter_context(self._watchdog).pid]
            undo.callback(self._kill)
            ends = {}
            for stream, (ours, ends[stream]) in {1: _terminal(), 2: os.pipe(), _ALIVE: os.pipe()}.items():
                undo.callback(os.close, ours)
                theirs.callback(os.close, ends[stream])
                os.set_blocking(ours, False)
                self._selector.register(ours, selectors.EVENT_READ, stream)
            self.process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=ends[1],
                stderr=ends[2],
                pass_fds=[ends[_ALIVE]],
                cwd=directory,
                env={**environment, self._variable: "1"},
                process_group=self._watchdog.pid,
                preexec_fn=_ignore_warnings_of_slurm if "SLURM_JOB_ID" in environment else None,
            )
            self._groups.append(self.process.pid)
            with contextlib.suppress(BrokenPipeError):
                cast(IO[bytes], self._watchdog.stdin).write(b"%d\n" % self.process.pid)
            self._exits = undo.pop_all()

    @property
    def is_running(self) -> bool:
        now, has_exited = time.monotonic(), self.process.poll() is not None
        if has_exited and not self.was_stopped:
            self._has_succeeded = self.process.returncode == 0
            self._stop_at = min(self._stop_at, now + _LINGERING_SECONDS)
        if now >= self._stop_at:
            self._ask_to_stop(signal.SIGTERM)
        if has_exited and self._kill_at < float("inf"):  # until then, a launcher such as torchrun tells its workers
            self._asked |= self._signal_strays(signal.SIGTERM, self._asked)
            if self._has_succeeded and set(self._descendants().values()) == {True}:  # only strays hold the pipes
                return False
        return now < self._kill_at and (not has_exited or bool(self._selector.get_map()))

    def read(self, seconds: float) -> Iterator[tuple[int, bytes]]:
        """What comes within that time, by stream."""
        if not self._selector.get_map():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(seconds)
            return
        for key in sorted((key for key, _ in self._selector.select(seconds)), key=lambda key: key.data):
            chunk, has_ended = _drain(key.fd)
            if chunk and key.data != _ALIVE:
                yield key.data, chunk
            if has_ended:
                self._selector.unregister(key.fd)

    def stop(self, number: int) -> None:
        if not self.was_stopped and self.process.poll() is None:
            self.was_stopped = True
            self._ask_to_stop(number)

    def close(self) -> None:
        """Kills whatever is left, but for the strays of a script that ended well."""
        self._exits.close()
        self.process.wait()

    def _ask_to_stop(self, number: int) -> None:
        if self._kill_at == float("inf"):
            self._kill_at = time.monotonic() + self._grace
            self._signal(number)
            self._signal(signal.SIGCONT)

    def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        killed: set[int] = set()
        while more := self._signal_strays(signal.SIGKILL, killed):  # one may have started another meanwhile
            killed |= more

    def _signal_strays(self, number: int, spared: set[int]) -> set[int]:
        """Signals the processes that have left the group, and returns their ids."""
        if self._has_succeeded:
            return set()
        strays = {pid for pid, has_left in self._descendants().items() if has_left} - spared
        for pid in strays:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        return strays

    def _descendants(self) -> dict[int, bool]:
        """By id, whether each has left the group."""
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it has ended, or is another user's
                if self._variable.encode() in (path / "environ").read_bytes():
                    found[int(path.name)] = os.getpgid(int(path.name)) not in self._groups
        return found

    def _signal(self, number: int) -> None:
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)


def _terminal() -> tuple[int, int]:
    """For stdout, which most programs would hold back in blocks if it were a pipe."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    size = termios.tcgetwinsize(2) if os.isatty(2) else (0, 0)
    termios.tcsetwinsize(theirs, size if all(size) else (50, 200))
    return ours, theirs


def _drain(descriptor: int) -> tuple[bytes, bool]:
    """What is waiting, and whether the last writer has gone."""
    chunk = bytearray()
    while len(chunk) < _READ_BYTES:
        try:
            part = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            break
        except OSError:  # which is how a terminal ends
            part = b""
        if not part:
            return bytes(chunk), True
        chunk += part
    return bytes(chunk), False


def _ignore_warnings_of_slurm() -> None:
    """Slurm sends these to every process of a job. They would kill a script before it is told to save and stop."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
