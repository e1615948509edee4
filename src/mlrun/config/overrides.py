"""`key=value` arguments, in Hydra's grammar where that can read them and otherwise taken literally."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

from mlrun.config.files import MAX_DEPTH
from mlrun.errors import InputError
from mlrun.redaction import conceal_secrets
from mlrun.settings import Origin

MAX_LENGTH = 20_000

# The part of Hydra's grammar that has no quotes, escapes, functions or nesting.
_PLAIN = r"[A-Za-z0-9_/.:+*@%?|-]{1,300}"
_ONE_PLAIN = re.compile(_PLAIN)
_PLAIN_LIST = re.compile(rf"\[({_PLAIN}(, ?{_PLAIN})*)?\]")
_PLAIN_SWEEP = re.compile(rf"({_PLAIN}|{_PLAIN_LIST.pattern})(,({_PLAIN}|{_PLAIN_LIST.pattern}))+")
_WHOLE, _DIGITS = r"(0|[1-9](_?[0-9])*)", r"[0-9](_?[0-9])*"
_POINTED = rf"({_WHOLE}\.|{_WHOLE}?\.{_DIGITS})"
_INTEGER = re.compile(rf"[+-]?{_WHOLE}")
_FLOAT = re.compile(rf"[+-]?({_POINTED}|({_WHOLE}|{_POINTED})e[+-]?{_DIGITS}|inf|nan)", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class Override:
    key: str
    value: Any  # with `remove`, what the key must hold, unless this is None
    origin: Origin
    remove: bool = False
    typed: str = ""  # the whole argument, if it came from a command line


class _Malformed(Exception):
    """A value that was meant as a list or a section."""


def parse_override(argument: str) -> Override:
    key, equals, text = argument.partition("=")
    text = conceal_secrets(text)  # which a shell has put in place of $TOKEN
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
    except _Malformed as error:
        raise InputError(f"'{argument[:80]}' {error}. Correct it, or put it in quotes if it is text.") from None
    return Override(name, value, Origin(text=text, several=several), remove=key.startswith("~"), typed=argument)


def _depth(text: str) -> int:
    steps = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[()\[\]{}]", text))
    return max(itertools.accumulate(steps), default=0)


def _read(text: str) -> tuple[Any, bool]:
    """The value, and whether it was written as a sweep."""
    # Loading Hydra's parser takes longer than a small run trains, and most values are plain.
    if _ONE_PLAIN.fullmatch(text):
        return _plain(text), False
    if _PLAIN_LIST.fullmatch(text):
        return [_plain(item) for item in re.findall(_PLAIN, text)], False
    if _PLAIN_SWEEP.fullmatch(text):
        return text, True
    return _read_with_hydra(text)


def _plain(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return _unless_overflowed(float(text), text)
    return _WORDS.get(text.lower(), text)


def _unless_overflowed(value: Any, text: str) -> Any:
    """A name such as 12e345 is no number that a float can hold."""
    return text if value in (math.inf, -math.inf) and "inf" not in text.lower() else value


def _read_with_hydra(text: str) -> tuple[Any, bool]:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError, ValueError):
        return _read_literally(text), False
    return (text, True) if parsed.is_sweep_override() else (_unless_overflowed(parsed.value(), text), False)


def _read_literally(text: str) -> Any:
    """What Hydra refuses may be a path or a name, with characters that its grammar lacks."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if re.fullmatch(r"\[[^\[\]{}'\"]*\]", text):  # such as [größe,*.bias]
        items = [item.strip() for item in text[1:-1].split(",")]
        if "" in items:
            raise _Malformed("has a comma with no value beside it")
        return [_read(item)[0] for item in items]
    if text.startswith(("[", "{")):
        if text.count("[") != text.count("]") or text.count("{") != text.count("}"):
            raise _Malformed("has a bracket without its pair")
        if text.endswith(("]", "}")) and re.search("[,:]", text):
            raise _Malformed("is not a list such as [1,2], or a section such as {a:1}")
    return text
