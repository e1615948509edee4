"""`key=value` arguments, in Hydra's grammar where that can read them and otherwise taken literally."""

import re
from dataclasses import dataclass
from typing import Any

from mlrun.errors import InputError
from mlrun.settings import Origin

MAX_LENGTH = 20_000
_WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NUMBER = re.compile(r"(0|[1-9][0-9]{0,17})|(0|[1-9][0-9]*)(\.[0-9]+)?([eE]-[0-9]+)?")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    origin: Origin
    remove: bool = False
    typed: str = ""  # the whole argument, if it came from a command line


def parse_override(argument: str) -> Override:
    key, equals, text = argument.partition("=")
    name = key.lstrip("+~")
    if key.startswith("~") and not equals:
        return Override(name, None, Origin(), remove=True, typed=argument)
    if not equals or not re.fullmatch(r"[\w/@-]+(\.[\w-]+)*", name) or name.startswith("-") or "~" in key:
        raise InputError(f"'{argument[:80]}' is not a setting. Write key=value with no spaces, as in seed=1.")
    if len(text) > MAX_LENGTH:
        raise InputError(f"{name} is longer than {MAX_LENGTH:,} characters. Put it in a config file.")
    value, several = _read(text)
    return Override(name, value, Origin(text=text, several=several), typed=argument)


def _read(text: str) -> tuple[Any, bool]:
    """The value, and whether it was written as a sweep."""
    # Loading Hydra's parser takes longer than a small run trains, and most values are plain.
    if number := _NUMBER.fullmatch(text):
        return int(text) if number[1] else float(text), False
    if _WORD.fullmatch(text) and text.lower() not in ("true", "false", "null", "inf", "nan"):
        return text, False
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError, ValueError):
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        if text.startswith("[") and text.endswith("]") and not re.search(r"[\[\]{}'\"]", text[1:-1]):
            return [_read(item.strip())[0] for item in text[1:-1].split(",")], False  # such as [größe,*.bias]
        return text[1:-1] if quoted else text, False
    if parsed.is_sweep_override():
        return text, True
    value = parsed.value()
    # A name such as 12e345 is no number that a float can hold.
    return text if value == float("inf") and "inf" not in text.lower() else value, False
