"""Checks plain values against annotated dataclasses, so that each component declares its own settings."""

import dataclasses
import functools
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from mlrun.errors import InputError, suggest
from mlrun.redaction import conceal

T = TypeVar("T")


@dataclass(frozen=True)
class Range:
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def __contains__(self, value: float) -> bool:
        return (
            (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        bounds = [(name.replace("_", " "), bound) for name, bound in vars(self).items() if bound is not None]
        return " and ".join(f"{name} {bound:,}" for name, bound in bounds)


Count = Annotated[int, Range(at_least=1, at_most=10**12)]
Index = Annotated[int, Range(at_least=0, at_most=10**12)]
Seed = Annotated[int, Range(at_least=0, below=2**32)]
Positive = Annotated[float, Range(above=0)]
NonNegative = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, below=1)]
FilePath = Annotated[str, "path"]


@dataclass(frozen=True)
class Origin:
    """Where a value was written."""

    place: str = ""  # such as "my.yaml, line 3"; empty for the command line
    folder: Path = Path()  # where a relative path starts
    text: str | None = None  # as typed, for a setting that wants text and was read as a number
    several: bool = False  # typed as a sweep, such as a,b


Origins = Mapping[str, Origin]
ONE_VALUE = "A run takes one value. Write a list as [a,b] and text with a comma in 'quotes', or use `mlrun sweep`."


class SettingError(InputError, ValueError):
    """One setting is wrong. A dataclass raises it from `__post_init__` with its own field's name."""

    def __init__(self, key: str, problem: str, origins: Origins | None = None) -> None:
        self.key, self.problem = key, problem
        place = origin_of(key, origins or {}).place
        text = conceal(f"{key} {problem}")
        super().__init__(f"{place}: {text}" if place else text)

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, (str(self),)


def origin_of(key: str, origins: Origins) -> Origin:
    """The origin of a key, or else of the nearest list or section that holds it."""
    if key in origins:
        return origins[key]
    parent, dot, _ = key.rpartition(".")
    return dataclasses.replace(origin_of(parent, origins), text=None) if dot else Origin()


def join_key(section: str, name: object) -> str:
    return f"{section}.{name}" if section else str(name)


@functools.cache
def field_types(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if not field.name.startswith("_")}


def build(cls: type[T], values: Mapping[str, Any], section: str = "", origins: Origins | None = None) -> T:
    """Makes `cls` from `values`, refusing unknown keys, wrong types and values out of range.

    The class may have a `name`, and `hints`: what to say of a key that it does not have, or needs and was not given.
    """
    origins, option, hints = origins or {}, getattr(cls, "name", None), getattr(cls, "hints", {})
    kinds = field_types(typing.cast(Any, cls))
    for name in values:
        if name not in kinds:
            owner, hint = f" of {option}" if option else "", hints.get(name) or suggest(name, kinds, "settings")
            raise SettingError(join_key(section, name), f"is not a setting{owner}. {hint}", origins)
    for field in dataclasses.fields(typing.cast(Any, cls)):
        required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if required and field.name not in values:
            hint = hints.get(field.name) or f"Set it to {describe(kinds[field.name])}."
            raise SettingError(join_key(section, field.name), f"is missing. {hint}", origins)
    checked = {name: check(kinds[name], value, join_key(section, name), origins) for name, value in values.items()}
    try:
        return cls(**checked)
    except SettingError as error:
        raise SettingError(join_key(section, error.key), error.problem, origins) from None


def check(kind: Any, value: Any, key: str, origins: Origins) -> Any:
    """The value as the type `kind`."""
    members = _members(kind)
    for member in sorted(members, key=lambda member: member is not type(None)):
        converted = _convert(member, value, key, origins)
        if converted is not _MISMATCH:
            return converted
    shown = "null" if value is None else conceal(repr(value))[:80]
    words = [str(word) for member in members if typing.get_origin(member) is Literal for word in member.__args__]
    hint = suggest(value, words) if words and isinstance(value, str) else ""
    hint = f" {ONE_VALUE}" if origin_of(key, origins).several else f" {hint}" if hint.startswith("Did") else ""
    raise SettingError(key, f"must be {describe(kind)}, not {shown}.{hint}", origins)


