"""The update Graph, run in place on flat arrays.

Most of an update is the same elementwise arithmetic for every parameter. Parameters whose arithmetic is equal are
laid side by side, so each operation is one call for all of them, on blocks that stay in the cache. Whatever else the
Graph computes (norms, the finite guard, buffers, rules that are not elementwise) runs first, as an ordinary Plan.
The results are the Graph's own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlrun.autograd.primitives import PRIMITIVES
from mlrun.engines.numpy.plan import Plan
from mlrun.graph import ELEMENTWISE, Arrays, Graph, State, UpdateProgram

_BLOCK_BYTES = 2**17  # a weight, its gradient, two slots and two temporaries then fit in 1 MiB of cache
_LINE_BYTES = 64  # vector loads that straddle two cache lines are a fifth slower
_LARGE_BYTES = 2**24  # from this size on, a second copy of a gradient costs more than reading it where it is
_FLUSH_EVERY = 64
_GRADIENT = "grad/model/"

# The role of one of a parameter's arrays (its name without the path), the position of a scalar node, or a Formula.
Operand = Any


class Formula(NamedTuple):
    ufunc: Callable[..., Any]  # or `_select`
    operands: tuple[Operand, ...]


class _NotElementwise(Exception):
    pass


class InPlaceUpdate:
    """Owns the State. A stacked Program's arrays have a row for each trial, and any other's have one row."""

    def __init__(self, program: UpdateProgram, state: State) -> None:
        graph, rest = program.update, dict(program.update.outputs)
        rows = graph.nodes[graph.inputs["active"]].size if "active" in graph.inputs else 1
        alike: dict[Any, list[str]] = {}
        for path in (name.removeprefix("model/") for name in program.trainable if name in rest):
            try:
                alone = path if state[f"model/{path}"].nbytes >= _LARGE_BYTES else None
                alike.setdefault((*_Reader(graph, path, rows).read(), alone), []).append(path)
            except _NotElementwise:
                continue
        self._bundles = [
            _Bundle(graph, commit, formulas, {path: state[f"model/{path}"] for path in paths}, rows)
            for (commit, formulas, _), paths in alike.items()
        ]
        self._held = {name: view for bundle in self._bundles for name, view in bundle.views.items()}
        self.gradients = {name: view for bundle in self._bundles for name, view in bundle.gradients.items()}
        scalars = {str(index): index for bundle in self._bundles for index in (bundle.commit, *bundle.scalars)}
        self._rest = [name for name in rest if name not in self._held]
        self._plan = Plan(Graph.of(graph.nodes, {name: rest[name] for name in self._rest} | scalars))
        self.state: State = {}
        self.load(state)

    def load(self, state: State) -> None:
        """Entries that are not yet in memory are read one at a time."""
        for name, view in self._held.items():
            view[...] = state[name]
        self.state = {
            name: self._held[name] if name in self._held else np.asarray(each) for name, each in state.items()
        }

    def snapshot(self) -> State:
        return self.state | {name: view.copy() for name, view in self._held.items()}

    def apply(self, inputs: Mapping[str, Any], number: int) -> Arrays:
        """Takes the update that follows `number` finished ones, and returns the Graph's reports."""
        results, reports = self._plan.run({**self.state, **inputs})[0], dict[str, np.ndarray]()
        for name in self._rest:
            # In the order that a checkpoint restores, since the order of a sum follows memory. A view may be of
            # something that is about to be overwritten.
            value = np.array(results[name], order="C", copy=results[name].base is not None or None)
            (self.state if name in self.state else reports)[name] = value
        for bundle in self._bundles:
            bundle.apply(inputs, results, flush=(number + 1) % _FLUSH_EVERY == 0)
        return reports


