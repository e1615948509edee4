"""What the trials of one stack have in common, such as their data."""

from collections.abc import Callable
from typing import Any, TypeVar

Made = TypeVar("Made")


class Shared:
    def __init__(self) -> None:
        self._made: list[tuple[Any, Any]] = []  # not a dict, since settings hold lists and dicts

    def once(self, key: Any, make: Callable[[], Made]) -> Made:
        for known, made in self._made:
            if known == key:
                return made
        made = make()
        self._made.append((key, made))
        return made
