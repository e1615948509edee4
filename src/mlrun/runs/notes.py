"""Notes: the warnings that mlrun logs while it launches, resumes or trains a run. run.json keeps them."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator

from mlrun.redaction import redact
from mlrun.runs.writer import RunWriter

# As a warning's `extra`: another process gave it, and that one's run keeps it.
RELAYED = {"relayed": True}
# run.json is written again at every heartbeat, and read by every listing.
MAX_NOTES, MAX_LENGTH = 100, 2000
_OVERFLOW = "There were more notes than a run keeps."

_logger = logging.getLogger("mlrun")
_listeners: list[Callable[[str], None]] = []
_collections: list[list[str]] = []


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "relayed"):
            repeat([record.getMessage()])
        # Python prints a warning only where it finds no handler at all, and this one must not silence that.
        others = _logger.handlers != [self] or (_logger.propagate and logging.root.handlers)
        if not others and logging.lastResort:
            logging.lastResort.handle(record)


_HANDLER = _Handler(logging.WARNING)


@contextlib.contextmanager
def collecting(earlier: Iterable[str] = ()) -> Iterator[list[str]]:
    """The notes of this block, after `earlier`. A run that begins or resumes within it keeps them."""
    notes = list(earlier)

    def add(note: str) -> None:
        if note not in notes and len(notes) <= MAX_NOTES:
            notes.append(note)

    _collections.append(notes)
    try:
        with _listening(add):
            yield notes
    finally:
        _collections.pop()


@contextlib.contextmanager
def keeping(writer: RunWriter) -> Iterator[None]:
    """Adds to the run's record the notes that have been collected so far, and those of this block as they come."""

    def keep(*notes: str) -> None:
        before = writer.record.notes
        # A launcher may set the status of a run that has ended, and a late write would undo that.
        if writer.record.status == "running" and (after := merged(before, notes)) != before:
            writer.update(notes=after)

    keep(*collected())
    with _listening(keep):
        yield


def collected() -> list[str]:
    """The notes of every `collecting` block that is open."""
    return [note for notes in _collections for note in notes]


def repeat(notes: Iterable[str]) -> None:
    """Counts notes as given again without printing them, for a run that shares the work that they came from."""
    for note in notes:
        for listener in list(_listeners):
            listener(note)


def forget() -> None:
    """For a forked process that has runs of its own, and never leaves the blocks that its parent had open."""
    _listeners.clear()
    _collections.clear()


def merged(kept: Iterable[str], new: Iterable[str]) -> list[str]:
    """What a record holds: each note once, without secrets."""
    notes = list(dict.fromkeys([*kept, *map(_as_kept, new)]))
    return notes if len(notes) <= MAX_NOTES else [*notes[:MAX_NOTES], _OVERFLOW]


def _as_kept(note: str) -> str:
    note = redact(note)  # first, since half of a secret would not be recognised
    return note if len(note) <= MAX_LENGTH else note[: MAX_LENGTH - 1] + "…"


@contextlib.contextmanager
def _listening(listener: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(listener)
    _logger.addHandler(_HANDLER)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _logger.removeHandler(_HANDLER)
