"""`${...}` in configs: the walk over a config's values, and the references that stay in a checked config.

`${data:...}` and `${run:...}` wait for the data and the run. Until then each lies between two private-use characters,
so that it cannot be confused with a user's own text.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from mlrun.settings import SettingError, join_key

DEFERRED = re.compile("\ue000((?:data|run|oc\\.env):[^\ue000\ue001]+)\ue001")
LENGTHS = ("run:total_steps", "run:steps_per_epoch")


class Written(str):
    """Text as a config file holds it, references and all."""


class Spelt(float):
    """A number that prints as it was written, since a script may take 1.10 as a version."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


def children(holder: dict[Any, Any] | list[Any]) -> Iterable[tuple[Any, Any]]:
    """A section's items by name, or a list's by index."""
    return holder.items() if isinstance(holder, dict) else enumerate(holder)


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is neither a section nor a list, with its dotted key."""
    if isinstance(value, dict | list):
        for name, item in children(value):
            yield from leaves(item, join_key(key, name))
    else:
        yield key, value


def flatten(section: dict[Any, Any], whole: Collection[str] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """As `leaves`, but a list is one value, and so is a section that is empty or whose key is in `whole`."""
    for name, value in section.items():
        key = join_key(prefix, name)
        if isinstance(value, dict) and value and key not in whole:
            yield from flatten(value, whole, key)
        else:
            yield key, value


def place_in(holder: Any, name: str) -> int | str:
    """What one part of a dotted key means in a list or a section."""
    return int(name) if isinstance(holder, list) or (name.isdecimal() and int(name) in holder) else name


def map_leaves(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: map_leaves(item, change, join_key(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, join_key(key, index)) for index, item in enumerate(value)]
    return change(key, value)


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    return map_leaves(value, lambda _, leaf: change(leaf) if isinstance(leaf, str) else leaf)


def deferred(name: str) -> str:
    return f"\ue000{name}\ue001"


def is_deferred(value: Any) -> bool:
    return isinstance(value, str) and DEFERRED.search(value) is not None


def refers_to(tree: Any, start: str) -> bool:
    """Whether any value waits for a reference whose name starts so, such as `run:` or `data:num_outputs`."""
    return any(is_deferred(value) and f"\ue000{start}" in value for _, value in leaves(tree))


def escape(text: str) -> str:
    """The text as OmegaConf must be given it to read it back unchanged."""
    return re.sub(r"(?<!\\)(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text) if "${" in text else text


def written(text: str) -> Written:
    if isinstance(text, Written):
        return text
    marks = rf"(?<!\\)(\\*){DEFERRED.pattern}"
    return Written(re.sub(marks, lambda match: f"{match[1] * 2}${{{match[2]}}}", escape(text)))


def as_written(tree: Any) -> Any:
    """A resolved tree as a config file would hold it."""
    return map_text(tree, lambda text: str(written(text)))


def fill_in(tree: Any, known: Mapping[str, Any], key: str) -> Any:
    """The tree with each `${data:...}` and `${run:...}` replaced by its value in `known`."""

    def look_up(name: str) -> Any:
        if name in LENGTHS and name not in known:
            raise SettingError(
                key,
                f"uses ${{{name}}}, which only a loss, an optimizer, a scheduler or a callback can, and only where "
                "mlrun makes the batches. Give a number.",
            )
        if name not in known:
            raise SettingError(key, f"uses ${{{name}}}, which is not known until the data is loaded.")
        return known[name]

    def fill(text: str) -> Any:
        whole = DEFERRED.fullmatch(text)
        return look_up(whole[1]) if whole else DEFERRED.sub(lambda match: str(look_up(match[1])), text)

    return map_text(tree, fill)
