"""Writes the reference pages from the code: `python docs/reference.py`.

A command's text is its `--help`, a key's is the docstring under its field, and an option's is the comment in its file
under conf/. The pages are committed, so that they can be read without building the site.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import itertools
import re
import textwrap
import types
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer
import yaml

from mlrun.cli.app import app
from mlrun.config.command import CommandSettings
from mlrun.config.launching import SweepSettings
from mlrun.config.options import OPTIONS, TRACKERS, option_class
from mlrun.config.schema import Config
from mlrun.inference.model import TrainedModel
from mlrun.optim.rules import Group
from mlrun.runs.run import Run
from mlrun.settings import FilePath, field_types
from mlrun.training.settings import TrainerSettings

DOCS = Path(__file__).resolve().parent
CONF = DOCS.parent / "conf"
NOTICE = "<!-- Written by docs/reference.py. Change the code, and run `make docs`. -->"

# A group has options to pick from, and a section has only keys.
GROUPS = {group: {name: option_class(group, name) for name in names} for group, names in OPTIONS.items()}
GROUPS["trackers"] = {name: option_class("tracker", name) for name in TRACKERS}
SECTIONS = {"trainer": TrainerSettings, "optimizer.groups": Group, "sweep": SweepSettings, "command": CommandSettings}
PACKAGES = [f"mlrun{suffix}" for suffix in ("", ".autograd", ".nn", ".nn.init", ".optim", ".verify", ".stochastic")]
# The classes whose members a user calls or overrides.
WITH_MEMBERS = (
    *("Tensor", "Module", "ModuleList", "MultiheadAttention", "LSTM", "GRU", "SGD", "StepLR", "Rule", "Schedule"),
    *("Check", "Report", "Op", "OpResult", "ScoreOp", "Program"),
)


class Key(NamedTuple):
    name: str
    takes: str
    default: str
    meaning: str


def settings_classes() -> list[type]:
    return [Config, *SECTIONS.values(), *(cls for options in GROUPS.values() for cls in options.values())]


@functools.cache
def own_descriptions(cls: type) -> dict[str, str]:
    """The docstring under each field. Python drops these, so they are read from the source."""
    body = ast.parse(inspect.getsource(cls)).body[0].body
    return {
        field.target.id: " ".join(after.value.value.split())
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def description(cls: type, name: str) -> str:
    """A field that only changes its base's default keeps the base's description."""
    for base in filter(dataclasses.is_dataclass, cls.__mro__):
        if name in own_descriptions(base):
            return own_descriptions(base)[name]
    raise LookupError(f"{cls.__module__}.{cls.__name__}.{name} has no description. Put a docstring under the field.")


def as_yaml(value: Any) -> str:
    text = yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]
    return f"`{text}`"


def takes(kind: Any) -> str:
    """A type in a few words. Its bounds are left to the message that refuses a value."""
    shape, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in (FilePath, Path):
        return "path"
    if shape is Annotated:
        return takes(arguments[0])
    if shape is Literal:
        return ", ".join(map(as_yaml, arguments))
    if shape in (typing.Union, types.UnionType):
        return ", ".join(dict.fromkeys(takes(each) for each in arguments if each is not type(None)))
    if shape is list:  # an argument that may be repeated
        return f"{takes(arguments[0])}, repeatable"
    if shape is tuple:
        return f"list of {takes(arguments[0])}" if typing.get_origin(arguments[0]) is Literal else "list"
    return {int: "integer", float: "number", bool: "boolean", str: "text", Any: "any"}.get(kind, "section")


def keys_of(cls: type, file: Path | None = None) -> list[Key]:
    """With the defaults of the class, or of the config file that lies over it."""
    given = yaml.safe_load(file.read_text()) if file and file.exists() else {}
    keys, kinds = [], field_types(cls)
    for field in dataclasses.fields(cls):
        if field.name in kinds:
            value = given.get(field.name, field.default)
            if field.default_factory is not dataclasses.MISSING or value is None:
                default = ""
            else:
                default = "required" if value is dataclasses.MISSING else as_yaml(value)
            keys.append(Key(field.name, takes(kinds[field.name]), default, description(cls, field.name)))
    return keys


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(headings), *map(list, rows)]
    if len(lines) == 1:
        return ""
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def linked(text: str) -> str:
    def link(found: re.Match[str]) -> str:
        title = (DOCS / found[1]).read_text().partition("\n")[0].removeprefix("# ")
        return f"[{title}](../{found[1]})"

    return re.sub(r"docs/([\w-]+\.md)", link, text)


def key_table(prefix: str, keys: Iterable[Key]) -> str:
    rows = ((f"`{prefix}{key.name}`", key.takes, key.default, linked(key.meaning)) for key in keys)
    return table(["Key", "Takes", "Default", "Meaning"], rows)


def comment_of(file: Path) -> str:
    lines = file.read_text().splitlines() if file.exists() else []
    return " ".join(line.removeprefix("# ") for line in lines if line.startswith("# ") and "@package" not in line)


def group_parts(group: str) -> Iterator[str]:
    """The keys that all of a group's options have, and then what each option adds or changes."""
    files = {name: CONF / group / f"{name}.yaml" for name in GROUPS[group]}
    keys = {name: keys_of(cls, files[name]) for name, cls in GROUPS[group].items()}
    first, *others = keys.values()
    shared = [key for key in first if all(key.name in (each.name for each in other) for other in others)]
    prefix = "" if group == "trackers" else f"{group}."
    yield f"## `{group}`"
    if shared:
        yield from (
            "Every option has these keys. One with another default lists the key again.",
            key_table(prefix, shared),
        )
    for name, own in keys.items():
        yield f"### `{group}={name}`" if prefix else f"### `{group}=[{name}]`"
        yield from (comment_of(files[name]), key_table(prefix, (key for key in own if key not in shared)))


