"""Where a command's output goes, and how its errors end it."""

import contextlib
import gc
import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.text import Text

from mlrun.errors import MlrunError
from mlrun.files import to_json
from mlrun.outputs.writing import score_text
from mlrun.runs import notes

messages = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
results = Console(highlight=False, markup=False, emoji=False)
_COLOURS = {"completed": "green", "running": "cyan", "failed": "red", "lost": "red", "interrupted": "yellow"}
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(value: object, style: str = "") -> Text:
    """A user's text as text: no markup is read in it, and no control character reaches the terminal."""
    return Text(_CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(value)), style)


def labelled(label: object, value: object) -> Text:
    return Text.assemble(plain(label, "bold"), plain(value))


def say(text: object, style: str = "") -> None:
    if messages.is_terminal:
        messages.print(plain(text, style))
    else:  # Rich takes a fifth of a short epoch to lay out its line
        print(plain(text).plain, file=messages.file, flush=True)


def say_facts(facts: Mapping[str, str], console: Console = messages) -> None:
    width = max(map(len, facts), default=0)
    for name, fact in facts.items():
        console.print(labelled(f"{name:<{width}}  ", fact), soft_wrap=True)


def say_left_running(folder: str) -> None:
    say("It goes on without this command.")
    commands = {"look": "show", "wait": "resume", "stop": "cancel"}
    say_facts({name: f"mlrun {command} {shlex.quote(folder)}" for name, command in commands.items()})


def status_text(status: str) -> Text:
    return plain(status, _COLOURS.get(status, ""))


def number(value: object) -> str:
    return score_text(value) if isinstance(value, int | float) else "-" if value is None else str(value)


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def print_json(document: Any) -> None:
    """An iterator is printed as a list, an item at a time, so that a large sweep is never whole in memory."""
    sys.stdout.writelines(_json_pieces(document, ""))
    print()


def _json_pieces(value: Any, margin: str) -> Iterator[str]:
    if isinstance(value, Iterator):
        brackets, entries = "[]", (("", item) for item in value)
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        brackets, entries = "{}", ((f"{to_json(key)}: ", item) for key, item in value.items())
    else:
        yield to_json(value, indent=2).replace("\n", f"\n{margin}")
        return
    yield brackets[0]
    for index, (label, item) in enumerate(entries):
        yield f"{',' if index else ''}\n{margin}  {label}"
        yield from _json_pieces(item, f"{margin}  ")
    yield f"\n{margin}{brackets[1]}"


class _Notices(logging.Handler):
    """Prints the log. A warning is printed once, although a sweep may meet its cause for each trial."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            say(message)
        elif message not in self._warned:
            self._warned.add(message)
            say(f"Note: {message}", "yellow")


@contextlib.contextmanager
def reporting(as_json: bool = False) -> Iterator[list[str]]:
    """Shows notes as they come and collects them, and turns an error into its message and exit status."""
    if not gc.isenabled():  # `main` turned it off for the imports
        gc.freeze()
        gc.enable()
    logger, handler = logging.getLogger("mlrun"), _Notices()
    level, propagates = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with notes.collecting() as given:
            yield given
    except MlrunError as error:
        say(f"Error: {error}", "red")
        if as_json:
            print_json({"error": str(error)})
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps whatever the user's code prints, from Python or from C, out of the command's result."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
