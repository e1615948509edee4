"""Keeping the environment's secrets out of what is recorded: each gives way to a reference to its variable."""

import os
import re
from collections.abc import Iterable
from typing import Any

_SECRET_NAME = re.compile(
    r"(^|_)(KEY|AUTH|PASS|PAT|DSN)(_|$)|(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|APIKEY|CREDENTIALS?)(_|$)", re.I
)
_LOGIN = re.compile(r"(?<=://)[^/\s:@]*:[^/\s]+@")  # in a URL
# Anything shorter would be met by chance in text that has nothing to do with it.
_SHORTEST_SECRET, _SHORTEST_REFERRED = 10, 6
# Not a path, nor a marker such as <|endoftext|>, nor words such as input_ids, which keys of such names also hold.
_OPAQUE, _PLAIN_WORDS = re.compile(r"[^\s<\[/~.]\S{9,}"), re.compile(r"[a-z]{1,12}([_/.][a-z]{1,12})+")
_HIDDEN = "(hidden)"

_referred: set[str] = set()


def named_like_a_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def is_secret(name: str) -> bool:
    """Whether a variable looks like a credential, by its name or by a password in its URL."""
    value = os.environ.get(name, "")
    if len(value) < _SHORTEST_SECRET or value.isdecimal():
        return False
    return bool(named_like_a_secret(name) or _LOGIN.search(value)) and not os.path.exists(value)


def keep_private(names: Iterable[str]) -> None:
    """A config refers to these variables, so `redact` is to hide them too, whatever they are called."""
    _referred.update(names)


def redact_secrets(text: str) -> str:
    return _replace(text, _secrets()) if len(text) >= _SHORTEST_SECRET else text


def redact(text: str) -> str:
    referred = [name for name in sorted(_referred) if len(os.environ.get(name, "")) >= _SHORTEST_REFERRED]
    return _replace(text, [*_secrets(), *referred])


def redact_in(value: Any) -> Any:
    """A copy of nested dicts, lists and tuples. Other objects stay as they are."""
    if isinstance(value, dict):
        copied = value.copy()
        copied.update({name: redact_in(item) for name, item in value.items()})
        return copied
    if type(value) in (list, tuple):
        return type(value)(map(redact_in, value))
    return redact(value) if type(value) is str else value


def for_sharing(key: str, value: Any) -> Any:
    """A config's value as a report or a table may show it: without a credential that was typed in."""
    if not isinstance(value, str) or "${" in value:
        return value
    name = key.rpartition(".")[2]
    if named_like_a_secret(name) and _OPAQUE.fullmatch(value) and not _PLAIN_WORDS.fullmatch(value):
        return _HIDDEN
    return _LOGIN.sub(f"{_HIDDEN}@", value)


def _secrets() -> list[str]:
    return sorted(filter(is_secret, os.environ))


def _replace(text: str, names: list[str]) -> str:
    found = {form: name for name in names for form in (os.environ[name], repr(os.environ[name])[1:-1]) if form in text}
    if not found:
        return text
    longest_first = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
    return re.sub(longest_first, lambda match: f"${{oc.env:{found[match[0]]}}}", text)
