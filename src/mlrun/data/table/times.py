"""Times of day and lengths of time, as seconds."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from mlrun.data.table.chunk import Cells, Chunk, factorize
from mlrun.data.table.numbers import present_text, to_floats

_COLONS = re.compile(
    r"(?P<minus>-)?(?:(?P<days>[0-9]{1,6}) days?,? \+?)?(?P<first>[0-9]{1,6})(?::(?P<second>[0-5][0-9]|[0-9](?=:)))?"
    r"(?::(?P<third>[0-5][0-9]))?(?P<fraction>[.,][0-9]{1,9})?(?: ?(?P<half>[ap])\.?m\.?)?"
)
_UNITS = {"d(?:ays?)?": 86400, "h(?:rs?|ours?)?": 3600, "m(?:ins?|inutes?)?": 60, "s(?:ecs?|econds?)?": 1}
# Such as 1h 30m, or ISO 8601's PT1H30M.
_WORDS = re.compile("p?" + "".join(rf"(?:t?([0-9]{{1,6}}(?:\.[0-9]+)?) ?{unit},? ?)?" for unit in _UNITS))


def holds_times(cells: Cells) -> bool:
    return bool(pa.types.is_time(cells.type) or pa.types.is_duration(cells.type))


def is_time(cell: str) -> bool:
    return not math.isnan(_seconds(cell, False))


def time_style(cells: Iterable[str]) -> dict[str, Any] | None:
    """Whether times are on the `clock`, and whether 12:30 counts `minutes`. None for one unit, as in 5m."""
    texts = [cell.lower() for cell in cells]
    times = [found for found in map(_COLONS.fullmatch, texts) if found]
    if not times:
        parts = (found.groups() for found in map(_WORDS.fullmatch, texts) if found)
        return {"clock": False} if any(each.count(None) < 3 for each in parts) else None
    short = [each for each in times if not each["third"]]
    hours = [int(each["first"]) for each in times if each["third"]]
    # A program drops the hours from 0:59:30, but never the seconds from only some times of day.
    mixed = bool(short and hours) and max(hours) < max(int(each["first"]) for each in short) / 2
    if not any(each["half"] for each in times) and (mixed or any(each["fraction"] for each in short)):
        return {"clock": False, "minutes": True}
    return {"clock": all(0 <= _seconds(each[0], False) <= 86400 for each in times)}


def read_times(chunk: Chunk, name: str, column: Mapping[str, Any]) -> np.ndarray:
    """A column as float64 seconds, with NaN for a missing value."""
    cells = chunk.cells(name)
    if pa.types.is_duration(cells.type):
        return to_floats(cells.cast(pa.int64())) / {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[cells.type.unit]
    text = present_text(chunk, name)
    (distinct, which), minutes = factorize(text), column.get("minutes", False)
    values = np.array([np.nan if cell is None else _seconds(cell, minutes) for cell in distinct.to_pylist()])[which]
    problem = "is not a time like the others. Correct it, list it in data.missing, or add the column to data.ignore."
    chunk.refuse(name, np.isnan(values) & np.asarray(text.is_valid()), problem)
    return values


def _seconds(cell: str, minutes: bool) -> float:
    found = _COLONS.fullmatch(cell.lower())
    if not found or not (found["second"] or found["half"]):
        words = _WORDS.fullmatch(cell.lower())
        if not words or not any(words.groups()):
            return math.nan
        return sum(float(count or 0) * size for count, size in zip(words.groups(), _UNITS.values(), strict=True))
    days, first, second, third = (int(found[part] or 0) for part in ("days", "first", "second", "third"))
    if found["half"]:
        if first > 12 or (found["fraction"] and not found["third"]):
            return math.nan
        first = first % 12 + (12 if found["half"] == "p" else 0)
    whole = first * 60 + second if minutes and not found["third"] else (first * 60 + second) * 60 + third
    seconds = whole + float((found["fraction"] or "0").replace(",", "."))
    if not found["minus"]:
        return days * 86400 + seconds
    return seconds - days * 86400 if days else -seconds  # Python writes minus one hour as -1 day, 23:00:00
