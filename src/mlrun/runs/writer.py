"""A run folder that this process holds and writes."""

import contextlib
import json
import math
import os
import secrets
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from mlrun.errors import InputError, RunError
from mlrun.files import PARTIAL, remove_partial_files, to_json, write_atomically, write_json
from mlrun.runs.heartbeat import HEARTBEAT
from mlrun.runs.lock import Lock, is_locked
from mlrun.runs.record import HEARTBEAT_SECONDS, LOST_AFTER_SECONDS, RunRecord, pending_path, read_record
from mlrun.runs.run import Run
from mlrun.runs.takeover import take_lock

JOBS = ".slurm"  # beside the runs, for every launcher: the name is part of the stored format
_STOP = ".stop"


def new_id(letter: str = "r") -> str:
    """The time in UTC to the millisecond, then random characters."""
    now = datetime.now(UTC)
    return f"{letter}{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(2)}"


def is_vacant(folder: Path) -> bool:
    return not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir()))


def require_vacant(folder: Path, kind: str) -> None:
    if not is_vacant(folder):
        raise InputError(f"run_id: {folder} already exists and is no {kind}. Choose another run_id.")


def write_files(folder: Path, files: Mapping[str, bytes | Path]) -> None:
    """A file that is given by its path is one that never changes, so it is shared where the file system can."""
    for parent in set(map(os.path.dirname, files)):
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, Path):
            with contextlib.suppress(OSError):
                os.link(content, os.path.join(folder, name))
                continue
        write_atomically(folder / name, content.read_bytes() if isinstance(content, Path) else content)


def is_code_copy(folder: Path) -> bool:
    """Whether it is the code that a run, a sweep or a job has kept."""
    return folder.name == "code" and (folder.with_name("run.json").is_file() or folder.parent.parent.name == JOBS)


def ask_to_stop(run: Run) -> None:
    """Through the folder, which reaches a process on any host and can never reach the wrong one."""
    write_atomically(run.dir / _STOP, run.record.owner.encode())


