"""A portable model with its loss, as one function from named inputs to named outputs: traced, or run as it is."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mlrun.autograd import Tensor, no_grad, where
from mlrun.autograd.context import FLOAT, MODULE_PATH, setting
from mlrun.autograd.tracing import Tracer, trace
from mlrun.data.dataset import nest
from mlrun.data.keys import reseed_globals, uniform_rows
from mlrun.data.source import Microbatch
from mlrun.graph import Arrays, Graph, State
from mlrun.nn import Module
from mlrun.nn.losses import CROSS_ENTROPIES
from mlrun.nn.module import PATHS
from mlrun.nn.normalization import LEFTOVER_ROW
from mlrun.nn.random import NOISE
from mlrun.tasks.calling import Loss, call_model, predictions
from mlrun.tasks.step_argument import takes_step, with_step
from mlrun.training.modes import kept_in_eval, set_mode
from mlrun.training.noise import STEP, at_step, step_of
from mlrun.training.terms import Reducer, is_plain_mean, named_terms, objective

Declare = Callable[[str, Tensor], Tensor]


class Forward:
    """Without a `loss`, the model computes its own."""

    def __init__(self, model: Module, loss: Loss | None, dtype: str, ignore_index: int | None = None) -> None:
        self.model, self.loss, self.dtype = model.to(dtype), loss, np.dtype(dtype)
        self.parameters = {f"model/{path}": tensor for path, tensor in model.named_parameters()}
        self._buffers = {f"model/{path}": (owner, name) for path, owner, name in model._buffer_places()}
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._reducer, self._kept_in_eval = Reducer(Tensor, self.dtype, where, ignore_index), kept_in_eval(model)
        self._takes_step = takes_step(model, loss)
        self.row_is_leftover = False  # whether a microbatch of one row is the exception
        # Of the last call: whether the loss was one mean with no stated count, and what its cross-entropy predicted.
        self.count_is_inferred = False
        self.predicted: Tensor | None = None
        self.parts: list[Tensor] = []  # the count of each of its cross-entropies
        self.follows_ratios = True  # whether the n of a loss `sum / n` may give its count

    def weights(self) -> State:
        """The model's own arrays, which are not to be written to."""
        return {name: np.asarray(tensor.data, order="C") for name, tensor in self._tensors().items()}

    def trace(self, mode: str, batch: Microbatch, tracer: Tracer | None = None) -> Graph:
        def record(tracer: Tracer) -> dict[str, Tensor]:
            for name, tensor in self._tensors().items():
                tracer.declare(name, tensor)
            return self._call(mode, batch, tracer.declare)

        return trace(record, tracer)

    def run(self, mode: str, state: State, batch: Microbatch, wanted: Sequence[str] = ()) -> tuple[Arrays, Arrays]:
        """The outputs without tracing, and the objective's gradient for each `wanted` parameter that has one."""
        for name, tensor in self._tensors().items():
            tensor.data, tensor.grad = state[name], None
        reseed_globals(*batch.key, "forward")
        with contextlib.nullcontext() if wanted or self.count_is_inferred else no_grad():
            outputs = self._call(mode, batch, lambda name, tensor: tensor)
        if wanted and outputs["objective"].requires_grad:
            outputs["objective"].backward()
        # Any buffer may be written on some batch, so each is reported on all.
        unwritten = {name: state[name] for name in self._buffers} if mode == "train" else {}
        grads = {name: self.parameters[name].grad for name in wanted}
        reached = {name: grad for name, grad in grads.items() if grad is not None}
        return unwritten | {name: tensor.data for name, tensor in outputs.items()}, reached

    def objective(self, batch: Microbatch) -> Tensor:
        """With its tape, which shows how the parameters are used."""
        reseed_globals(*batch.key, "forward")
        return self._call("train", batch, lambda name, tensor: tensor)["objective"]

    def _tensors(self) -> dict[str, Tensor]:
        return self.parameters | {name: getattr(*place) for name, place in self._buffers.items()}

    def _call(self, mode: str, batch: Microbatch, declare: Declare) -> dict[str, Tensor]:
        batch = at_step(batch, step_of(batch)) if self._takes_step else batch
        inputs = {name: declare(name, Tensor(array)) for name, array in batch.arrays.items()}
        model, loss = with_step(self.model, self.loss, inputs[STEP] if self._takes_step else None)
        x, y = nest("x", inputs), nest("y", inputs)
        set_mode(self.model, mode == "train", self._kept_in_eval)
        means: list[tuple[Tensor, Tensor]] = []
        with self._surroundings(batch, declare) as written, setting(CROSS_ENTROPIES, means):
            terms, output = call_model(model, loss, x, y, mode, contextlib.nullcontext())
            outputs = {} if mode == "predict" else self._terms(terms, inputs, means)
        if written and mode != "train":
            raise ValueError(f"{next(iter(written))} is written while evaluating. Write it only `if self.training`.")
        if mode == "train":
            outputs |= objective(outputs, inputs["weight"])
        return outputs | predictions(output, Tensor, batch.rows) | written

    @contextlib.contextmanager
    def _surroundings(self, batch: Microbatch, declare: Declare) -> Iterator[dict[str, Tensor]]:
        """Supplies the model's noise; afterwards, undoes its writes to buffers and reports them instead."""
        calls: Counter[str] = Counter()

        def noise(shape: tuple[int, ...]) -> Tensor:
            path = MODULE_PATH.get()
            name = f"noise/{path}/{calls[path]}"
            calls[path] += 1
            return declare(name, Tensor(uniform_rows(batch.key, name, shape, batch.rows), dtype=self.dtype))

        before, written = self._tensors(), dict[str, Tensor]()
        try:
            leftover = setting(LEFTOVER_ROW, self.row_is_leftover and batch.rows == 1)
            with setting(NOISE, noise), setting(PATHS, self._paths), setting(FLOAT, self.dtype), leftover:
                yield written
        finally:
            for name, (owner, attribute) in self._buffers.items():
                if getattr(owner, attribute) is not before[name]:
                    written[name], vars(owner)[attribute] = getattr(owner, attribute), before[name]
        for name, tensor in written.items():
            if tensor.shape != before[name].shape:
                raise ValueError(f"the buffer {name} changes shape, from {before[name].shape} to {tensor.shape}")

    def _terms(self, returned: Any, inputs: dict[str, Tensor], means: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        self.predicted, observed = max(means, key=lambda mean: mean[0].size, default=(None, None))
        self.parts = [count for _, count in means]
        outputs = self._reducer.outputs(returned, inputs, observed)
        self.count_is_inferred = is_plain_mean(returned)
        if self.count_is_inferred and self.follows_ratios and observed is None:
            return self._reducer.outputs(returned, inputs, _denominator(named_terms(returned)["loss"]))
        return outputs


def _denominator(loss: Tensor) -> Tensor | None:
    """Of a loss that is a quotient, as the tape has it."""
    call = loss._call
    is_ratio = call is not None and call.primitive.name == "div" and not call.inputs[1].requires_grad
    return call.inputs[1] if call and is_ratio else None
