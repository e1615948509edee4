"""Failures that are explained to the user in a sentence or two, without a traceback."""

import contextlib
import re
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlrun.redaction import redact

_PACKAGE = f"{Path(__file__).parent}/"
_ENDLESS_WORD = re.compile(r"(\S{60})\S{340,}")
SMALLER_STATE = "Freeze some of it, or on torch divide it among more devices or nodes with engine.shard=true."
_LESS_MEMORY = (
    "Lower trainer.microbatch_size, or on torch set engine.activation_checkpointing=true. "
    f"Is the model itself too large? {SMALLER_STATE}"
)


class MlrunError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = 1


class InputError(MlrunError):
    """A config, file or argument cannot be used."""

    exit_status = 2

    def __str__(self) -> str:
        text = super().__str__()
        # Redacted first, since a secret that has been cut short would no longer be recognised.
        return _ENDLESS_WORD.sub(r"\1...", redact(text)) if _ENDLESS_WORD.search(text) else text


class RunError(MlrunError):
    """A run began and could not go on."""


def suggest(word: object, known: Iterable[str], noun: str = "choices") -> str:
    """Names the nearest known word, or all of them when none is near."""
    import difflib

    words = sorted(known)
    lowered = {each.lower(): each for each in words}
    nearest = difflib.get_close_matches(str(word).lower()[:100], lowered, n=1)
    if nearest:
        return f"Did you mean '{lowered[nearest[0]]}'?"
    return f"The {noun} are: {', '.join(words)}." if words else f"There are no {noun}."


def explain(error: BaseException) -> str:
    """The error in one line, with the innermost line of the user's own code that led to it."""
    text = str(error) if isinstance(error, MlrunError) else _out_of_memory(error) or f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(frame.filename):
            return redact(f"{text}\n  at {frame.filename}, line {frame.lineno}: {frame.line}")
    return redact(text)


def _out_of_memory(error: BaseException) -> str | None:
    """Torch has no class for this on a CPU or on MPS, and on CUDA it adds a paragraph about its allocator."""
    text = str(error)
    on_gpu = isinstance(error, RuntimeError) and re.search(r"(CUDA|CUDA error:|MPS backend) out of memory", text)
    if not (on_gpu or isinstance(error, MemoryError) or "DefaultCPUAllocator: " in text):
        return None
    size = re.search(r"allocate ([\d.]+ \w+)", text)
    asked = f" when {size[1]} more were asked for" if size else ""
    return f"{'The GPU' if on_gpu else 'This machine'} ran out of memory{asked}. {_LESS_MEMORY}"


def trace() -> str:
    """The traceback of the error that is being handled, fit to be recorded."""
    return redact(traceback.format_exc())


def is_users_file(path: str) -> bool:
    import sysconfig

    libraries = (_PACKAGE, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "scripts")))
    return path.endswith(".py") and not path.startswith(libraries) and "site-packages" not in path


@contextlib.contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Reports whatever the user's code raises before a run begins as bad input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{doing}: {explain(error)}") from error