class _Reader:
    """Finds the Formula of each array of its weight's shape that the update writes for one parameter."""

    def __init__(self, graph: Graph, path: str, rows: int) -> None:
        self._graph, self._path, self._rows = graph, path, rows
        self._weight = weight = graph.nodes[graph.inputs[f"model/{path}"]]
        self._choices = {
            role: node
            for name, index in graph.outputs
            if (role := self._role(name))
            and ((node := graph.nodes[index]).shape, node.dtype) == (weight.shape, weight.dtype)
        }

    def read(self) -> tuple[int, tuple[tuple[str, Formula], ...]]:
        """The node that says whether to commit, and the Formulas by role."""
        if self._weight.size <= self._rows or "model/" not in self._choices:  # if small, it looks like a scalar
            raise _NotElementwise
        formulas: dict[str, Formula] = {}
        for role, choice in self._choices.items():
            formula = self._operand(choice.inputs[1])
            while not isinstance(formula, Formula) or formula in formulas.values():  # each role needs its own call
                formula = Formula(np.positive, (formula,))
            formulas[role] = formula
        return self._operand(self._choices["model/"].inputs[0]), tuple(formulas.items())

    def _role(self, name: str) -> str | None:
        role = name.removesuffix(self._path)
        is_slot = role.startswith("optimizer/") and role.endswith("/") and role.count("/") == 2
        return role if is_slot or role in ("model/", _GRADIENT) else None

    def _operand(self, index: int) -> Operand:
        """Booleans are kept as 0 and 1 in the weight's dtype."""
        node, weight = self._graph.nodes[index], self._weight
        if node.size <= self._rows:
            return self._operand(node.inputs[0]) if node.op == "reshape" else index
        if node.op == "input" and (role := self._role(node.options["name"])) in (_GRADIENT, *self._choices):
            return role
        if node.op not in ELEMENTWISE or node.shape != weight.shape or node.dtype not in (weight.dtype, "bool"):
            raise _NotElementwise
        if node.op == "cast" and self._graph.nodes[node.inputs[0]].dtype == "bool":
            return self._operand(node.inputs[0])
        forward = _select if node.op == "where" else PRIMITIVES[node.op].forward
        if forward is not _select and not isinstance(forward, np.ufunc):
            raise _NotElementwise
        return Formula(forward, tuple(map(self._operand, node.inputs)))


