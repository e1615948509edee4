"""Which parameters are hidden matrices, by how a forward pass uses them: for rules such as Muon."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from mlrun.autograd import Tensor


class Use(NamedTuple):
    """One result of a forward pass, as the record for the backward pass has it."""

    op: Literal["product", "view", "other"]  # a product is a matrix product or a convolution
    operands: Sequence[Any]  # other results, or None for a value without a gradient
    matrix: str | None = None  # its name, if it is itself a parameter and a matrix


def is_matrix(weight: Any) -> bool:
    """Real, with several rows and columns. The axes after the first count as one."""
    shape = weight.shape
    return np.dtype(weight.dtype).kind != "c" and len(shape) > 1 and shape[0] > 1 and math.prod(shape[1:]) > 1


def outer_matrices(loss: Any, use_of: Callable[[Any], Use]) -> set[str]:
    """The matrices that are not hidden: embeddings, which no product takes, and those that no other layer follows."""

    def reach(starts: Sequence[Any], passes: Callable[[Use], bool]) -> Iterator[Use]:
        waiting, seen = list(starts), dict[int, Any]()  # holding each result keeps its id from being reused
        while waiting:
            result = waiting.pop()
            if result is not None and id(result) not in seen:
                seen[id(result)] = result
                yield (use := use_of(result))
                waiting += use.operands if passes(use) else ()

    def multiplied(use: Use) -> set[str]:
        operands = use.operands if use.op == "product" else ()
        return {each.matrix for each in reach(operands, lambda each: each.op == "view") if each.matrix}

    def is_layer(use: Use) -> bool:
        """A product of two activations is none, and a product with a frozen weight is one."""
        return use.op == "product" and bool(any(each is None for each in use.operands) or multiplied(use))

    everything = list(reach([loss], lambda use: True))
    embeddings = {use.matrix for use in everything if use.matrix}.difference(*map(multiplied, everything))
    return embeddings.union(*map(multiplied, reach([loss], lambda use: not is_layer(use))))


_OPS: dict[str, Any] = {
    **dict.fromkeys(("linear", "matmul", "conv2d", "custom"), "product"),
    **dict.fromkeys(("reshape", "transpose", "broadcast", "slice", "concat", "cast"), "view"),
}


def outer_on_tape(loss: Tensor, parameters: Mapping[str, Tensor]) -> set[str]:
    names = {id(tensor): name for name, tensor in parameters.items() if is_matrix(tensor)}

    def use_of(tensor: Tensor) -> Use:
        if tensor._call is None:
            return Use("other", (), names.get(id(tensor)))
        operands = [each if each.requires_grad else None for each in tensor._call.inputs]
        return Use(_OPS.get(tensor._call.primitive.name, "other"), operands)

    return outer_matrices(loss, use_of)
