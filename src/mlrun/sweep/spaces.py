"""Reading a space in Hydra's sweep grammar, and refusing what that grammar lets through."""

import dataclasses
import math
import os
import random
import re
from decimal import Decimal
from typing import Any

from mlrun.config.command import argument_name
from mlrun.config.launching import MAX_TRIALS
from mlrun.config.overrides import parse_override
from mlrun.config.search import SearchPath
from mlrun.config.spelling import as_spelt, told_apart
from mlrun.settings import Origin, SettingError
from mlrun.sweep.axis import CASES, Axis

_FUNCTION = re.compile(r"\s*(choice|range|interval|tag|glob|sort|shuffle|int|float|str|bool)\s*\(")
_PIECE = re.compile(r"""\\.|(?<![^\s,\[{(:])(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|.""", re.DOTALL)
_EXAMPLES = "Write a,b or choice(a,b), range(1,5), interval(0,1) or tag(log,interval(1e-4,1e-1))."


def read_space(key: str, space: Any, origin: Origin, search: SearchPath) -> Axis | None:
    """None for a single value. In a file, a YAML list is a list of choices."""
    try:
        axis = _read(key, space, origin, search)
        if axis and axis.count == 0:
            raise ValueError("has no values. A range stops before its end, and a glob must match an option.")
        if axis and key == CASES and not axis.is_valid:
            raise ValueError("must be a list of sections, as in [{seed:1},{seed:2}].")
    except ValueError as error:
        raise SettingError(key, str(error), {key: origin}) from None
    return axis and _written_at(axis, origin)


def read_axis(key: str, space: Any, value: Any, origin: Origin, search: SearchPath) -> Axis:
    """If it is no space, its `value` is the one choice."""
    return read_space(key, space, origin, search) or _written_at(
        Axis(key, "choice", [value], texts=[origin.text]), origin
    )


def checked_choices(axis: Axis, tree: dict[str, Any]) -> Axis:
    """`tree` is the config that it is swept in. For a command's argument, 1.1 and 1.10 are two values."""
    origins = {axis.key: Origin(axis.place)}
    if argument_name(axis.key, tree.get("command")):
        axis = dataclasses.replace(axis, values=list(map(as_spelt, axis.values, axis.texts))) if axis.texts else axis
    elif None in axis.values and isinstance(tree.get(axis.key), dict):
        raise SettingError(axis.key, "is a section, so it cannot be null. Name an option in its place.", origins)
    if axis.kind == "choice" and tree.get("command"):
        axis = dataclasses.replace(axis, values=told_apart(axis.values))
    if axis.kind == "choice" and len(set(map(repr, axis.values))) < len(axis.values):
        raise SettingError(axis.key, "has the same value twice. To repeat a trial, sweep the seed.", origins)
    return axis


def _written_at(axis: Axis, origin: Origin) -> Axis:
    return dataclasses.replace(axis, place=origin.place, folder=str(origin.folder.absolute()))


def _read(key: str, space: Any, origin: Origin, search: SearchPath) -> Axis | None:
    if isinstance(space, list):
        return Axis(key, "choice", space)
    if not isinstance(space, str) or os.path.lexists(origin.folder / os.path.expanduser(space)):
        return None  # a file may have a comma or brackets in its name
    plain_choice = re.fullmatch(r"\s*choice\((.*)\)\s*", space, re.DOTALL)
    if _FUNCTION.match(space) and not plain_choice:
        return _from_function(key, space, search)
    # Split here, since Hydra cannot read accents or most punctuation outside quotes.
    items = _split(plain_choice[1] if plain_choice else space)
    if len(items) == 1 and not plain_choice:
        return None
    if "" in items:
        raise ValueError("has an empty value. Leave no space after a comma, and no comma at the end.")
    if any(_FUNCTION.match(item) for item in items):
        raise ValueError(f"has a space inside a list of choices. {_EXAMPLES}")
    return Axis(key, "choice", [parse_override(f"key={item}").value for item in items], texts=[*items])


def _split(text: str) -> list[str]:
    """At the commas that are outside quotes and brackets."""
    items, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += piece
    return [item.strip() for item in items]


def _from_function(key: str, text: str, search: SearchPath) -> Axis | None:
    from hydra.core.override_parser import types
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        parsed = OverridesParser.create().parse_override(f"key={text.strip()}")
    except (HydraException, RecursionError) as error:
        raise ValueError(f"cannot be read as a space: {str(error).splitlines()[0]}. {_EXAMPLES}") from None
    space: Any = parsed.value()
    if isinstance(space, types.Glob):
        return Axis(key, "choice", space.filter(search.options(key.removesuffix(".name"))))
    if not parsed.is_sweep_override():
        return None
    if space.tags - {"log"}:
        raise ValueError(f"has the tag '{min(space.tags - {'log'})}', but the only tag is log.")
    if isinstance(space, types.IntervalSweep):
        return _interval(key, space.start, space.end, log=bool(space.tags))
    if isinstance(space, types.RangeSweep):
        axis = _range(key, space.start, space.stop, space.step)
        if space.tags and axis.is_whole and space.step == 1:
            return _interval(key, axis.value(0), axis.value(axis.values[2] - 1), log=True)
    else:
        axis = Axis(key, "choice", list(parsed.sweep_iterator(types.Override._convert_value)))
        axis = dataclasses.replace(axis, values=sorted(axis.values, key=repr)) if space.shuffle else axis
    if space.tags:
        raise ValueError("has the tag log, which is for an interval or a range of whole numbers with step 1.")
    if space.shuffle and axis.count and axis.size <= MAX_TRIALS:
        values = [axis.value(index) for index in range(int(axis.size))]
        return Axis(key, "choice", random.Random(key).sample(values, len(values)))
    return axis


def _interval(key: str, low: Any, high: Any, log: bool) -> Axis:
    if not -1e18 < low < high < 1e18:
        raise ValueError(f"runs from {low:g} to {high:g}. Give two finite ends, the lower one first.")
    if log and low <= 0:
        raise ValueError(f"starts at {low:g}, which has no logarithm. Start above 0, or drop the log tag.")
    return Axis(key, "interval", [low, high], log)


def _range(key: str, start: Any, stop: Any, step: Any) -> Axis:
    if not step or not all(abs(number) < 1e18 for number in (start, stop, step)):
        raise ValueError("needs finite ends and a step other than 0.")
    first, last, stride = (Decimal(repr(number)) for number in (start, stop, step))
    kind = int if all(isinstance(number, int) for number in (start, stop, step)) else float
    return Axis(key, "range", [kind(start), kind(step), max(0, math.ceil((last - first) / stride))])
