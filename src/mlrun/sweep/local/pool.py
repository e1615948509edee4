"""The driver's side of the workers: hands out trials, and replaces a worker that dies."""

import contextlib
import functools
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from mlrun.errors import MlrunError
from mlrun.runs.notes import RELAYED
from mlrun.runs.record import FINISHED
from mlrun.runs.run import set_status
from mlrun.runs.signals import StopRequest
from mlrun.sweep.local.forking import ForkedProcess, can_fork
from mlrun.sweep.local.machine import Share
from mlrun.sweep.local.scheduling import Assignment, Scheduler
from mlrun.sweep.local.worker import serve
from mlrun.sweep.plan import trial_name
from mlrun.sweep.state import SweepState
from mlrun.sweep.trial import Trials

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_READS_A_LOOK = 8  # records for each worker, since reading them takes its core


class _Worker:
    def __init__(self, state: SweepState, share: Share, forked: bool) -> None:
        self.share = share
        self.trials: list[int] = []  # the trials of its assignment that have not ended
        self.at, self.alone = -1, True  # the trial that it is working on, unless as the first of a stack
        self.read_at = 0.0  # when those trials' records were last read
        self.needs_restart = False  # a failure may leave it unusable, as a CUDA error does
        self.pipe, theirs = Pipe()
        self.process = _fork(state, theirs, share) if forked else _spawn(state, theirs, share)
        theirs.close()

    def end(self, seconds: float = 30) -> int:
        """Closing the pipe tells it to save and leave."""
        self.pipe.close()
        deadline = time.monotonic() + seconds
        while (code := self.process.poll()) is None:
            if time.monotonic() >= deadline:
                self.send(signal.SIGKILL)
            time.sleep(0.002)
        return code

    def send(self, number: int) -> None:
        if self.process.poll() is None:  # or its id may be another's by now
            os.kill(self.process.pid, number)


def _fork(state: SweepState, pipe: Connection, share: Share) -> ForkedProcess:
    work = functools.partial(serve, state.folder, pipe, share.threads, state.plan)
    return ForkedProcess(work, pipe.fileno(), state.plan.directory, share)


def _spawn(state: SweepState, pipe: Connection, share: Share) -> subprocess.Popen[bytes]:
    arguments = map(str, (state.folder, pipe.fileno(), share.threads))
    # -P, so that a file such as random.py in the working directory is not taken for the library.
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "mlrun.sweep.local.worker", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[pipe.fileno()],
        cwd=state.plan.directory,
        env=share.environment(),
    )


