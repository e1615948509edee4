"""One background thread that keeps the heartbeat of every run that this process holds, however many they are."""

import os
import threading
import time
from collections.abc import Callable

SECONDS = 0.5


class _Heartbeat:
    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._beats: set[Callable[[], None]] = set()
        self._thread: threading.Thread | None = None

    def add(self, beat: Callable[[], None]) -> None:
        """Calls `beat` every `SECONDS`, or as soon after as it can, until it is removed."""
        with self._guard:
            self._beats.add(beat)
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
                self._thread.start()

    def remove(self, beat: Callable[[], None]) -> None:
        """One last call may already be on its way."""
        with self._guard:
            self._beats.discard(beat)

    def _run(self) -> None:
        while True:
            time.sleep(SECONDS)
            with self._guard:
                beats = list(self._beats)
                if not beats:
                    self._thread = None
                    return
            for beat in beats:
                beat()


HEARTBEAT = _Heartbeat()
os.register_at_fork(after_in_child=lambda: _Heartbeat.__init__(HEARTBEAT))  # a child holds none of its parent's runs
