"""Signals that ask a run to save and stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class StopRequest:
    number: int | None = None  # of the first signal
    on_signal: Callable[[], None] | None = None
    _received_at: float = 0.0

    def calls(self, interrupt: Callable[[], None]) -> None:
        """At each signal from now on, and at once if one has come already."""
        self.on_signal = interrupt
        if self.number:
            interrupt()

    def receive(self, number: int, frame: FrameType | None) -> None:
        if self.number is None:
            self.number, self._received_at = number, time.monotonic()
        # A second Ctrl-C does not wait for the step. One that follows at once is only a wrapper passing the first on.
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 0.5:
            raise KeyboardInterrupt
        if self.on_signal:
            self.on_signal()


@contextlib.contextmanager
def catching_signals() -> Iterator[StopRequest]:
    request, before = StopRequest(), {}
    if threading.current_thread() is threading.main_thread():
        for number in STOPPING:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                before[number] = signal.signal(number, request.receive)
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
