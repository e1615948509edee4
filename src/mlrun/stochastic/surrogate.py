"""What an engine trains on: sum(cotangent * module(inputs)), with a row for each recorded call of each trained op."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.autograd.context import setting
from mlrun.autograd.tape import leaf_gradients
from mlrun.graph import Arrays, State
from mlrun.nn.random import NOISE
from mlrun.stochastic import trees
from mlrun.stochastic.autodiff import ModuleOp, ParamOp, Tape, tensor_inputs


class Row(NamedTuple):
    """One call, without the batch axis."""

    inputs: list[np.ndarray]
    cotangents: list[np.ndarray]


class Site:
    """A trained op, with the one nesting and the shapes that its calls have."""

    def __init__(self, op: ModuleOp, tape: Tape) -> None:
        self.op, self._layout = op, trees.filled(trees.in_key_order((tape.args, tape.kwargs)), None)
        start = 1 if tape.args or tape.kwargs else 0
        zeros = [np.zeros(output.shape[start:]) for output in trees.leaves(tape.output)]
        self.filler = Row(self._inputs(tape), zeros)  # real inputs, so that the module gives finite values

    def row(self, tape: Tape, cotangents: list[np.ndarray]) -> Row:
        if not tape.args and not tape.kwargs and not self.filler.inputs:
            return Row([], cotangents)
        inputs = self._inputs(tape)
        fits = trees.nests_alike(self._layout, (tape.args, tape.kwargs)) and all(
            now.shape == first.shape and np.can_cast(now.dtype, first.dtype, "same_kind")
            for now, first in zip(inputs, self.filler.inputs, strict=True)
        )
        if not fits:
            raise ValueError(
                f"it is given {_described(inputs)}, but was first given "
                f"{_described(self.filler.inputs)}. Pass the same arguments, in the same way, shapes and types."
            )
        return Row(inputs, cotangents)

    def outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        remaining = iter(inputs)
        args, kwargs = trees.map_leaves(lambda _: next(remaining), self._layout)
        return list(trees.leaves(self.op.module(*args, **kwargs)))

    def require_repeatable(self) -> None:
        """An engine computes each call again among others, and must get what the rollout got."""

        def refuse_noise(shape: tuple[int, ...]) -> Tensor:
            raise ValueError(f"{self.op.name} draws noise, as Dropout does. Remove that, and sample with an op.")

        inputs, buffers = self.filler.inputs, self.op.module.named_buffers()
        with setting(NOISE, refuse_noise):
            alone = self.outputs([Tensor(each[None]) for each in inputs])
            others = [each * 2 + 1 if each.dtype.kind == "f" else each for each in inputs]
            with np.errstate(all="ignore"):
                paired = self.outputs([Tensor(np.stack(pair)) for pair in zip(inputs, others, strict=True)])
        if any(old is not new for (_, old), (_, new) in zip(buffers, self.op.module.named_buffers(), strict=True)):
            raise ValueError(f"{self.op.name} writes a buffer, so the order of the rollouts would matter. Remove that.")
        for one, two in zip(alone, paired, strict=True):
            first = two.data[:1] if inputs else two.data
            if (inputs and len(two) != 2) or not np.allclose(one.data, first, 1e-3, 1e-4, equal_nan=True):
                raise ValueError(f"{self.op.name} gives one example another result beside a second. Keep rows apart.")

    @staticmethod
    def _inputs(tape: Tape) -> list[np.ndarray]:
        return [tensor.data[0, ...] for tensor in tensor_inputs(tape)]


def _described(arrays: Sequence[np.ndarray]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays) or "nothing"


class Surrogate(nn.Module):
    """Holds each trained op's weights under the op's own path."""

    def __init__(self, sites: Sequence[Site], ops: Mapping[str, ModuleOp]) -> None:
        self.sites = sites
        self._weights = {path: op.parameter if isinstance(op, ParamOp) else op.module for path, op in ops.items()}

    def _members(self, path: str) -> Any:
        return iter(self._weights.items())

    def forward(self, **x: Tensor) -> Tensor:
        terms = []
        for number, site in enumerate(self.sites):
            inputs = [x[f"op{number}_in{index}"] for index in range(len(site.filler.inputs))]
            for index, output in enumerate(site.outputs(inputs)):
                product = x[f"op{number}_grad{index}"] * output
                terms.append(product.sum(range(1, product.ndim)) if product.ndim > 1 else product)
        return sum(terms[1:], terms[0])

    def arrays(self, rows: Sequence[Sequence[Row]], dtype: str, multiple: int = 1, at_least: int = 1) -> Arrays:
        """The inputs of `forward` from each site's rows, filled up to one length with rows that have no gradient."""
        length = math.ceil(max(at_least, *map(len, rows)) / multiple) * multiple
        arrays = {}
        for number, (site, own) in enumerate(zip(self.sites, rows, strict=True)):
            full = [*own, *[site.filler] * (length - len(own))]
            for index, first in enumerate(site.filler.inputs):
                kind = dtype if first.dtype.kind == "f" else first.dtype
                arrays[f"op{number}_in{index}"] = np.array([row.inputs[index] for row in full], kind)
            for index in range(len(site.filler.cotangents)):
                arrays[f"op{number}_grad{index}"] = np.array([row.cotangents[index] for row in full], dtype)
        return arrays

    def gradients(self, rows: Sequence[Sequence[Row]]) -> State:
        """What an engine would compute from these rows, in float64."""
        total = self(**{name: Tensor(array) for name, array in self.arrays(rows, "float64").items()})
        found = {id(leaf): grad for leaf, grad in leaf_gradients(total, np.ones(total.shape))}
        return {f"model/{path}": found.get(id(each), np.zeros(each.shape)) for path, each in self.named_parameters()}

    def load(self, state: State) -> None:
        for path, tensor in self.named_parameters() + self.named_buffers():
            tensor.data = state[f"model/{path}"]
