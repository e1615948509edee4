"""The one process-wide state of graph building.

As in the SDK, `in_sequence`, `ipu` and `name_scope` do not restore it when an exception passes through them.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import TYPE_CHECKING, Iterator

if TYPE_CHECKING:
    from .graph import Graph, Op
    from .ir import Ir


class Context:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.graphs: list[Graph] = []
        self.scopes: list[str] = []
        self.ipu = 0
        self.in_sequence: bool | None = None
        self._last_in_sequence: dict[Graph, list[Op]] = {}
        self._unordered_since: dict[Graph, list[Op]] = {}

    def set_in_sequence(self, mode: bool | None) -> None:
        self.in_sequence = mode
        if mode is None:
            self._last_in_sequence.clear()
            self._unordered_since.clear()

    def order(self, graph: Graph, op: Op) -> None:
        """Ops under in_sequence(False) form one block: free among themselves, but in sequence with the rest."""
        if self.in_sequence is None:
            return
        op.after.extend(self._last_in_sequence.get(graph, ()))
        if self.in_sequence:
            op.after.extend(self._unordered_since.pop(graph, ()))
            self._last_in_sequence[graph] = [op]
        else:
            self._unordered_since.setdefault(graph, []).append(op)


CONTEXT = Context()


def get_current_graph() -> Graph:
    if not CONTEXT.graphs:
        raise RuntimeError("No graph is selected. Build inside `with ir.main_graph:` or through ir.create_graph.")
    return CONTEXT.graphs[-1]


def get_ir() -> Ir:
    return get_current_graph().ir


def get_main_graph() -> Graph:
    return get_ir().main_graph


gcg, gir, gmg = get_current_graph, get_ir, get_main_graph


@contextmanager
def in_sequence(mode: bool | str = True) -> Iterator[bool | None]:
    if mode is None:
        raise TypeError("in_sequence does not take None. Use False.")
    if not isinstance(mode, bool) and mode != "pass":
        raise ValueError(f"in_sequence takes True, False or 'pass', not {mode!r}.")
    previous = CONTEXT.in_sequence
    CONTEXT.set_in_sequence(mode if isinstance(mode, bool) else None)
    yield CONTEXT.in_sequence
    CONTEXT.set_in_sequence(previous)


@contextmanager
def ipu(ipu: int) -> Iterator[int]:
    previous, CONTEXT.ipu = CONTEXT.ipu, ipu
    yield ipu
    CONTEXT.ipu = previous


@contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    CONTEXT.scopes.append(name)
    yield list(CONTEXT.scopes)
    CONTEXT.scopes.pop()
