"""All that users may rely on, as text. `make surface` writes it to surface.txt, where a diff shows each change."""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
import textwrap
import typing
from pathlib import Path

import typer

from mlrun.cli.app import app
from mlrun.config.files import CONF_DIR, read_layer
from mlrun.config.options import OPTIONS, TRACKERS, option_class
from mlrun.config.schema import Config
from mlrun.inference.model import TrainedModel
from mlrun.runs.run import Run
from mlrun.settings import field_types

SNAPSHOT = Path(__file__).with_name("surface.txt")
PACKAGES = ("", ".autograd", ".nn", ".nn.init", ".optim", ".verify", ".stochastic", ".engines.popxl.sim")
# Users get these from public functions, and never import or make them.
RETURNED = {"mlrun.train(...)": Run, "mlrun.load(...)": TrainedModel}
_NOT_MADE_BY_USERS = ("OpCtx", "OpResult")
_NOT_PROTOCOL = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__repr__", "__str__")


@functools.cache
def exported():
    """Each public object by its full name."""
    packages = [importlib.import_module(f"mlrun{suffix}") for suffix in PACKAGES]
    return {f"{each.__name__}.{name}": getattr(each, name) for each in packages for name in sorted(each.__all__)}


def members(kind):
    """Public methods, operators and attributes, as `name` to what follows it. A public base lists its own."""
    public = [each for each in exported().values() if inspect.isclass(each)]
    inherited = {base for each in kind.__mro__[1:] if each in public for base in each.__mro__}
    found = {}
    for base in reversed(kind.__mro__):
        if base in inherited or not base.__module__.startswith("mlrun"):
            continue
        found |= dict.fromkeys([*inspect.get_annotations(base), *_assigned(base)], "")
        for name in vars(base):
            value = getattr(base, name)
            if not name.startswith("_") or _is_operator(name, value):
                found[name] = _signature(value) if inspect.isroutine(value) and not _is_property(base, name) else ""
    return {name: found[name] for name in sorted(found) if not name.startswith("_") or found[name]}


def _is_operator(name, value):
    written = inspect.isfunction(value) and "mlrun" in Path(inspect.unwrap(value).__code__.co_filename).parts
    return name.startswith("__") and name not in _NOT_PROTOCOL and written and "annotate" not in name


def _is_property(kind, name):
    return not callable(getattr(kind, name))


@functools.cache
def _assigned(kind):
    tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    stored = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stored if ast.unparse(node.value) == "self"]


def _signature(function):
    """Without annotations, which may be reworded and print differently in each Python."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # an exception's
        return "(...)"
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    prefix = " async" * inspect.iscoroutinefunction(function)
    return re.sub(r"<object object at \w+>", "<unset>", str(inspect.Signature(parameters))) + prefix


def python_lines():
    names = exported()
    for name, value in names.items():
        if inspect.isclass(value):
            bases = [base.__name__ for base in value.__mro__[1:] if base in names.values()]
            arguments = "" if value.__name__ in _NOT_MADE_BY_USERS else _signature(value)
            yield name + arguments + "".join(f" extends {base}" for base in bases[:1])
            yield from (f"{name}.{member}{rest}" for member, rest in members(value).items())
        else:
            yield name + (_signature(value) if inspect.isfunction(value) else "")
    for name, kind in RETURNED.items():
        yield from (f"{name}.{member}{rest}" for member, rest in members(kind).items())


def commands():
    root = typer.main.get_command(app)
    return {"mlrun": root} | {f"mlrun {name}": root.get_command(None, name) for name in root.list_commands(None)}


def command_lines():
    for name, command in commands().items():
        yield name
        hints = typing.get_type_hints(inspect.unwrap(command.callback))
        for each in command.params:
            words = [*each.opts, *each.secondary_opts] if each.param_type_name == "option" else [each.name.upper()]
            repeats = "..." * (each.nargs == -1 or each.multiple)
            choices = _choices(hints.get(each.name))
            default = "(required)" if each.required else f"= {each.default}" * (each.default not in (None, False))
            yield " ".join(filter(None, [name, "/".join(words) + repeats, choices, default]))


def _keys(prefix, kind, shipped):
    fields = {each.name: each for each in dataclasses.fields(kind)}
    for name, hint in sorted(field_types(kind).items()):
        if kind is Config and name in OPTIONS:
            continue
        field, parts = fields[name], list(_parts(hint))
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        default = shipped.get(name, default)
        plain = default is not dataclasses.MISSING and not dataclasses.is_dataclass(default)
        yield " ".join(filter(None, [prefix + name, _choices(hint), plain and f"= {json.dumps(default)}"]))
        for part in parts if name != "trackers" else ():
            if inspect.isclass(part) and dataclasses.is_dataclass(part):
                yield from _keys(f"{prefix}{name}.", part, {})


def _choices(hint):
    literals = [each for part in _parts(hint) if typing.get_origin(part) is typing.Literal for each in part.__args__]
    enums = [each.value for part in _parts(hint) if isinstance(part, enum.EnumType) for each in part]
    return f"({'|'.join(dict.fromkeys(map(str, literals + enums)))})" * bool(literals + enums)


def _parts(hint):
    yield hint
    for each in typing.get_args(hint):
        yield from _parts(each)


def config_lines():
    top = read_layer(CONF_DIR / "config.yaml").tree
    yield from _keys("", Config, top)
    for group, options in OPTIONS.items():
        yield f"{group} = {json.dumps(top[group])}"
        for option in sorted(options):
            shipped = read_layer(CONF_DIR / group / f"{option}.yaml").tree
            yield from _keys(f"{group}={option}: ", option_class(group, option), shipped)
    for name in TRACKERS:
        yield from (f"trackers=[{name}]", *_keys(f"trackers=[{name}]: ", option_class("tracker", name), {}))
    yield from sorted(f"{path.parent.name}={path.stem}" for path in CONF_DIR.glob("*/*.yaml"))


def describe():
    parts = {"Python": python_lines(), "Commands": command_lines(), "Config": config_lines()}
    return "\n".join(f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in parts.items())


if __name__ == "__main__":
    SNAPSHOT.write_text(describe())
