"""Standard streams that are closed, full or no longer read."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any


class _Messages(io.FileIO):
    """A reader that goes away, a terminal that hangs up or a full disk must not end a run, whoever prints."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Messages that cannot be written are dropped. A result that cannot be written fails the command."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        # Left closed, its number would go to the next file that is opened, and a print would write into that.
        if getattr(sys, name) is None:
            _discard(descriptor)
            setattr(sys, name, open(descriptor, "w" if descriptor else "r", closefd=False))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's text may not fit the locale
    raw = _Messages(2, "w", closefd=False)
    sys.stderr = io.TextIOWrapper(io.BufferedWriter(raw), sys.stderr.encoding, "backslashreplace", line_buffering=True)
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            print(f"Error: {error.filename or 'Cannot write the result'}: {error.strerror or error}.", file=sys.stderr)
        _discard(1)  # or Python would complain of it again on its way out
        sys.exit(1)


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)