def conforms(value: Any, kind: Any) -> bool:
    """Whether a stored JSON value already is of the type `kind`, which may be a TypedDict. Nothing is converted."""
    shape, arguments = typing.get_origin(kind), typing.get_args(kind)
    if shape in (typing.Union, types.UnionType, typing.NotRequired):
        return any(conforms(value, member) for member in arguments)
    if shape is Annotated:
        return conforms(value, arguments[0]) and value in arguments[1]
    if shape is Literal:
        return value in arguments
    if shape in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, shape) and all(conforms(item, arguments[-1]) for item in items)
    if typing.is_typeddict(kind):
        whole = isinstance(value, dict) and kind.__required_keys__ <= value.keys()
        return whole and all(conforms(value[key], each) for key, each in kind.__annotations__.items() if key in value)
    if kind is float:
        return type(value) in (int, float) and abs(value) < 1e308
    return kind is Any or type(value) is kind


def describe(kind: Any) -> str:
    members = _members(kind)
    if len(members) > 1:
        return ", or ".join(describe(member) for member in members)
    shape, arguments = typing.get_origin(kind), typing.get_args(kind)
    if shape is Annotated:
        return "a path" if arguments[1] == "path" else f"{describe(arguments[0])} {arguments[1]}"
    if shape is Literal:
        return " or ".join(str(word).lower() if isinstance(word, bool) else str(word) for word in arguments)
    if shape is tuple:
        size = "" if arguments[-1] is Ellipsis else f" of {len(arguments)}"
        return f"a list{size} in [brackets] (each {describe(arguments[0])})"
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
    return "any value" if kind is Any else names.get(kind, "a section of keys")


def absolute_path(text: str, folder: Path) -> str:
    """`~/` means the home folder, unless a folder of that very name holds the path."""
    if text.startswith("~/") and not os.path.lexists(folder / text):
        text = os.path.expanduser(text)
    return os.path.abspath(folder / text)


_MISMATCH = object()
_NUMBERS: Any = numbers.Real  # NumPy's scalars included
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_BOOLEANS = {"true": True, "false": False, "yes": True, "on": True, "no": False, "off": False}


def _members(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def _convert(kind: Any, value: Any, key: str, origins: Origins) -> Any:
    shape, arguments = typing.get_origin(kind), typing.get_args(kind)
    if shape is Annotated:
        value = _convert(arguments[0], value, key, origins)
        if value is _MISMATCH:
            return value
        if arguments[1] == "path":
            return absolute_path(value, origin_of(key, origins).folder) if value and "\0" not in value else _MISMATCH
        return value if value in arguments[1] else _MISMATCH
    if shape is Literal:
        value = "inf" if isinstance(value, float) and value == math.inf else value
        return value if any(type(value) is type(word) and value == word for word in arguments) else _MISMATCH
    if shape is tuple:
        if not isinstance(value, list | tuple):
            return _MISMATCH
        kinds = [arguments[0]] * len(value) if arguments[-1] is Ellipsis else arguments
        if len(kinds) != len(value):
            return _MISMATCH
        return tuple(check(kinds[index], item, f"{key}.{index}", origins) for index, item in enumerate(value))
    if shape is dict:
        return value if isinstance(value, dict) else _MISMATCH
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if isinstance(value, kind):
            return value
        return build(kind, value, key, origins) if isinstance(value, dict) else _MISMATCH
    return value if kind is Any else _convert_scalar(kind, value, origin_of(key, origins).text)


def _convert_scalar(kind: type, value: Any, typed: str | None) -> Any:
    if kind in (int, float):
        if isinstance(value, str) and _DECIMAL.fullmatch(value):  # in quotes, or from ${oc.env:...}
            value = float(value)
        if isinstance(value, bool) or not isinstance(value, _NUMBERS) or not abs(value) < 1e308:
            return _MISMATCH
        return kind(value) if kind is float or value == math.floor(value) else _MISMATCH
    if kind is bool and isinstance(value, str):
        return _BOOLEANS.get(value.lower(), _MISMATCH)
    if kind is str and value is not None and not isinstance(value, str):
        return typed if typed is not None else str(value) if isinstance(value, int | float) else _MISMATCH
    return value if isinstance(value, kind) else _MISMATCH
