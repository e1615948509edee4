"""The record that each result keeps of the call that made it, and the backward pass over those records."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mlrun.autograd.primitives import Primitive

if TYPE_CHECKING:
    from mlrun.autograd.tensor import Tensor


@dataclass(slots=True)
class Call:
    primitive: Primitive
    inputs: "tuple[Tensor, ...]"
    arrays: list[np.ndarray]  # the inputs' values at the time: a parameter's `.data` may be replaced since
    attrs: Mapping[str, Any]
    kept: Any


def leaf_gradients(root: "Tensor", grad: np.ndarray) -> Iterator[tuple["Tensor", np.ndarray]]:
    """Each leaf that `root` depends on, with its gradient."""
    grads = {id(root): grad}
    for tensor in reversed(_inputs_first(root)):
        if id(tensor) not in grads:
            continue
        grad, call = grads.pop(id(tensor)), tensor._call
        if call is None:
            yield tensor, grad
            continue
        needs = [source.requires_grad for source in call.inputs]
        pulled = call.primitive.pull(grad, needs, call.kept, call.arrays, call.attrs)
        for source, each in zip(call.inputs, pulled, strict=True):
            if each is not None:
                grads[id(source)] = grads[id(source)] + each if id(source) in grads else each


def _inputs_first(root: "Tensor") -> list["Tensor"]:
    """A topological order, found without recursion so that depth is no limit."""
    order, seen = [], set()
    stack = [(root, False)]
    while stack:
        tensor, expanded = stack.pop()
        if expanded:
            order.append(tensor)
        elif id(tensor) not in seen:
            seen.add(id(tensor))
            stack.append((tensor, True))
            if tensor._call is not None:
                stack.extend((source, False) for source in tensor._call.inputs if source.requires_grad)
    return order
