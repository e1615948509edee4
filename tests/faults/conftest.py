import contextlib
import os
import signal

import pytest

pytest.register_assert_rewrite("faults.harness")

from faults.harness import descendants, write_project  # noqa: E402


@pytest.fixture(autouse=True)
def small(project, monkeypatch):
    """A project with `conf=small.yaml`."""
    write_project()
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only a power cut needs it, and it is slow
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    yield
    signal.signal(signal.SIGINT, before)
    for pid in descendants():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
