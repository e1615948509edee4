"""OmegaConf resolves a reference again each time it meets it, so a few lines can take for ever. This counts first."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mlrun.config.files import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from mlrun.settings import Origins, SettingError

MAX_REFERENCES = 2_000
MAX_CHAIN = 20
MAX_LENGTH = 20_000  # of one text with an interpolation in it

_PIECE = re.compile(r"\\\\|\\\$\{|\$\{|.", re.DOTALL)
_TAKES_A_KEY = re.compile(r"oc\.(?:select|deprecated|dict\.values)\s*:\s*['\"]?([^,'\"]*)")
_UNKNOWN = "\0"  # stands for a part of a key that only resolving can tell


def check_expansion(flat: dict[str, Any], origins: Origins) -> None:
    """Refuses interpolations that form a circle or expand past the limits."""
    walk = _Walk(flat, origins)
    for key in flat:
        walk.visit(key, ())


class _Walk:
    def __init__(self, flat: dict[str, Any], origins: Origins) -> None:
        self._flat, self._origins = flat, origins
        self._left = {"references": MAX_REFERENCES, "values": MAX_VALUES + len(flat), "characters": 4 * MAX_BYTES}
        self._below: dict[str, list[str]] = defaultdict(list)
        for key in flat:
            for section in _holders(key):
                self._below[section].append(key)

    def visit(self, key: str, trail: tuple[str, ...], sure: bool = True) -> None:
        """Unless it is `sure` that the trail leads here, a circle may be none, and is left for OmegaConf to find."""
        if key in trail and not sure:
            return
        first, value = (*trail, key)[0], self._flat[key]
        if key in trail or len(trail) > MAX_CHAIN:
            raise self._error(first, f"refers to itself, or through more than {MAX_CHAIN} others. Break the chain.")
        count = value.count("${") if isinstance(value, str) else 0
        if count and len(value) > MAX_LENGTH:
            raise self._error(key, f"has an interpolation and over {MAX_LENGTH:,} characters. Simplify it.")
        for name, cost in zip(self._left, (count, 1, len(str(value))), strict=True):
            self._left[name] -= cost
            if self._left[name] < 0:
                raise self._error(first, f"expands to too many {name}. Simplify it.")
        if not count:
            return
        for name in self._references(key):
            exact = [name] if name in self._flat else self._below.get(name)
            for other in exact or self._candidates(name):
                self.visit(other, (*trail, key), sure and bool(exact))

    def _references(self, key: str) -> Iterator[str]:
        """The keys that a text names, innermost first."""
        opened = [""]
        for piece in _PIECE.findall(self._flat[key]):
            if piece == "${":
                opened.append("")
            elif piece == "}" and opened[1:]:
                body = opened.pop().strip()
                named = _TAKES_A_KEY.match(body)
                name = _absolute(named[1].strip() if named else body, key)
                if named or ":" not in body:
                    yield name
                part = str(self._flat.get(name, _UNKNOWN))
                opened[-1] += part if re.fullmatch(r"[\w.-]{1,200}", part) else _UNKNOWN
            else:
                opened[-1] += piece
            if len(opened) > MAX_DEPTH:
                raise self._error(key, f"has interpolations nested more than {MAX_DEPTH} deep. Simplify it.")

    def _candidates(self, name: str) -> list[str]:
        """What a key may stand for if it is computed, or lies within another reference."""
        known, unknown, _ = name.partition(_UNKNOWN)
        if outer := [holder for holder in _holders(known) if holder in self._flat]:
            return outer
        if not unknown:
            return []
        near = self._below.get(known.rpartition(".")[0], self._flat)
        return [each for each in near if each.startswith(known)]

    def _error(self, key: str, problem: str) -> SettingError:
        return SettingError(key, problem, self._origins)


def _holders(key: str) -> list[str]:
    return [key[: dot.start()] for dot in re.finditer(r"\.", key)][:MAX_DEPTH]


def _absolute(reference: str, key: str) -> str:
    """`..a[0]`, written at `key`, as a dotted key from the top."""
    name = reference.lstrip(".")
    dots = len(reference) - len(name)
    return ".".join([*key.split(".")[:-dots], name.replace("[", ".").replace("]", "").lstrip(".")])
