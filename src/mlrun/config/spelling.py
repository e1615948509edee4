"""A script's arguments that only look like numbers, as the version 1.10 and the commit 1234e56 do."""

import re
from typing import Any

from mlrun.config.interpolation import children
from mlrun.config.overrides import parse_override
from mlrun.settings import Origins, join_key

# Numbers that Python would print as another name. Hydra leaves 007 as text by itself.
_NAME_LIKE = r"[-+]?(?:\d*\.\d+0|0\d+\.\d*|\d{4,}[eE]\d+)"
_QUOTED_OR_ITEM = re.compile(rf"""'[^']*'|"[^"]*"|(?<=[\[,]) *({_NAME_LIKE}) *(?=[,\]])""")


def as_spelt(value: Any, text: str | None) -> Any:
    """The value that was read from `text`, with each such number in it kept as text."""
    if isinstance(value, float) and text and re.fullmatch(_NAME_LIKE, text) and float(text) == value:
        return text
    if isinstance(value, list) and text:
        quoted = _QUOTED_OR_ITEM.sub(lambda found: f"'{found[1]}'" if found[1] else found[0], text)
        return value if quoted == text else parse_override(f"key={quoted}").value
    return value


def keep_spelling(section: Any, key: str, origins: Origins) -> None:
    """Applies `as_spelt` to a command's arguments in this part of a config, and to the values that a sweep lists."""
    for name, value in children(section):
        at = join_key(key, name)
        if at in origins and at.startswith(("command.args.", "sweep.params.", "sweep.cases.")):
            section[name] = as_spelt(value, origins[at].text)
        if isinstance(section[name], dict | list):
            keep_spelling(section[name], at, origins)
