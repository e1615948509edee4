"""Resolving a config's interpolations with OmegaConf, and noting which values came from the environment."""

import contextlib
import functools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mlrun.config.interpolation import (
    DEFERRED,
    LENGTHS,
    Spelt,
    Written,
    children,
    deferred,
    leaves,
    map_leaves,
    map_text,
)
from mlrun.errors import suggest
from mlrun.settings import Origins, SettingError, join_key

LATE = ("data:input_shape", "data:num_outputs", "run:dir", *LENGTHS)
_RESOLVERS = threading.Lock()  # OmegaConf's are global
_NO_DEFAULT = object()


@dataclass
class Resolved:
    tree: dict[str, Any]
    # For each key whose value came from the environment: that value with its variables deferred, or else, where
    # they were decoded or named a key, as it was written. And their names.
    symbolic: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, set[str]] = field(default_factory=dict)


def resolve(tree: dict[str, Any], origins: Origins) -> Resolved:
    flat = dict(leaves(tree))
    for key, value in flat.items():
        if value == "???":
            raise SettingError(key, f"is ???, so it must be given. Add {key}=VALUE.", origins)
    if not any(isinstance(value, str) and "${" in value for value in flat.values()):
        return Resolved(tree)
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    from mlrun.config.limits import check_expansion

    check_expansion(flat, origins)
    resolver = _Resolver()
    numbers = map_leaves(tree, lambda _, leaf: float(leaf) if isinstance(leaf, Spelt) else leaf)  # it takes no subclass
    try:
        with resolver.registered():
            resolver.found.tree = resolver.section(tree, OmegaConf.create(numbers), "")
    except (OmegaConfBaseException, RecursionError) as error:
        key = resolver.key or re.sub(r"\[(\d+)\]", r".\1", getattr(error, "full_key", None) or "An interpolation")
        if resolver.unset:
            problem = f"needs the environment variable {resolver.unset}, which is not set. Export it."
        else:
            cause = str(error).partition("\n")[0].rstrip(".")[:300]
            problem = f"cannot be resolved: {cause}. For the text itself, write \\${{."
        raise SettingError(key, problem, origins) from None
    return resolver.found


class _Resolver:
    def __init__(self) -> None:
        self.found, self.key = Resolved({}), ""
        self.unset: str | None = None
        self._read: set[str] = set()
        self._symbolic = False

    @contextlib.contextmanager
    def registered(self) -> Iterator[None]:
        """Puts back what was there, since the caller may be a Hydra application with resolvers of its own."""
        from omegaconf import OmegaConf
        from omegaconf.basecontainer import BaseContainer

        ours: dict[str, Callable[..., Any]] = {
            "data": lambda name: _late(f"data:{name}"),
            "run": lambda name: _late(f"run:{name}"),
            "hydra": _hydra_value,
            "now": functools.cache(lambda form: time.strftime(form)),
            "oc.env": self._variable,
        }
        with _RESOLVERS:
            theirs = dict(BaseContainer._resolvers)  # OmegaConf has no public way to read one
            try:
                for name, resolver in ours.items():
                    OmegaConf.register_new_resolver(name, resolver, replace=True)
                yield
            finally:
                BaseContainer._resolvers = theirs

    def section(self, written: Any, node: Any, key: str) -> Any:
        """`node` is OmegaConf's copy of the section or list `written`."""
        section = written.copy()
        for name, item in children(written):
            if isinstance(item, dict | list):
                section[name] = self.section(item, node[name], join_key(key, name))
            elif isinstance(item, str) and "${" in item:
                self.key = join_key(key, name)
                section[name] = self._value(item, node, name)
        return section

    def _value(self, text: str, holder: Any, name: Any) -> Any:
        from omegaconf.errors import OmegaConfBaseException

        self._read, self._symbolic = set(), False
        value = _looked_up(holder, name)
        if self._read:
            self.found.variables[self.key], self.found.symbolic[self.key] = self._read, Written(text)
            self._read, self._symbolic = set(), True
            with contextlib.suppress(OmegaConfBaseException):
                symbolic = _looked_up(holder, name)
                if map_text(symbolic, with_variables) == value:
                    self.found.symbolic[self.key] = symbolic
            self.unset = None
        return value

    def _variable(self, name: Any, default: Any = _NO_DEFAULT) -> str | None:
        """The resolver for `oc.env`, which notes each variable that is read."""
        if name in os.environ:
            self._read.add(name)
            return deferred(f"oc.env:{name}") if self._symbolic else os.environ[name]
        if default is _NO_DEFAULT:
            self.unset = name
            raise KeyError(name)
        return None if default is None else str(default)


def variable_of(reference: str) -> str | None:
    return reference.removeprefix("oc.env:") if reference.startswith("oc.env:") else None


def with_variables(text: str) -> str:
    return DEFERRED.sub(lambda match: os.environ.get(variable_of(match[1]) or "", match[0]), text)


def _looked_up(holder: Any, name: Any) -> Any:
    from omegaconf import OmegaConf

    value = holder[name]
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _late(name: str) -> str:
    if name not in LATE:
        raise ValueError(f"there is no ${{{name}}}. {suggest(name, LATE)}")
    return deferred(name)


def _hydra_value(name: str) -> str:
    if name in ("runtime.output_dir", "run.dir"):
        return _late("run:dir")
    if name != "runtime.cwd":
        raise ValueError("of Hydra's own values, there are only ${hydra:runtime.output_dir} and ${hydra:runtime.cwd}")
    return os.getcwd()
