"""What a primitive is. Operands arrive with equal dtypes and attributes in normal form; `Tensor` sees to both."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray
Gradients = Sequence[Array | None]


@dataclass(frozen=True)
class Primitive:
    name: str
    # forward(*inputs, **attrs) gives the output or, if `saves`, the output and what backward needs.
    forward: Callable[..., Any]
    # backward(grad, needs, kept, *inputs, **attrs) gives a gradient per input; `kept` is the output or what was saved.
    # It must not write to `grad`. None where the output has no gradient.
    backward: Callable[..., Gradients] | None = None
    saves: bool = False

    def run(self, inputs: Sequence[Array], attrs: Mapping[str, Any]) -> tuple[Array, Any]:
        result = self.forward(*inputs, **attrs)
        return result if self.saves else (result, result)

    def pull(
        self, grad: Array, needs: Sequence[bool], kept: Any, inputs: Sequence[Array], attrs: Mapping[str, Any]
    ) -> list[Array | None]:
        """The gradient of each needed input, with broadcasting undone here so that no rule has to."""
        assert self.backward is not None
        grads = self.backward(grad, needs, kept, *inputs, **attrs)
        return [
            None if not need or each is None else each if each.shape == value.shape else sum_to(each, value.shape)
            for each, need, value in zip(grads, needs, inputs, strict=False)
        ]


PRIMITIVES: dict[str, Primitive] = {}


def register(name: str, forward: Callable[..., Any], backward: Callable[..., Gradients], saves: bool = False) -> None:
    PRIMITIVES[name] = Primitive(name, forward, backward, saves)


class ByInput:
    """A backward that has a separate `rule(grad, out, *inputs, **attrs)` for each input, or None."""

    def __init__(self, rules: Sequence[Callable[..., Array] | None]) -> None:
        self.rules = rules

    def __call__(self, grad: Array, needs: Sequence[bool], out: Array, *inputs: Array, **attrs: Any) -> Gradients:
        pairs = zip(self.rules, needs, strict=False)
        return [rule(grad, out, *inputs, **attrs) if need and rule else None for rule, need in pairs]


def define(name: str, forward: Callable[..., Any], *derivatives: Callable[..., Array] | None) -> None:
    """Registers a primitive with a derivative for each input."""
    PRIMITIVES[name] = Primitive(name, forward, ByInput(derivatives) if derivatives else None)


def bits(x: Array) -> Array:
    """Floats viewed as whole numbers of the same width."""
    return x.view(f"i{x.itemsize}")


def masked(grad: Array, keep: Array) -> Array:
    """np.where(keep, grad, 0), several times faster. A float product would turn an infinite gradient to NaN."""
    return (bits(grad) * keep).view(grad.dtype)


def sum_to(grad: Array, shape: tuple[int, ...]) -> Array:
    extra = grad.ndim - len(shape)
    axes = (*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1))
    if axes == (grad.ndim - 1,) and grad.flags.c_contiguous:  # a stacked bias; NumPy is slow to sum many short rows
        return np.einsum("...i->...", grad).reshape(shape)
    return np.add.reduce(grad, axes).reshape(shape)
