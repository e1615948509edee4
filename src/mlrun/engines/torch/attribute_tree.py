"""Describes Python objects as a tree of plain values, which `attributes` compares and stores."""

import argparse
import collections
import enum
import functools
import io
import logging
import operator
import random
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils import data

from mlrun.engines.torch.shard_group import local

Place = tuple[Any, ...]  # the keys that lead to a value
Skip = Callable[[Any, str, Any], bool]  # of an attribute's owner, name and value

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_SEQUENCES = (list, tuple, collections.deque)
_OPEN = (torch.nn.Module, data.Dataset, data.Sampler, data.DataLoader, types.SimpleNamespace, argparse.Namespace)
_STATELESS = (io.IOBase, logging.Logger, weakref.ref, types.ModuleType, torch.utils.hooks.RemovableHandle)
_CLOSED_PACKAGES = {"torch", "lightning", "pytorch_lightning", "mlrun", *sys.stdlib_module_names} - {"__main__"}
_MODULE_INTERNALS = vars(torch.nn.Module()).keys() - {"training"} | {"_compiled_call_impl"}
_MODULE_INTERNALS |= {"_flat_weights", "_flat_weight_refs"}  # an RNN's list of its parameters, which it renews
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
BUFFER = " (buffer)"  # ends the name of a buffer that `state_dict` leaves out
WEIGHT = " (weight)"  # and of a weight in a module that no root has registered, such as a callback's average
# Data is too large to look through at every checkpoint. A longer container counts as unchanged while it holds the
# same objects, and a data set's larger array is compared by evenly spaced rows.
_MANY_ITEMS, _MANY_BYTES = 10_000, 2**20
# More new values than this in a data set are a cache of the data, which has no place in a checkpoint.
_CACHE_MEGABYTES, _BYTES_PER_ITEM = 16, 64

GENERATORS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "torch": (torch.Generator, torch.Generator.get_state, torch.Generator.set_state),
    "python": (random.Random, random.Random.getstate, random.Random.setstate),
    "legacy": (np.random.RandomState, np.random.RandomState.get_state, np.random.RandomState.set_state),
    "numpy": (
        np.random.Generator,
        lambda each: each.bit_generator.state,
        lambda each, state: setattr(each.bit_generator, "state", state),
    ),
}


@dataclass
class Node:
    """One value. Two are equal if nothing tells the values apart."""

    kind: str
    detail: Any = None  # what making the value takes, beside its parts and `value`
    parts: dict[Any, "Node"] = field(default_factory=dict)
    stamp: Any = None  # stands for `value` in comparisons
    value: Any = field(default=None, compare=False)  # for an object, whether it can be made from its parts


