"""The driver's side of the workers: hands out trials, and replaces a worker that dies."""

import contextlib
import json
import logging
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe, wait

from mlrun.errors import MlrunError
from mlrun.experiment.signals import StopRequest
from mlrun.runs.marks import mark
from mlrun.sweep.ledger import FINISHED, Ledger
from mlrun.sweep.local.machine import Share
from mlrun.sweep.plan import trial_name
from mlrun.sweep.trial import Trials

log = logging.getLogger(__name__)


class _Worker:
    def __init__(self, ledger: Ledger, share: Share) -> None:
        self.share, self.number = share, -1
        self.pipe, theirs = Pipe()
        arguments = map(str, (ledger.folder, theirs.fileno(), share.threads))
        # -P, so that a file such as random.py in the working directory is not taken for the library.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "mlrun.sweep.local.worker", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            cwd=ledger.plan.directory,
            env=share.environment(),
        )
        theirs.close()

    def end(self, seconds: float = 30) -> int:
        """Closing the pipe tells it to save and leave."""
        self.pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.kill()
        return self.process.wait()


class Pool:
    def __init__(self, ledger: Ledger, shares: Sequence[Share], stop: StopRequest) -> None:
        self._ledger, self._trials, self._stop = ledger, Trials(ledger), stop
        self._vacant = list(reversed(shares))
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []
        self._said: set[str] = set()

    def run(self, numbers: Sequence[int], show: Callable[[], None]) -> None:
        waiting, stopping = deque(numbers), False
        for number in numbers:
            self._ledger.trials[number] = self._ledger.trials[number]._replace(status="queued", error=None)
        try:
            while self._busy or (waiting and not self._stop.number):
                while waiting and (self._idle or self._vacant) and not self._stop.number:
                    self._hand_out(waiting.popleft())
                if self._stop.number and not stopping:
                    stopping = True
                    for worker in self._busy:
                        worker.process.terminate()
                wait([worker.pipe for worker in self._busy], timeout=0.5)
                for worker in list(self._busy):
                    self._hear(worker)
                show()
        except KeyboardInterrupt:  # the second one, which does not wait for a save
            for worker in self._busy:
                worker.end(0)
        finally:
            for worker in (*self._idle, *self._busy):
                worker.pipe.close()
            for worker in (*self._idle, *self._busy):
                worker.end()

    def _hand_out(self, number: int) -> None:
        self._trials.point(number)
        worker = self._idle.pop() if self._idle else _Worker(self._ledger, self._vacant.pop())
        if worker.process.poll() is not None and worker.number >= 0:  # it died between trials
            worker.end()
            worker = _Worker(self._ledger, worker.share)
        worker.number = number
        self._busy.append(worker)
        with contextlib.suppress(OSError):  # `_hear` finds it dead
            worker.pipe.send_bytes(str(number).encode())

    def _hear(self, worker: _Worker) -> None:
        ledger, number = self._ledger, worker.number
        done, dead = False, worker.process.poll() is not None  # a child of its own may keep the pipe open
        try:
            while not done and worker.pipe.poll():
                notice = json.loads(worker.pipe.recv_bytes()).get("notice")
                done = notice is None
                if notice and notice not in self._said:
                    self._said.add(notice)
                    log.warning("%s: %s", trial_name(number), notice)
        except (EOFError, OSError):
            dead = True
        trial = ledger.refresh([number]).trials[number]
        if not done and not dead:
            ledger.trials[number] = trial._replace(status="running", error=None)
            return
        self._busy.remove(worker)
        if done and trial.status != "failed":
            self._idle.append(worker)
            return
        # A failure may have left the process unfit for the next trial, as a CUDA error does.
        code = worker.end()
        self._vacant.append(worker.share)
        if not done and ledger.run(number).status not in FINISHED and not self._stop.number:
            with contextlib.suppress(OSError, MlrunError):
                mark(ledger.trial_folder(number), "failed", _cause(code, number))
        ledger.refresh([number])


def _cause(code: int, number: int) -> str:
    if code == -signal.SIGKILL:
        return "Its worker was killed by SIGKILL, as happens when memory runs out. If so, lower launcher.workers."
    how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    return f"Its worker {how}. See logs/{trial_name(number)}.log in the sweep's folder."
