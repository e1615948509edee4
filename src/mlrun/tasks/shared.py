"""What the trials of one stack have in common, such as their data."""

from collections.abc import Callable
from typing import Any, TypeVar

from mlrun.runs import notes

Made = TypeVar("Made")


class Shared:
    def __init__(self, runs: int = 1) -> None:
        self.runs = runs  # how many have this model, and so would share its compiled code
        self._made: list[tuple[Any, Any, list[str]]] = []  # not a dict, since settings hold lists and dicts

    def once(self, key: Any, make: Callable[[], Made]) -> Made:
        """Each trial that takes what was made also gets the notes that making it gave."""
        for earlier, made, given in self._made:
            if earlier == key:
                notes.repeat(given)
                return made
        with notes.collecting() as given:
            made = make()
        self._made.append((key, made, given))
        return made
