"""One dimension of a sweep. A position on it is an index where the values can be counted, and else the value."""

import math
import random
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from mlrun.settings import Origin, conforms

Position = int | float
CASES = "sweep.cases"


@dataclass(frozen=True)
class Axis:
    key: str
    kind: Literal["choice", "range", "interval"]
    values: list[Any]  # the choices; a range's start, step and count; or an interval's two ends
    log: bool = False
    place: str = ""  # where it was written
    folder: str = ""  # where its relative paths start
    texts: list[str | None] = field(default_factory=list)  # the choices as they were written, where that is known

    @property
    def count(self) -> int | None:
        return len(self.values) if self.kind == "choice" else self.values[2] if self.kind == "range" else None

    @property
    def keys(self) -> list[str]:
        """The config keys that it sets."""
        return list(dict.fromkeys(key for case in self.values for key in case)) if self.key == CASES else [self.key]

    @property
    def is_whole(self) -> bool:
        return all(isinstance(value, int) for value in self.values)

    @property
    def size(self) -> float:
        """How many different values there are."""
        return self.count or (self.values[1] - self.values[0] + 1 if self.is_whole else math.inf)

    @property
    def is_valid(self) -> bool:
        """Whether its values fit its kind, which those in a damaged file may not."""
        values = self.values
        if self.kind == "choice":
            return bool(values) and (self.key != CASES or conforms(values, list[dict[str, Any]]))
        if self.key == CASES or not conforms(values, list[float]):
            return False
        if self.kind == "range":
            return len(values) == 3 and type(values[2]) is int and values[2] > 0
        return len(values) == 2 and values[0] <= values[1] and (values[0] > 0 or not self.log)

    def value(self, position: Any) -> Any:
        if self.kind == "range":
            start, step, _ = self.values
            # In decimal, so that range(0.1, 0.4, 0.1) holds 0.3 itself.
            exact = Decimal(repr(start)) + position * Decimal(repr(step))
            return start + position * step if self.is_whole else float(exact)
        return self.values[position] if self.kind == "choice" else position

    def origin(self, position: Position) -> Origin:
        is_flag = position in range(len(self.texts)) and isinstance(self.value(position), bool)
        return Origin(self.place, Path(self.folder), self.texts[int(position)] if is_flag else None)

    def settings(self, position: Position) -> dict[str, Any]:
        return self.value(position) if self.key == CASES else {self.key: self.value(position)}

    def extremes(self) -> list[Position]:
        """Every choice, or the two ends."""
        if self.kind == "choice":
            return list(range(len(self.values)))
        return [0, self.count - 1] if self.count else self.values

    def draw(self, source: random.Random) -> Position:
        """By `random()` alone, which Python keeps the same from version to version."""
        share = source.random()
        if self.count:
            return int(share * self.count)
        low, high = self.values
        start, end = (low - 0.5, high + 0.5) if self.is_whole else (low, high)
        value = start * (end / start) ** share if self.log else start + (end - start) * share
        return min(max(round(value) if self.is_whole else value, low), high)
