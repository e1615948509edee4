"""The worker as the host sees it: a process that is started, asked, and never left behind."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import platformdirs

from mlrun.engines.popxl.channel import receive, send
from mlrun.errors import RunError
from mlrun.graph import Arrays

_BOOTSTRAP = Path(__file__).with_name("worker") / "bootstrap.py"
# The SDK's script sets library paths as well as PYTHONPATH, so it must run before the interpreter starts.
_ENABLE = 'script=$1; shift; command=("$@"); set --; source "$script" && exec "${command[@]}"'
# Its input ends when the host dies, however that happens. A thread in the worker could not do this job while the
# compiler holds the GIL.
_WATCHDOG = 'trap "" INT TERM HUP USR1 USR2; read line; kill -s KILL -- "-$0"'
_SECONDS_TO_DETACH = 10


class Launch(NamedTuple):
    python: str
    sdk: str | None
    device: str
    threads: int
    timeout_s: float


class WorkerError(RunError):
    def __init__(self, doing: str, cause: str) -> None:
        super().__init__(f"The popxl worker failed while {doing}: {cause}")
        self.cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return RunError, (str(self),)


class Worker:
    def __init__(self, process: subprocess.Popen[bytes], channel: socket.socket, output: IO[bytes]) -> None:
        self._process, self._channel, self._output = process, channel, output
        self.idle = True
        self.ask("starting", None)

    def ask(
        self, doing: str, request: Mapping[str, Any] | None, arrays: Arrays | None = None
    ) -> tuple[dict[str, Any], Arrays]:
        """The worker's first message answers no request."""
        if not self.idle:  # its next reply would answer an earlier request
            raise WorkerError(doing, "an earlier request was cut short.")
        self.idle = False
        try:
            if request is not None:
                send(self._channel, request, arrays)
            reply, results = receive(self._channel)
        except TimeoutError:
            waited = f"it gave no answer for {self._channel.gettimeout():g} s, and was stopped."
            raise WorkerError(doing, f"{waited} If it needs longer, raise engine.timeout_s.{self._said()}") from None
        except (EOFError, ConnectionError):
            raise WorkerError(doing, f"{self._ending()}{self._said()}") from None
        self.idle = True
        if "error" in reply:
            error = WorkerError(doing, _printable(reply["error"].strip()[:2000]))
            error.add_note(f"In the worker:\n{reply['traceback']}")
            raise error
        return reply, results

    def _ending(self) -> str:
        try:
            status = self._process.wait(_SECONDS_TO_DETACH)
        except subprocess.TimeoutExpired:
            return "it closed its connection."
        if status >= 0:
            return f"it exited with status {status}."
        hint = " The machine may have run out of memory." * (-status == signal.SIGKILL)
        return f"it was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"

    def _said(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), 2000, max(0, size - 2000)).decode(errors="replace")
        lines = [_printable(line) for line in tail.splitlines() if line.strip()][-8:]
        return "\n  ".join([" Its last output:", *lines]) if lines else ""


@contextlib.contextmanager
def running_worker(launch: Launch) -> Iterator[Worker]:
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(tempfile.TemporaryFile())
        channel, far_end = map(stack.enter_context, socket.socketpair())
        channel.settimeout(launch.timeout_s)
        process = _start(launch, far_end.fileno(), output)
        stack.callback(_kill_group, process)
        far_end.close()
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.enter_context(watchdog)
        stack.callback(watchdog.kill)
        worker = Worker(process, channel, output)
        try:
            yield worker
        finally:
            if worker.idle:  # hanging up lets it detach from its IPUs in good order
                channel.shutdown(socket.SHUT_WR)
                channel.settimeout(_SECONDS_TO_DETACH)
                with contextlib.suppress(OSError):
                    channel.recv(1)


def _start(launch: Launch, descriptor: int, output: IO[bytes]) -> subprocess.Popen[bytes]:
    command = [launch.python, "-u", str(_BOOTSTRAP), str(descriptor), launch.device]
    if launch.sdk:
        command = ["bash", "-c", _ENABLE, "bash", os.path.join(launch.sdk, "enable"), *command]
    try:
        # In a session of its own, Ctrl-C does not reach it, and whatever it starts can be stopped with it.
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[descriptor],
            env=_environment(launch),
            start_new_session=True,
        )
    except OSError as error:
        raise WorkerError("starting", f"cannot run {command[0]}: {error.strerror}.") from error


def _environment(launch: Launch) -> dict[str, str]:
    environment = dict(os.environ)
    if launch.python != sys.executable:
        # An SDK enabled in the user's shell is on PYTHONPATH, and must stay. The host's libraries must not.
        entries = environment.pop("PYTHONPATH", "").split(os.pathsep)
        kept = [entry for entry in entries if entry and not Path(entry, "numpy").exists()]
        environment.pop("PYTHONHOME", None)
        if kept and not launch.sdk:
            environment["PYTHONPATH"] = os.pathsep.join(kept)
    if launch.sdk:
        environment.pop("POPLAR_SDK_ENABLED", None)  # or the script refuses to run
    if launch.device != "sim":
        environment.setdefault("POPXL_CACHE_DIR", str(platformdirs.user_cache_path("mlrun") / "popxl"))
    return environment | dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(launch.threads))


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)
