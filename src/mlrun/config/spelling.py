"""A script's arguments that Python would print otherwise, as it would the version 1.10 and the commit 1234e56."""

import re
from typing import Any

from mlrun.config.interpolation import Spelt, children, leaves, map_leaves
from mlrun.config.overrides import parse_override
from mlrun.settings import Origins, join_key

# Numbers that Python would print as another name. Hydra leaves 007 as text by itself.
_NAME_LIKE = r"[-+]?(?:\d*\.\d+0|0\d+\.\d*|\d{4,}[eE]\d+)"
_PADDED = re.compile(r"(?:-?(?:0|[1-9]\d*))?\.\d+0")  # those of them that are as likely to be meant as numbers
_QUOTED_OR_ITEM = re.compile(rf"""'[^']*'|"[^"]*"|(?<=[\[,]) *({_NAME_LIKE}) *(?=[,\]])""")


def as_spelt(value: Any, text: str | None) -> Any:
    """The value that was read from `text`, with each such number in it as a Spelt, or else as text."""
    if isinstance(value, float) and text and re.fullmatch(_NAME_LIKE, text) and float(text) == value:
        return Spelt(text) if _PADDED.fullmatch(text) else text
    if isinstance(value, list) and text:
        quoted = _QUOTED_OR_ITEM.sub(lambda found: f"'{found[1]}'" if found[1] else found[0], text)
        if quoted != text:
            texts = dict(leaves(parse_override(f"key={quoted}").value))
            return map_leaves(value, lambda key, item: as_spelt(item, str(texts.get(key))))
    return value


def told_apart(choices: list[Any]) -> list[Any]:
    """Where the choices have both 1.1 and 1.10 for a key, the second becomes text, so that no table merges them."""
    spellings: dict[tuple[str, float], set[str]] = {}
    for key, value in (leaf for choice in choices for leaf in leaves(choice)):
        if isinstance(value, int | float):
            spellings.setdefault((key, value), set()).add(str(value))

    def distinct(key: str, value: Any) -> Any:
        return str(value) if isinstance(value, Spelt) and len(spellings[key, value]) > 1 else value

    return [map_leaves(choice, distinct) for choice in choices]


def keep_spelling(section: Any, key: str, origins: Origins) -> None:
    """Applies `as_spelt` to a command's arguments in this part of a config, and to the values that a sweep lists."""
    for name, value in children(section):
        at = join_key(key, name)
        if at in origins and at.startswith(("command.args.", "sweep.params.", "sweep.cases.")):
            section[name] = as_spelt(value, origins[at].text)
        if isinstance(section[name], dict | list):
            keep_spelling(section[name], at, origins)