class _Bundle:
    """Parameters that share their Formulas: one flat array for each role, and the calls bound to its blocks.

    A large parameter is alone in one. Its gradient has no flat array, and is copied into the cache a block at a time.
    """

    def __init__(
        self, graph: Graph, commit: int, formulas: Sequence[tuple[str, Formula]], weights: Arrays, rows: int
    ) -> None:
        self.commit = commit
        path, first = next(iter(weights.items()))
        dtype, self._shape = first.dtype, (rows, sum(weight.size // rows for weight in weights.values()))
        self._large = _GRADIENT + path if first.nbytes >= _LARGE_BYTES else None
        self._flat = {role: _aligned(self._shape, dtype) for role, _ in formulas}
        self.views = {name: view for role, flat in self._flat.items() for name, view in _views(role, flat, weights)}
        gradient = None if self._large else _aligned(self._shape, dtype)
        self.gradients = {} if gradient is None else dict(_views(_GRADIENT, gradient, weights))
        steps, temporaries = _schedule(formulas)
        # Stored runs with `clip_value` were never flushed, and must go on to the same bytes.
        self._flushes = all(call is not _select for call, _ in steps)
        used = (each for _, operands in steps for each in operands if isinstance(each, int))
        self.scalars = {index: np.empty(rows, dtype) for index in used}
        self._scalars = [
            (str(index), column.reshape(graph.nodes[index].shape) if graph.nodes[index].size == rows else column)
            for index, column in self.scalars.items()
        ]
        self._blocks: list[tuple[tuple[slice, slice], np.ndarray, Sequence[Callable[[], Any]]]] = []
        scratch = _aligned((temporaries + 1, _BLOCK_BYTES // dtype.itemsize), dtype)
        for block in _blocks(self._shape, scratch.shape[1]):
            places: dict[Operand, np.ndarray] = {role: flat[block] for role, flat in self._flat.items()}
            like = places["model/"]
            places |= {(number,): each[: like.size].reshape(like.shape) for number, each in enumerate(scratch)}
            places[_GRADIENT] = places[temporaries,] if gradient is None else gradient[block]
            for index, column in self.scalars.items():
                places[index] = column[block[0]].reshape((-1, 1) if len(like) > 1 else ())
            calls = [partial(call, *(places[each] for each in given), out=places[out]) for call, (*given, out) in steps]
            self._blocks.append((block, places[_GRADIENT], calls))

    def apply(self, inputs: Mapping[str, Any], results: Arrays, flush: bool) -> None:
        commit = results[str(self.commit)]
        committed = np.count_nonzero(commit)
        if not committed:
            return
        spared = [(flat, flat[~commit]) for flat in self._flat.values()] if committed < commit.size else []
        for name, view in self.gradients.items():
            if inputs[name] is not view:
                view[...] = inputs[name]
        for name, column in self._scalars:
            column[...] = results[name]
        large = inputs[self._large].reshape(self._shape) if self._large else None
        for block, gradient, calls in self._blocks:
            if large is not None:
                gradient[...] = large[block]
            for call in calls:
                call()
        if flush and self._flushes:
            for flat in self._flat.values():
                _flush_to_zero(flat)
        for flat, before in spared:
            flat[~commit] = before


def _select(condition: np.ndarray, x: np.ndarray, y: np.ndarray, out: np.ndarray) -> None:
    out[...] = np.where(condition, x, y)


def _aligned(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    size = shape[0] * shape[1] * dtype.itemsize
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _LINE_BYTES :][:size].view(dtype).reshape(shape)


def _views(role: str, flat: np.ndarray, weights: Arrays) -> Iterator[tuple[str, np.ndarray]]:
    start = 0
    for path, weight in weights.items():
        end = start + weight.size // len(flat)
        yield role + path, flat[:, start:end].reshape(weight.shape)
        start = end


def _blocks(shape: tuple[int, ...], limit: int) -> list[tuple[slice, slice]]:
    """Several whole rows, or parts of one, with at most `limit` elements."""
    rows, columns = shape
    height, width = max(1, limit // columns), -(-columns // -(-columns // limit))
    width += -width % _LINE_BYTES  # so that every block of a row is aligned as its first is
    return [
        (slice(top, top + height), slice(left, left + width))
        for top in range(0, rows, height)
        for left in range(0, columns, width)
    ]


def _schedule(formulas: Sequence[tuple[str, Formula]]) -> tuple[list[tuple[Any, list[Operand]]], int]:
    """Each call with its operands, the destination last, and how many temporaries they name, as 1-tuples."""
    order: dict[Formula, None] = {}

    def visit(formula: Operand) -> None:
        if isinstance(formula, Formula) and formula not in order:
            for operand in formula.operands:
                visit(operand)
            order[formula] = None

    for _, formula in formulas:
        visit(formula)
    last_reader = {operand: position for position, formula in enumerate(order) for operand in formula.operands}
    roles = {formula: role for role, formula in formulas}
    steps, late = [], []
    places: dict[Formula, Operand] = {}
    free: list[Operand] = []
    count = 0
    for position, formula in enumerate(order):
        operands = [places.get(each, each) for each in formula.operands]
        read = (each for each in dict.fromkeys(formula.operands) if each in places and each not in roles)
        free += [places[each] for each in read if last_reader[each] == position]
        role = roles.get(formula)
        if role and last_reader.get(role, -1) <= position:
            places[formula] = role
        else:
            places[formula], count = (free.pop(), count) if free else ((count,), count + 1)
            late += [(np.positive, [places[formula], role])] if role else []  # the old value is still to be read
        steps.append((formula.ufunc, [*operands, places[formula]]))
    return steps + late, count


def _flush_to_zero(flat: np.ndarray) -> None:
    """A dead unit's momentum decays into the subnormal numbers and stays there, where CPUs are many times slower.

    The margin is more than a momentum of 0.9 loses between flushes. In float32 the limit is 8e-34.
    """
    limit = np.finfo(flat.dtype).smallest_normal * 2**16
    for block in _blocks(flat.shape, _BLOCK_BYTES):
        np.copyto(flat[block], 0, where=np.abs(flat[block]) < limit)