def keys_page() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "[Config](../config.md) says how to set these. A key that shows no default is empty or unset. "
        "Where a run works out a value for it, its `config.yaml` has that value."
    )
    yield from ("## Top level", key_table("", keys_of(Config, CONF / "config.yaml")))
    for section, cls in SECTIONS.items():
        yield from (f"## `{section}`", key_table("" if cls is Group else f"{section}.", keys_of(cls)))
    for group in GROUPS:
        yield from group_parts(group)
    experiments = ((f"`{file.stem}`", comment_of(file)) for file in sorted(CONF.glob("experiment/*.yaml")))
    yield from ("## Shipped experiments", table(["`conf=`", "Trains"], experiments))


def parameter_table(command: Any) -> str:
    rows, hints = [], typing.get_type_hints(inspect.unwrap(command.callback))
    for each in command.params:
        if each.param_type_name == "argument":
            name = f"`{each.metavar}`"
        else:
            value = f" {each.metavar}" if each.metavar else ""
            name = ", ".join(f"`{spelling}{value}`" for spelling in (*each.opts, *each.secondary_opts))
        default = each.show_default if isinstance(each.show_default, str) else each.default
        shown = "" if default is None or default is False else as_yaml(yaml.safe_load(str(default)))
        values = takes(hints[each.name]) if hints.get(each.name, bool) not in (bool, bool | None) else ""
        rows.append((name, values, "required" if each.required else shown, each.help or ""))
    return table(["Argument or option", "Takes", "Default", "Meaning"], rows)


def commands_page() -> Iterator[str]:
    root = typer.main.get_command(app)
    yield "# Commands"
    yield "Each command's `--help` prints the same. [Runs](../runs.md#output-and-exit-status) has the exit statuses."
    yield from ("## `mlrun`", root.help, parameter_table(root))
    for name in root.list_commands(None):
        command = root.get_command(None, name)
        yield from (f"## `mlrun {name}`", command.help, parameter_table(command))


def written_here(value: Any) -> bool:
    return (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__.startswith("mlrun")


def python_row(name: str, value: Any) -> tuple[str, str]:
    """The name with its arguments, and its own docstring."""
    function = value.fget if isinstance(value, property) else getattr(value, "func", getattr(value, "__func__", value))
    if not written_here(function):
        return f"`{name}`", ""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    notes = " ".join((ast.get_docstring(definition) or "").split())
    if isinstance(value, property | functools.cached_property) or (
        inspect.isclass(value) and issubclass(value, Exception)
    ):
        return f"`{name}`", notes
    parameters = inspect.signature(function).parameters.values()
    shown = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "cls")]
    return f"`{name}{inspect.Signature(shown)}`", notes


def class_parts(cls: type) -> Iterator[str]:
    """Without what it inherits from a class that is listed too."""
    members: dict[str, Any] = {}
    for base in filter(written_here, reversed(cls.__mro__)):
        if base is cls or base.__name__ not in WITH_MEMBERS:
            members |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    rows = (python_row(name, members[name]) for name in sorted(members, key=str.lower) if not name.startswith("_"))
    yield from (f"### `{cls.__name__}`", table(["Member", "Notes"], rows))


def python_page() -> Iterator[str]:
    yield from ("# Python signatures", "[Python](../python.md) explains these, and says how they differ from torch's.")
    classes = [Run, TrainedModel]
    for package in map(importlib.import_module, PACKAGES):
        public = {name: getattr(package, name) for name in sorted(package.__all__, key=str.lower)}
        yield from (f"## `{package.__name__}`", table(["Name", "Notes"], itertools.starmap(python_row, public.items())))
        classes += [value for name, value in public.items() if name in WITH_MEMBERS]
    yield from ("## Members", "`mlrun.train` returns a Run, and `mlrun.load` a TrainedModel.")
    yield "Every optimizer has the members of SGD, and every scheduler those of StepLR."
    for cls in classes:
        yield from class_parts(cls)


def pages() -> dict[Path, str]:
    parts = {"commands.md": commands_page(), "keys.md": keys_page(), "python.md": python_page()}
    return {
        DOCS / "reference" / name: "\n\n".join([*filter(None, each), NOTICE]) + "\n" for name, each in parts.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
