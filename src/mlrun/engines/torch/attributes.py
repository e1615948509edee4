"""What training changes in a module besides its `state_dict`: counters, histories, carried tensors, generators.

Only what differs from the objects as they were built is saved, since a resume builds them again.
"""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from mlrun.engines.torch.attribute_tree import Node, Place, Reader, Skip
from mlrun.engines.torch.attribute_writer import Writer
from mlrun.engines.torch.devices import CPU
from mlrun.redaction import redact_secrets

log = logging.getLogger(__name__)

_CONTAINERS = ("sequence", "dict", "object", "stateful")
_UNSAVED = ("other", "ignored")


class Attributes:
    """Watches the objects in `roots`, and all that they hold, from now on. `skip` picks attributes to leave alone."""

    def __init__(self, roots: Mapping[str, Any], skip: Skip = lambda owner, name, value: False) -> None:
        self._roots = dict(roots)
        self._reader = Reader(self._roots, skip)
        self._built = self._remade = self._reader.read()

    def changes(self) -> list[Any] | None:
        """For `pack`, or None if nothing has changed. It holds copies, and equal objects give equal bytes."""
        return _difference(self._built, self._reader.read())

    def restore(self, changes: list[Any] | None, device: torch.device = CPU, only: str | None = None) -> None:
        """Makes the objects as they were when `changes` was taken. Tensors that were off the CPU go to `device`.

        With `only`, the other roots stay as they are.
        """
        wanted, now = _applied(self._built, changes), self._reader.read()
        if only:
            wanted = dataclasses.replace(now, parts=now.parts | {only: wanted.parts[only]})
        if wanted != now:
            Writer(self._roots, device).write(wanted, now, dict(self._roots), ())

    def changed(self) -> list[str]:
        """The attributes that `changes` covers, as in `model.cell.hidden`."""
        return [".".join(map(str, place)) for place in _places(self._built, self.changes(), ())]

    def accept(self) -> None:
        """Notes that a resume makes all that exists now by itself, so that `unsaved` need not name it."""
        self._remade = self._reader.read()

    def unsaved(self) -> list[str]:
        """What has changed and cannot be saved, as in `model.batches (generator)`."""
        lost = _lost(self._remade, self._reader.read(), ())
        return [f"{'.'.join(map(str, place))} ({kind})" for place, kind in lost]


def say_unsaved(names: Iterable[str]) -> None:
    if listed := ", ".join(sorted(names)):
        log.warning(
            "Training changes %s, which no checkpoint can hold, so a resumed run may differ from an unbroken one. "
            "If that matters, keep it as numbers, text, tensors or generators, in lists and dicts.",
            listed,
        )


def _difference(old: Node | None, new: Node) -> list[Any] | None:
    if old == new and (old is None or list(_order(old)) == list(_order(new))):
        return None
    if old is not None and old.kind in _UNSAVED and new.kind in _UNSAVED:
        return None
    if old is None or not _patchable(old, new):
        return _whole(new)
    parts = {key: part for key, part in new.parts.items() if key in old.parts or _is_listed(part, new)}
    changed = {key: change for key, part in parts.items() if (change := _difference(old.parts.get(key), part))}
    removed = [key for key in old.parts if key not in new.parts]
    return ["patch", changed, removed] if changed or removed else None


def _order(node: Node) -> Iterator[Any]:
    """Every key, since Python's dicts compare equal in any order."""
    for key, part in node.parts.items():
        if part.parts:
            yield from _order(part)
        yield key


def _patchable(old: Node, new: Node) -> bool:
    if new.kind not in _CONTAINERS or (old.kind, old.detail) != (new.kind, new.detail):
        return False
    kept = [key for key in old.parts if key in new.parts]
    return new.kind == "object" or kept == list(new.parts)[: len(kept)]


def _is_listed(part: Node, owner: Node) -> bool:
    """A restore leaves alone an attribute that is not listed and cannot be saved. An item needs its place held."""
    return owner.kind != "object" or part.kind not in _UNSAVED


def _whole(node: Node) -> list[Any]:
    if node.kind in (*_UNSAVED, "bulk") or _is_secret(node):
        return ["ignored", None, {}, None]  # a restore keeps what it finds there
    value, detail = node.value, node.detail
    if torch.is_tensor(value) and node.kind == "array":
        value, detail = value.detach().to(CPU, copy=True), value.is_cpu
    elif isinstance(value, np.ndarray):
        value = value.copy()
    parts = {key: _whole(part) for key, part in node.parts.items() if _is_listed(part, node)}
    return [node.kind, detail, parts, value]


def _applied(old: Node | None, change: list[Any] | None) -> Node:
    if change is None:
        return old or Node("ignored")
    if change[0] != "patch":
        kind, detail, parts, value = change
        # No stamp equals this one, so the value is always written.
        return Node(kind, detail, {key: _applied(None, part) for key, part in parts.items()}, object(), value)
    if old is None or old.kind not in _CONTAINERS:  # the code has changed since
        return old or Node("ignored")
    _, changed, removed = change
    parts = {key: part for key, part in old.parts.items() if key not in removed}
    parts |= {key: _applied(old.parts.get(key), part) for key, part in changed.items()}
    if old.kind == "sequence":
        parts = {index: parts.get(index, Node("ignored")) for index in range(max(parts, default=-1) + 1)}
    return dataclasses.replace(old, parts=dict(sorted(parts.items())) if old.kind == "object" else parts)


def _places(old: Node | None, change: list[Any] | None, place: Place) -> Iterator[Place]:
    if change and change[0] == "patch" and old and (old.kind == "object" or not place):
        for key, part in change[1].items():
            yield from _places(old.parts.get(key), part, (*place, key))
        yield from ((*place, key) for key in change[2])
    elif change:
        yield place


def _lost(old: Node | None, new: Node, place: Place) -> Iterator[tuple[Place, str]]:
    if old == new:
        return
    replaced = old is None or (old.kind, old.detail) != (new.kind, new.detail)
    if new.kind == "other":
        yield place, new.detail
    elif _is_secret(new):
        yield place, "secret"
    elif replaced and (new.kind == "stateful" or (new.kind == "object" and not new.value)):
        yield place, new.detail.rpartition(":")[2].rpartition(".")[2]
    else:
        for key, part in new.parts.items():
            yield from _lost(old.parts.get(key) if old else None, part, (*place, key))


def _is_secret(node: Node) -> bool:
    return isinstance(node.value, str) and redact_secrets(node.value) != node.value