class Reader:
    """Describes the same objects again and again. The first description is of how they were built."""

    def __init__(self, roots: Mapping[str, Any], skip: Skip) -> None:
        self._roots, self._skip = roots, skip
        self._packages = {_package(type(each)) for each in roots.values()} - _CLOSED_PACKAGES
        self._root_ids = {id(each) for each in roots.values()}
        self._bulk: dict[int, tuple[list[Any], Node]] = {}
        self._seen: dict[int, tuple[Place, Any]] = {}
        self._registered: dict[int, tuple[Place, Any]] = {}
        self._data: dict[Place, Node] = {}  # data sets' attributes, as built
        self._caches: dict[int, Node] = {}
        self._first, self._sampling = True, False

    def read(self) -> Node:
        self._registered = registered(self._roots)
        self._seen = dict(self._registered)
        parts = {name: self._part(root, (name,)) for name, root in self._roots.items()}
        self._first, self._seen, self._registered = False, {}, {}
        return Node("dict", ["builtins:dict", None], parts)

    def _part(self, value: Any, place: Place) -> Node:
        """A module is described where it is registered, and anything else that can change where it is first met."""
        if type(value) in _PLAIN or isinstance(value, np.generic | PurePath):
            return Node("plain", stamp=(type(value), repr(value)), value=value)
        if isinstance(value, torch.device):
            return Node("device", value.type == "cpu")
        if isinstance(value, enum.Enum | torch.dtype | type | types.FunctionType | types.BuiltinFunctionType):
            name = name_of(value)
            return Node("named", name) if named(name) is value else _other(value)
        if isinstance(value, _STATELESS):
            return Node("ignored")
        if not isinstance(value, tuple | frozenset | types.MethodType):
            home, _ = self._seen.setdefault(id(value), (place, value))
            if home != place:
                return Node("same", home)
        if isinstance(value, torch.Tensor | np.ndarray):
            return self._array(value)
        if isinstance(value, (*_SEQUENCES, dict, set, frozenset)):
            return self._container(value, place)
        for kind, (generator, state_of, _) in GENERATORS.items():
            if isinstance(value, generator) and not isinstance(value, random.SystemRandom):
                state = state_of(value)
                on_cpu = not isinstance(value, torch.Generator) or value.device.type == "cpu"
                return Node("generator", [kind, on_cpu], stamp=repr(_listed(state)), value=state)
        return self._object(value, place)

    def _array(self, value: Any) -> Node:
        if isinstance(value, np.memmap) or torch.nn.parameter.is_lazy(value):
            return Node("ignored")
        if isinstance(value, np.ndarray) and value.dtype.kind not in "fiubcU":
            return _other(value)
        if torch.is_tensor(value) and (value.is_meta or value.is_quantized or value.layout != torch.strided):
            return _other(value)
        if torch.is_tensor(value) and (local(value) is not value or _is_freed(value)):
            return _other(value)  # a sharded parameter, or one whose gathered values have been freed
        rows = value[:: 1 + value.nbytes // _MANY_BYTES] if value.ndim and self._sampling else value
        stamp = str(value.dtype), tuple(value.shape), checksum(rows)
        if self._first and value.nbytes <= _MANY_BYTES:  # to go back to, if it is written in place
            value = value.detach().clone() if torch.is_tensor(value) else value.copy()
        return Node("array", stamp=stamp, value=value)

    def _container(self, value: Any, place: Place) -> Node:
        if len(value) > _MANY_ITEMS:
            items = [*value, *value.values()] if isinstance(value, dict) else list(value)
            if self._first:
                self._bulk[id(value)] = items, Node("bulk", stamp=id(value), value=value)
            before, node = self._bulk.get(id(value), ([], None))
            if node and len(before) == len(items) and all(map(operator.is_, before, items)):
                return node
        if isinstance(value, set | frozenset):
            if not all(map(_is_key, value)):
                return _other(value, len(value))
            return Node("set", isinstance(value, frozenset), stamp=frozenset(value), value=set(value))
        if type(value) is list and len(value) > 8 and {*map(type, value)} in ({int}, {float}):
            return Node("numbers", stamp=(type(value[0]), tuple(value)), value=list(value))
        if isinstance(value, _SEQUENCES):
            parts = {index: self._part(item, (*place, index)) for index, item in enumerate(value)}
            return Node("sequence", [name_of(type(value)), getattr(value, "maxlen", None)], parts)
        if not all(map(_is_key, value)):
            return _other(value, [self._glance(item) for item in value.values()])
        factory = value.default_factory if isinstance(value, collections.defaultdict) else None
        parts = {key: self._part(item, (*place, key)) for key, item in value.items()}
        return Node("dict", [name_of(type(value)), factory and name_of(factory)], parts)

    def _object(self, value: Any, place: Place) -> Node:
        kind = type(value)
        if isinstance(value, Iterator) and not isinstance(value, _OPEN) and is_library(kind):
            return _other(value, object())  # nothing shows how far it has come
        if id(value) in self._root_ids or isinstance(value, _OPEN) or self._is_plain(value):
            return Node("object", name_of(kind), self._attributes(value, place), value=_can_make(value))
        if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            return Node("stateful", name_of(kind), {"state_dict()": self._part(value.state_dict(), (*place, "state"))})
        attributes = getattr(value, "__dict__", {})
        return _other(value, {name: self._glance(item) for name, item in attributes.items()})

    def _is_plain(self, value: Any) -> bool:
        """Whether an object's attributes are its state: it is the user's, their model's library's, or draws numbers."""
        kind, generators = type(value), tuple(generator for generator, _, _ in GENERATORS.values())
        draws = any(isinstance(each, generators) for each in getattr(value, "__dict__", {}).values())
        return kind.__new__ is object.__new__ and (_package(kind) in self._packages or not is_library(kind) or draws)

    def _attributes(self, owner: Any, place: Place) -> dict[Any, Node]:
        is_module = isinstance(owner, torch.nn.Module)
        is_data = isinstance(owner, data.Dataset) or (hasattr(type(owner), "train_dataloader") and not is_module)
        parts = {}
        for name, value in sorted(attributes_of(owner, weights=id(owner) not in self._registered).items()):
            # A flag that says that hooks are installed must not outlive them.
            if self._skip(owner, name, value) or (isinstance(value, bool) and "hook" in name):
                parts[name] = Node("ignored")
            elif name.endswith(WEIGHT):  # training changes every row, so a few show it
                parts[name] = self._sampled(value, (*place, name))
            else:
                parts[name] = (self._data_part if is_data else self._part)(value, (*place, name))
        if is_module and not self._skip(owner, "_parameters", None):
            hooks = [hook for name in _HOOKS for hook in getattr(owner, name).values() if not is_library(hook)]
            watched = {"hooks": len(hooks), "parameters": sorted(owner._parameters)}
            parts |= {f"({name})": Node("other", "added", stamp=each) for name, each in watched.items() if each}
        return parts

    def _sampled(self, value: Any, place: Place) -> Node:
        outer, self._sampling = self._sampling, True
        node = self._part(value, place)
        self._sampling = outer
        return node

    def _data_part(self, value: Any, place: Place) -> Node:
        if id(value) in self._caches:
            return self._caches[id(value)]
        node = self._sampled(value, place)
        if self._first:
            self._data[place] = node
        elif _new_bytes(self._data.get(place), node) > _CACHE_MEGABYTES * 2**20:
            node = self._caches[id(value)] = Node("other", f"over {_CACHE_MEGABYTES} MB", {}, id(value), value)
        return node

    def _glance(self, value: Any) -> Any:
        """Enough of a library object's attribute to see that it has changed."""
        if isinstance(value, torch.Tensor | np.ndarray):
            return self._array(value).stamp
        return repr(value) if type(value) in _PLAIN else len(value) if type(value) in (list, dict) else None


def attributes_of(owner: Any, weights: bool) -> dict[str, Any]:
    """For a module, its submodules and the buffers that `state_dict` leaves out count too."""
    slots = [name for base in type(owner).__mro__ for name in vars(base).get("__slots__", ())]
    attributes = {name: getattr(owner, name) for name in slots if not name.startswith("__") and hasattr(owner, name)}
    attributes |= getattr(owner, "__dict__", {})
    if not isinstance(owner, torch.nn.Module):
        return attributes
    attributes = {name: value for name, value in attributes.items() if name not in _MODULE_INTERNALS}
    names = owner._non_persistent_buffers_set
    transient = {name + BUFFER: each for name, each in owner._buffers.items() if name in names}
    kept = {name: each for name, each in (owner._parameters | owner._buffers).items() if name not in names}
    attributes |= {name + WEIGHT: each for name, each in kept.items() if weights or each is None}
    return attributes | transient | dict(owner._modules.items())


def registered(roots: Mapping[str, Any]) -> dict[int, tuple[Place, Any]]:
    """By id, the place of each root, and of each module and weight that is registered in one."""
    found: dict[int, tuple[Place, Any]] = {id(root): ((name,), root) for name, root in roots.items()}
    for name, root in roots.items():
        for path, module in root.named_modules() if isinstance(root, torch.nn.Module) else ():
            place = (name, *path.split(".")) if path else (name,)
            found.setdefault(id(module), (place, module))
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    found.setdefault(id(tensor), ((*place, key), tensor))
    return found


def name_of(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{name_of(type(value))}.{value.name}"
    if isinstance(value, torch.dtype):
        return str(value).replace(".", ":")
    name = getattr(value, "__name__" if isinstance(value, types.BuiltinFunctionType) else "__qualname__", "")
    return f"{getattr(value, '__module__', None)}:{name}"


def named(name: str) -> Any:
    """A class, function or enum member from a module that is loaded already, or None. Nothing is imported."""
    module, _, path = name.partition(":")
    try:
        return operator.attrgetter(path)(sys.modules[module])
    except (KeyError, AttributeError):
        return None


def _can_make(value: Any) -> bool:
    """Whether an empty instance of its class, given its attributes, would be its equal."""
    weighted = isinstance(value, torch.nn.Module) and any(True for _ in chain(value.parameters(), value.buffers()))
    return named(name_of(type(value))) is type(value) and not weighted and not isinstance(value, data.DataLoader)


def _new_bytes(old: Node | None, new: Node) -> int:
    if old == new:
        return 0
    own = new.value.nbytes if new.kind == "array" else _BYTES_PER_ITEM
    if new.kind == "numbers" or (new.kind == "plain" and isinstance(new.value, str | bytes)):
        own += len(new.value) * (8 if new.kind == "numbers" else 1)
    return own + sum(_new_bytes(old.parts.get(key) if old else None, part) for key, part in new.parts.items())


def is_library(value: Any) -> bool:
    """Whether a class or function comes from Python itself or from an installed package."""
    return _is_installed(getattr(value, "__module__", None) or "builtins")


@functools.cache
def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in _CLOSED_PACKAGES or "site-packages" in file or "dist-packages" in file


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _other(value: Any, content: Any = None) -> Node:
    """Of a value that can be watched but not saved."""
    identity = (id(value.__self__), id(value.__func__)) if isinstance(value, types.MethodType) else id(value)
    return Node("other", type(value).__name__, stamp=(identity, content), value=value)


def _is_freed(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.untyped_storage().size()


def checksum(array: Any) -> int:
    if not torch.is_tensor(array):
        return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    flat = array.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return zlib.crc32(flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data)


def _is_key(value: Any) -> bool:
    return type(value) in _PLAIN or isinstance(value, np.number) or (type(value) is tuple and all(map(_is_key, value)))


def _listed(state: Any) -> Any:
    """A generator's state in a form that `repr` does not shorten."""
    if isinstance(state, dict | tuple):
        return [_listed(each) for each in (state.values() if isinstance(state, dict) else state)]
    return state.tolist() if isinstance(state, np.ndarray | torch.Tensor) else state