class Pool:
    def __init__(self, state: SweepState, numbers: Sequence[int], shares: Sequence[Share], stop: StopRequest) -> None:
        self._state, self._trials, self._stop = state, Trials(state), stop
        self._vacant = list(reversed(shares))
        self._forks = not any(share.gpus for share in shares) and can_fork(state.plan)
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []
        self._said: set[str] = set()
        self._deaths: Counter[int] = Counter()  # of workers, while each trial was in a stack
        self._scheduler = Scheduler(state, numbers, len(shares))
        self._show_as("queued", numbers)

    def run(self, show: Callable[[], None]) -> None:
        waiting, stopping = self._scheduler, False
        try:
            while self._busy or self._may_assign():
                while (self._idle or self._vacant) and self._may_assign():
                    self._assign(waiting.pop())
                if self._stop.number and not stopping:
                    stopping = True
                    for worker in self._busy:
                        worker.send(signal.SIGTERM)
                wait([worker.pipe for worker in self._busy], timeout=_LOOK_SECONDS)
                for worker in list(self._busy):
                    self._poll(worker)
                show()
        except KeyboardInterrupt:  # the second one, which does not wait for a save
            for worker in self._busy:
                worker.end(0)
        finally:
            for worker in (*self._idle, *self._busy):
                worker.pipe.close()
            for worker in (*self._idle, *self._busy):
                worker.end()

    def _may_assign(self) -> bool:
        return bool(self._scheduler) and not self._stop.number and not self._state.halted

    def _assign(self, assignment: Assignment) -> None:
        self._trials.point(assignment.trials[0])
        worker = self._idle.pop() if self._idle else _Worker(self._state, self._vacant.pop(), self._forks)
        if worker.process.poll() is not None and worker.at >= 0:  # it died between assignments
            worker.end()
            worker = _Worker(self._state, worker.share, self._forks)
        worker.trials, worker.at, worker.alone = list(assignment.trials), assignment.trials[0], True
        worker.read_at = time.monotonic()
        self._busy.append(worker)
        with contextlib.suppress(OSError):  # `_poll` finds it dead
            worker.pipe.send_bytes(json.dumps(assignment).encode())

    def _poll(self, worker: _Worker) -> None:
        done, dead = False, worker.process.poll() is not None  # a child of its own may keep the pipe open
        try:
            while not done and worker.pipe.poll():
                done = self._handle_message(worker, json.loads(worker.pipe.recv_bytes()))
        except (EOFError, OSError):
            dead = True
        if not done and not dead:
            if time.monotonic() > worker.read_at + _LOOK_SECONDS * max(1, len(worker.trials) / _READS_A_LOOK):
                worker.read_at = time.monotonic()
                self._state.refresh(worker.trials)
            self._show_as("running", worker.trials)
            return
        self._busy.remove(worker)
        if done and not worker.needs_restart:
            self._idle.append(worker)
        else:
            code = worker.end()
            self._vacant.append(worker.share)
            if not done and not self._stop.number:
                self._handle_death(worker, code)
        self._reschedule(worker, worker.trials, singly=False)

    def _handle_message(self, worker: _Worker, message: dict[str, Any]) -> bool:
        """Whether the worker is done with its assignment."""
        if "at" in message:
            worker.at, worker.alone = message["at"], message["alone"]
        elif "ended" in message:
            worker.trials.remove(number := message["ended"])
            if message["error"]:
                self._state.failures[number] = message["error"]
            self._state.refresh([number])
            worker.needs_restart |= bool(message["error"]) and self._state.plan.layout.in_process
        elif "back" in message:
            if message["singly"]:
                self._scheduler.never_stack_like(worker.at)
            self._reschedule(worker, message["back"], message["singly"])
        elif (notice := message.get("notice")) and notice not in self._said:
            self._said.add(notice)
            named = re.match(r"t\d{4} ", notice)
            log.warning("%s", notice if named else f"{trial_name(worker.at)}: {notice}", extra=RELAYED)
        return "done" in message

    def _handle_death(self, worker: _Worker, code: int) -> None:
        """A stack gets a second try. Then its trials go one at a time, which takes less memory and finds the cause."""
        number, state = worker.at, self._state.refresh(worker.trials)
        if worker.alone and number in worker.trials:
            worker.trials.remove(number)
            if state.trials[number].status not in FINISHED:
                state.failures[number] = _cause(code, number)
                with contextlib.suppress(OSError, MlrunError):
                    set_status(state.trial_folder(number), "failed", state.failures[number])
            state.refresh([number])
        elif worker.trials and not worker.alone:
            self._deaths.update(worker.trials)
            again = self._deaths[worker.trials[0]] > 1
            how = "one at a time, so rounding may differ" if again else "from their checkpoints"
            log.warning("The worker of %s's stack %s. Its trials go on %s.", trial_name(number), _death(code), how)
            self._reschedule(worker, worker.trials, singly=again)

    def _reschedule(self, worker: _Worker, numbers: Sequence[int], singly: bool) -> None:
        worker.trials, state = [number for number in worker.trials if number not in numbers], self._state
        left = [number for number in numbers if state.refresh([number]).trials[number].status not in FINISHED]
        if left and not self._stop.number:
            self._scheduler.add(left, singly)
            self._show_as("queued", left)

    def _show_as(self, status: str, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._state.trials[number] = self._state.trials[number]._replace(status=status, error=None)


def _death(code: int) -> str:
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"


def _cause(code: int, number: int) -> str:
    if code == -signal.SIGKILL:
        return "Its worker was killed by SIGKILL, as happens when memory runs out. If so, lower launcher.workers."
    return f"Its worker {_death(code)}. See logs/{trial_name(number)}.log in the sweep's folder."