class RunWriter:
    def __init__(self, folder: Path, lock: Lock, record: RunRecord) -> None:
        self.folder, self.record, self._lock = folder, record, lock
        self.on_stop: Callable[[], None] = _terminate  # called from another thread, by `mlrun cancel`
        self._writing = threading.RLock()
        self._stamped = self._closed = self._signing = False
        self._write_at = math.inf  # when run.json is next due, by the monotonic clock

    @classmethod
    def create(cls, folder: Path, named: bool, facts: Mapping[str, Any], files: Mapping[str, bytes | Path]) -> Self:
        """The folder appears whole and already locked, or not at all. Unless `named`, it may get another id."""
        parent = folder.parent
        staging = parent / f".{secrets.token_hex(8)}{PARTIAL}"
        record = RunRecord.new(**facts)
        try:
            saves = not record.is_sweep and record.checkpointed
            (staging / "checkpoints" if saves else staging).mkdir(parents=True)
            writer = cls(staging, Lock(staging), record)
            write_files(staging, files)
            writer._stamp()
            writer.folder = _publish(staging, folder, named)
        except OSError as error:
            raise InputError(f"Cannot create a run in {parent}: {error.strerror}. Set runs_dir elsewhere.") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return writer

    @classmethod
    def reopen(cls, folder: Path, sweep: bool = False) -> Self:
        """Takes an existing run, unless it is live. Nothing in it changes before `claim`."""
        record = read_record(folder)
        if record.is_sweep != sweep:
            raise InputError(f"{folder} is {'a run' if sweep else 'a sweep'} already. Choose another run_id.")
        try:
            can_tell = record.host == socket.gethostname() and is_locked(folder) is not None
            lock = take_lock(folder)
        except BlockingIOError:
            raise InputError(
                f"{folder.name} is still running (process {record.pid} on {record.host}). Stop it first."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Copy it to where you can.") from error
        record = read_record(folder)
        if record.status == "running" and not can_tell and record.has_recent_heartbeat:
            lock.release()
            raise InputError(
                f"{folder.name} is still running on {record.host}. Stop it first; if that host has died, the run "
                f"can be resumed {LOST_AFTER_SECONDS} seconds after its last heartbeat."
            )
        writer = cls(folder, lock, record)
        writer._signing = True  # until `claim`, since loading the data may take long
        lock.unsign()
        lock.sign()
        HEARTBEAT.add(writer._beat)
        return writer

    def claim(self, **facts: Any) -> None:
        """Marks the run as running in this process, and keeps saying so until `close`."""
        if facts or not self._stamped:
            self._stamp(**facts)
        self._stop_signing()
        remove_partial_files(self.folder)
        (self.folder / "traceback.txt").unlink(missing_ok=True)
        pending_path(self.folder).unlink(missing_ok=True)
        HEARTBEAT.add(self._beat)

    def update(self, **facts: Any) -> None:
        """For those who watch: run.json follows with the next heartbeat, since a resume goes by the checkpoints."""
        with self._writing:
            self.record = self.record.updated(**facts)
            self._write_at = -math.inf

    def finish(self, **facts: Any) -> Run:
        """Records how the run ended. If even that cannot be written, the folder shows as lost."""
        try:
            self._write(**facts)
        except (OSError, RunError) as error:
            if facts["status"] == "completed":
                cause = f"{error.strerror}. Mend that and resume." if isinstance(error, OSError) else error
                self.record = self.record.updated(status="failed", error=f"Cannot finish {self.folder}: {cause}")
            else:
                self.record = self.record.updated(**facts)
        self._write_at = math.inf  # a launcher may now set the run's status, and a heartbeat would undo that
        return Run(self.folder, self.record.status, RunRecord.of(json.loads(to_json(self.record.document()))))

    def require_ownership(self) -> None:
        """A process that was frozen for long may find that another host has resumed its run."""
        try:
            owner = read_record(self.folder).owner
        except InputError as error:
            raise RunError(f"The run's folder was moved or damaged while it ran. {error}") from error
        if owner != self.record.owner:
            raise RunError(f"Another process has taken over {self.folder.name}, so this one has stopped.")

    def close(self) -> None:
        HEARTBEAT.remove(self._beat)
        self._stop_signing()
        with self._writing:
            try:
                self._write_if_due()
            finally:
                self._closed = True
                self._lock.release()

    def _stop_signing(self) -> None:
        with self._writing:
            if self._signing:
                self._signing = False
                self._lock.unsign()

    def _stamp(self, **facts: Any) -> None:
        self.record = self.record.updated(**facts, status="running", error=None, signal=None, heartbeat=time.time())
        self.record = self.record.updated(host=socket.gethostname(), pid=os.getpid(), owner=secrets.token_hex(8))
        write_json(self.folder / "run.json", self.record.document())
        self._stamped, self._write_at = True, time.monotonic() + HEARTBEAT_SECONDS

    def _write(self, **facts: Any) -> None:
        with self._writing:
            self._write_at = time.monotonic() + HEARTBEAT_SECONDS
            self.require_ownership()
            self.record = self.record.updated(**facts, heartbeat=time.time())
            write_json(self.folder / "run.json", self.record.document())

    def _write_if_due(self) -> None:
        if time.monotonic() >= self._write_at and not self._closed:
            with contextlib.suppress(OSError, RunError):  # the next save meets the same trouble and reports it
                self._write()

    def _beat(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            if self._signing:
                self._lock.sign()
                return
            self._write_if_due()
            if not self._closed and (self.folder / _STOP).read_text(errors="replace") == self.record.owner:
                self.on_stop()
                (self.folder / _STOP).unlink()


def _terminate() -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def _publish(staging: Path, folder: Path, named: bool) -> Path:
    # The user's code may already have written to ${run:dir}.
    if folder.is_dir() and not (folder / "run.json").exists():
        for path in list(folder.iterdir()):
            if not (staging / path.name).exists():
                path.rename(staging / path.name)
    while True:
        try:
            return staging.rename(folder)  # fails where a run already has the name
        except OSError:
            if not folder.exists():
                raise
            if named:
                raise InputError(f"Another process has just begun {folder.name}. Choose another run_id.") from None
            folder = folder.with_name(new_id())
