"""Finds the op whose own backward is wrong, by checking each alone on the values that it really met."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mlrun.checks.differences import Subject, along, compare, measure_slope, nudged
from mlrun.data.keys import stream
from mlrun.errors import is_users_file
from mlrun.graph import Arrays, Graph


@dataclass(frozen=True)
class Op:
    name: str
    place: str
    inputs: Arrays  # those that need a gradient
    forward: Callable[[Arrays], np.ndarray]
    backward: Callable[[Arrays, np.ndarray], Arrays]


class ModelSubject(Subject, Protocol):
    """A model's loss on one batch, as a function of its trained weights."""

    unreached: Collection[str]  # the weights that get no gradient

    @property
    def graph(self) -> Graph | None:
        """None unless the loss is made of mlrun's primitives."""

    def ops(self) -> Iterable[Op]:
        """In the order in which to suspect them."""

    def notes(self) -> list[str]:
        """What the check had to allow for."""


@dataclass(frozen=True)
class Fault:
    op: str
    place: str
    argument: str
    expected: float | None  # None where the gradient is not finite
    got: float | None
    hint: str

    def __str__(self) -> str:
        where = f" ({self.place})" if self.place else ""
        if self.expected is None:
            return f"The backward of {self.op}{where} gives {self.argument} a gradient that is not finite."
        slopes = f"along a random direction, expected {self.expected:.6g} but got {self.got:.6g}"
        return f"The backward of {self.op}{where} is wrong for {self.argument}: {slopes}. {self.hint}".strip()


def defined_at(function: Any) -> str:
    """The file and line of one of the user's functions; nothing for a library's."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code and is_users_file(code.co_filename) else ""


def custom_place(backward: Any, called_at: str) -> str:
    return "; called at ".join(filter(None, (defined_at(backward), called_at)))


def in_layer(place: str, path: str | None) -> str:
    return f"{place}, in the layer '{path}'" if path else place


def stop_note(place: str) -> str:
    return f"The gradient is stopped at {place}, so what passes there counts as a constant."


class _Alone:
    """An op's output, summed with random weights."""

    def __init__(self, op: Op, seed: int) -> None:
        self.op, self.start = op, op.inputs
        out = op.forward(op.inputs)
        self._counted = np.isfinite(out)  # masked scores are minus infinity
        self.weights = np.asarray(stream(seed, "weights").normal(size=out.shape) * self._counted)

    def gradient(self, point: Arrays) -> Arrays:
        return self.op.backward(point, self.weights)

    def value(self, point: Arrays) -> float:
        return float(np.vdot(self.weights, np.where(self._counted, self.op.forward(point), 0)))


def first_fault(ops: Iterable[Op], seed: int, full: bool = False) -> Fault | None:
    with np.errstate(all="ignore"):
        for op in ops:
            alone = _Alone(op, seed)
            for name, finding in compare(alone, seed, full).items():
                if not finding.finite:
                    return Fault(op.name, op.place, name, None, None, "")
                if finding.wrong:
                    return Fault(op.name, op.place, name, *finding.wrong, _hint(alone, name, seed))
    return None


def _hint(alone: _Alone, name: str, seed: int) -> str:
    point = nudged(alone.start, seed, 1)
    grad, centre = alone.gradient(point)[name], alone.value(point)
    directions = [stream(seed, "hint", number).normal(size=grad.shape) for number in range(6)]
    size = float(np.linalg.norm(grad))
    lines = [along(alone, point, name, direction) for direction in directions]
    expected = np.array([measure_slope(line, centre, size, max(size, abs(centre))).value for line in lines])

    def factor(candidate: np.ndarray) -> float | None:
        """What the true gradient would have to be multiplied by to give the candidate, if anything."""
        got = np.array([np.vdot(candidate, direction) for direction in directions])
        best = float(got @ expected / (expected @ expected))
        return best if np.linalg.norm(got - best * expected) <= 1e-4 * np.linalg.norm(got) else None

    ratio, copies = factor(grad), alone.weights.size / max(grad.size, 1)
    if not grad.any():
        return "It gives no gradient there, but the output depends on it."
    if copies > 1 and ((ratio and math.isclose(ratio * copies, 1, rel_tol=1e-4)) or _ignores_rows(alone, point, name)):
        return f"It is broadcast from {grad.shape} to {alone.weights.shape}, so its gradient must be summed over that."
    if ratio is not None and math.isclose(ratio, -1, rel_tol=1e-4):
        return "The sign is wrong."
    if ratio is not None and grad.size > 1:
        return f"It is {ratio:.4g} times what it should be."
    if grad.ndim > 1:
        swapped = (*grad.shape[:-2], grad.shape[-1], grad.shape[-2])
        if math.isclose(factor(grad.reshape(swapped).swapaxes(-1, -2)) or 0, 1, rel_tol=1e-4):
            return "It is transposed."
    return ""


def _ignores_rows(alone: _Alone, point: Arrays, name: str) -> bool:
    """Whether the gradient comes from one row of the output alone."""
    if len(alone.weights) < 2:
        return False
    grad = alone.gradient(point)[name]
    for row in (0, -1):
        only = np.zeros_like(alone.weights)
        only[row] = alone.weights[row]
        if np.array_equal(alone.op.backward(point, only)[name], grad):
            return True
    return False
