"""`key=value` arguments, read by Hydra's parser. What it refuses may be a path or a name, and is taken literally."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlrun.config.files import MAX_DEPTH
from mlrun.config.interpolation import escape
from mlrun.errors import InputError
from mlrun.redaction import redact_secrets
from mlrun.settings import Origin

MAX_LENGTH = 20_000


@dataclass(frozen=True)
class Override:
    key: str
    value: Any  # with `remove`, what the key must hold, unless this is None
    origin: Origin
    remove: bool = False
    typed: str = ""  # the whole argument, if it came from a command line


def parse_overrides(arguments: Sequence[str | Override]) -> list[Override]:
    """What follows `--` is `command.run`, word for word."""
    settings = list(itertools.takewhile(lambda each: each != "--", arguments))
    overrides = [parse_override(each) if isinstance(each, str) else each for each in settings]
    if len(settings) == len(arguments):
        return overrides
    words = [redact_secrets(escape(str(each))) for each in arguments[len(settings) + 1 :]]
    if not words:
        raise InputError("Nothing follows --. Put the command there, as in: -- python train.py --lr {lr}")
    is_quoted = len(words) == 1 and " " in words[0] and not os.path.exists(words[0])
    return [*overrides, Override("command.run", words[0] if is_quoted else words, Origin())]


def parse_override(argument: str) -> Override:
    key, equals, text = argument.partition("=")
    text = redact_secrets(text)  # which a shell has put in place of $TOKEN
    argument = key + equals + text
    name = key.lstrip("+~")
    if key.startswith("~") and not equals:
        return Override(name, None, Origin(), remove=True, typed=argument)
    if not equals or not re.fullmatch(r"[\w/@-]+(\.[\w-]+)*", name) or name.startswith("-") or "~" in key[1:]:
        raise InputError(f"'{argument[:80]}' is not a setting. Write key=value with no spaces, as in seed=1.")
    if len(text) > MAX_LENGTH:
        raise InputError(f"{name} is longer than {MAX_LENGTH:,} characters. Put it in a config file.")
    if _depth(text) > MAX_DEPTH:
        raise InputError(f"{name} is nested more than {MAX_DEPTH} deep. Flatten it.")
    try:
        value, several = _read(text)
    except ValueError as error:
        raise InputError(f"'{argument[:80]}' {error}. Correct it, or put it in quotes if it is text.") from None
    return Override(name, value, Origin(text=text, several=several), remove=key.startswith("~"), typed=argument)


def _depth(text: str) -> int:
    steps = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[()\[\]{}]", text))
    return max(itertools.accumulate(steps), default=0)


def _read(text: str) -> tuple[Any, bool]:
    """The value, and whether it was written as a sweep."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError, ValueError):
        return _read_literally(text), False
    if parsed.is_sweep_override():
        return text, True
    value = parsed.value()
    if value in (math.inf, -math.inf) and "inf" not in text.lower():  # a name such as 12e345
        return text, False
    if re.fullmatch(r"\d+(_\d+)+", text) and not re.fullmatch(r"\d{1,3}(_\d{3})+", text):  # 2031_05, but not 10_000
        return text, False
    return value, False


def _read_literally(text: str) -> Any:
    """Hydra's grammar has no accents, and little punctuation outside quotes."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if re.fullmatch(r"\[[^\[\]{}'\"]*\]", text):  # such as [größe,*.bias]
        items = [item.strip() for item in text[1:-1].split(",")]
        if "" in items:
            raise ValueError("has a comma with no value beside it")
        return [_read(item)[0] for item in items]
    if text.startswith(("[", "{")):
        if text.count("[") != text.count("]") or text.count("{") != text.count("}"):
            raise ValueError("has a bracket without its pair")
        if text.endswith(("]", "}")) and re.search("[,:]", text):
            raise ValueError("is not a list such as [1,2], or a section such as {a:1}")
    return text
