"""Gives objects the values that a tree from `attribute_tree` describes."""

import collections
import copy
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mlrun.engines.torch.attribute_tree import BUFFER, GENERATORS, WEIGHT, Node, Place, attributes_of, named, registered


class Writer:
    """Makes objects what a description says. Those that others may hold, such as generators, are changed in place."""

    def __init__(self, roots: Mapping[str, Any], device: torch.device) -> None:
        self._accelerator = device
        self._made = dict(registered(roots).values())
        self._taken: set[int] = set()

    def write(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        """`old` describes `current`, the value that is in this place now."""
        if node.kind == "same":
            return self._made.get(node.detail, current)
        if node.kind in ("other", "ignored"):
            return current
        lists = type(current) is list and old and {old.kind, node.kind} <= {"numbers", "sequence"}
        if lists and node.kind == "sequence" and old and old.kind == "numbers":
            old = Node("sequence", ["builtins:list", None])
        reusable = old and (old.kind == node.kind or lists) and id(current) not in self._taken
        value = getattr(self, f"_{node.kind}")(node, old if reusable else None, current if reusable else None, place)
        self._made[place] = value
        return value

    def _plain(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        return node.value

    _bulk = _plain

    def _numbers(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        if current is None:
            return list(node.value)
        self._taken.add(id(current))
        current[:] = node.value
        return current

    def _set(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        return current if node == old else frozenset(node.value) if node.detail else set(node.value)

    def _named(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        return named(node.detail)

    def _device(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        return current if node == old else self._device_of(node.detail)

    def _device_of(self, on_cpu: bool) -> torch.device:
        return torch.device("cpu") if on_cpu else self._accelerator

    def _array(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        if old and old.stamp == node.stamp:
            return current
        if not torch.is_tensor(node.value):
            return node.value.copy()
        if torch.is_tensor(current) and current.requires_grad and current.is_leaf:  # an optimizer may hold it
            current.data = node.value.detach().to(current.device, copy=True)
            return current
        built = node.detail is None and torch.is_tensor(current)  # perhaps before the module was moved
        return node.value.detach().to(current.device if built else self._device_of(node.detail is not False), copy=True)

    def _generator(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        kind, on_cpu = node.detail
        generator, _, set_state = GENERATORS[kind]
        if old is None or old.detail[0] != kind:
            if kind == "numpy":
                current = np.random.Generator(getattr(np.random, node.value["bit_generator"])())
            else:
                current = torch.Generator(self._device_of(on_cpu)) if kind == "torch" else generator()
        if kind != "torch" or on_cpu == (current.device.type == "cpu"):  # a GPU's state fits no other device
            set_state(current, node.value)
        self._taken.add(id(current))
        return current

    def _stateful(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        if old and old.detail == node.detail and old != node:
            (key,) = node.parts
            state = copy.copy(current.state_dict())
            current.load_state_dict(self.write(node.parts[key], old.parts[key], state, (*place, "state")))
        return current

    def _sequence(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        held = dict(enumerate(current)) if old else {}
        self._taken.add(id(current) if old and not isinstance(current, tuple) else 0)
        items = list(self._parts(node, old, held, place).values())
        name, maxlen = node.detail
        if old and old.detail == node.detail:
            if len(items) == len(held) and all(map(operator.is_, items, current)):
                return current
            if not isinstance(current, tuple):
                current.clear()
                current.extend(items)
                return current
        kind: Any = type(current) if old and old.detail == node.detail else named(name) or tuple
        if issubclass(kind, collections.deque):
            return kind(items, maxlen)
        return kind._make(items) if hasattr(kind, "_make") else kind(items)

    def _dict(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        if old is None or old.detail[0] != node.detail[0]:
            old, current = None, (named(node.detail[0]) or dict)()
            if node.detail[1]:
                current.default_factory = named(node.detail[1])
        self._taken.add(id(current))
        self._made[place] = current
        items = self._parts(node, old, current, place)
        if list(items) != list(current):
            current.clear()
        for key, item in items.items():
            if key not in current or current[key] is not item:
                current[key] = item
        return current

    def _object(self, node: Node, old: Node | None, current: Any, place: Place) -> Any:
        if old is None or old.detail != node.detail:
            kind = named(node.detail)
            if not node.value or kind is None:
                return current
            old, current = None, kind.__new__(kind)
            if isinstance(current, torch.nn.Module):
                torch.nn.Module.__init__(current)
        self._taken.add(id(current))
        self._made[place] = current
        held = attributes_of(current, weights=True)
        for name, value in self._parts(node, old, held, place).items():
            absent = name not in held and value is None and node.parts[name].kind != "plain"
            if not absent and (name not in held or value is not held[name]):
                _set_attribute(current, name, value)
        for name in old.parts.keys() - node.parts.keys() if old else ():
            if old and old.parts[name].kind not in ("other", "ignored"):
                getattr(current, "__dict__", {}).pop(name, None)
        return current

    def _parts(self, node: Node, old: Node | None, held: Mapping[Any, Any], place: Place) -> dict[Any, Any]:
        before = old.parts if old else {}
        return {
            key: self.write(part, before.get(key), held.get(key), (*place, key)) for key, part in node.parts.items()
        }


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    """Without `__setattr__`, which frozen dataclasses, loaders and metrics use to refuse."""
    if name.endswith(WEIGHT):
        name = name.removesuffix(WEIGHT)
        if owner._parameters.get(name) is None:
            owner._buffers[name] = value
        elif value is not None:
            owner._parameters[name].data = value
    elif name.endswith(BUFFER):
        vars(owner).pop(name.removesuffix(BUFFER), None)
        owner.register_buffer(name.removesuffix(BUFFER), value, persistent=False)
    elif isinstance(owner, torch.nn.Module) and (name in owner._modules or isinstance(value, torch.nn.Module)):
        torch.nn.Module.__setattr__(owner, name, value)
    elif name in getattr(owner, "__dict__", ()):
        vars(owner)[name] = value
    else:
        object.__setattr__(owner, name, value)
