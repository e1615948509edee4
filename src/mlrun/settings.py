"""Validates settings against annotated dataclasses, so that each component declares its own.

Pydantic decides whether a value has its type. Sections and lists are given to it one value at a time, since the way
to read a value depends on where it was written, and pydantic does not tell a validator which key it is at.
"""

import contextlib
import dataclasses
import functools
import os
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from mlrun.errors import InputError, suggest
from mlrun.redaction import redact


@dataclass(frozen=True)
class Range:
    """Bounds on a number, as in `Annotated[int, Range(at_least=1)]`."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def __get_pydantic_core_schema__(self, kind: type, schema_of: Any) -> Any:
        bounds = {"ge": self.at_least, "gt": self.above, "le": self.at_most, "lt": self.below}
        return schema_of(kind) | {name: bound for name, bound in bounds.items() if bound is not None}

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
        text = redact(f"{key} {problem}")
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


def build(cls: Any, values: Mapping[str, Any], section: str = "", origins: Origins | None = None) -> Any:
    """Makes `cls` from `values`, refusing unknown keys, wrong types and values out of range.

    The class may have a `name`, and `hints`: what to say of a key that it does not have, or needs and was not given.
    """
    origins, option, hints = origins or {}, getattr(cls, "name", None), getattr(cls, "hints", {})
    kinds = field_types(cls)
    for name in values:
        if name not in kinds:
            owner, hint = f" of {option}" if option else "", hints.get(name) or suggest(name, kinds, "settings")
            raise SettingError(join_key(section, name), f"is not a setting{owner}. {hint}", origins)
    for field in dataclasses.fields(cls):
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
    """The value as the type `kind`, or a SettingError that says what it must be."""
    members, origin = _members(kind), origin_of(key, origins)
    for member in members:
        if isinstance(member, type) and dataclasses.is_dataclass(member) and isinstance(value, member | dict):
            return build(member, value, key, origins) if isinstance(value, dict) else value
        if typing.get_origin(member) is dict and isinstance(value, dict):  # free-form, so a key may be a number
            return value
        if typing.get_origin(member) is tuple and isinstance(value, list | tuple):
            item_kind = member.__args__[0]
            value = tuple(check(item_kind, item, f"{key}.{index}", origins) for index, item in enumerate(value))
    for reading in _readings(value, origin):
        with contextlib.suppress(ValueError):
            checked = validated(kind, reading)
            if isinstance(checked, bool) != isinstance(reading, bool):  # a Literal takes 0 for false, and true for 1
                continue
            if FilePath not in members or checked is None:
                return checked
            if checked and "\0" not in checked:
                return absolute_path(checked, origin.folder)
    shown = "null" if value is None else redact(repr(list(value) if isinstance(value, tuple) else value))[:80]
    problem = f"must be {describe(kind)}, not {shown}."
    words = [str(word) for member in members if typing.get_origin(member) is Literal for word in member.__args__]
    if origin.several:
        problem += f" {ONE_VALUE}"
    elif isinstance(value, str) and (hint := suggest(value, words)).startswith("Did you mean"):
        problem += f" {hint}"
    raise SettingError(key, problem, origins)


def _readings(value: Any, origin: Origin) -> Iterator[Any]:
    """The value, and then what else its writer may have meant: `'3'` as a number, or `1.10` as text."""
    yield value
    if not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            number = validated(float, value, strict=False)
            yield int(number) if number.is_integer() else number
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            yield validated(bool, value, strict=False)
    elif value is not None and origin.text is not None:
        yield origin.text
    if isinstance(value, int | float):
        yield str(value)


def validated(kind: Any, value: Any, strict: bool = True) -> Any:
    """The value as pydantic validates it, or its ValueError. Unless `strict`, pydantic may convert it."""
    return _adapter(kind).validate_python((value,), strict=strict)[0]


def conforms(value: Any, kind: Any) -> bool:
    """Whether a stored JSON value already is of the type `kind`, which may be a TypedDict of typing_extensions."""
    try:
        validated(kind, value)
    except ValueError:
        return False
    return True


@functools.cache
def _adapter(kind: Any) -> Any:
    import pydantic

    # In a tuple, since pydantic takes no config for a bare dataclass or TypedDict.
    config = pydantic.ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    # Or pydantic would search every installed package for plugins of its own, and show them each setting.
    ours = "PYDANTIC_DISABLE_PLUGINS" not in os.environ
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        return pydantic.TypeAdapter(tuple[kind], config=config)
    finally:
        if ours:
            os.environ.pop("PYDANTIC_DISABLE_PLUGINS", None)


def describe(kind: Any) -> str:
    """A type in words, for a message."""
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


def _members(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)
