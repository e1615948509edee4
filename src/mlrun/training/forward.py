"""A portable model with its loss, as one function from named inputs to named outputs: traced, or run as it is."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mlrun.autograd import Tensor, no_grad
from mlrun.autograd.context import FLOAT, MODULE_PATH, setting
from mlrun.autograd.tracing import Tracer, trace
from mlrun.data.dataset import flatten, nest
from mlrun.data.keys import reseed_globals, uniform_rows
from mlrun.data.source import Microbatch
from mlrun.graph import Arrays, Graph, State
from mlrun.nn import Module
from mlrun.nn.module import PATHS
from mlrun.nn.random import NOISE
from mlrun.training.tally import main_output

Declare = Callable[[str, Tensor], Tensor]
RESERVED = ("step", "epoch", "split", "time", "lr")


class Forward:
    """Without a `loss`, the model computes its own."""

    def __init__(self, model: Module, loss: Callable[[Any, Any], Any] | None, dtype: str) -> None:
        self.model, self.loss, self.dtype = model.to(dtype), loss, np.dtype(dtype)
        self.parameters = {f"model/{path}": tensor for path, tensor in model.named_parameters()}
        self._buffers = {f"model/{path}": (owner, name) for path, owner, name in model._buffer_places()}
        self._paths = {id(module): path for path, module in model.named_modules()}
        # True once the model has been seen to average its loss itself, which filler rows would distort.
        self.averages_loss = False

    def weights(self) -> State:
        return {f"model/{path}": array for path, array in self.model.state_dict().items()}

    def trace(self, mode: str, batch: Microbatch, tracer: Tracer | None = None) -> Graph:
        def record(tracer: Tracer) -> dict[str, Tensor]:
            for name, tensor in self._tensors().items():
                tracer.declare(name, tensor)
            return self._call(mode, batch, tracer.declare)

        return trace(record, tracer)

    def run(self, mode: str, state: State, batch: Microbatch, wanted: Sequence[str] = ()) -> tuple[Arrays, Arrays]:
        """The outputs without tracing, and the objective's gradient for each `wanted` parameter."""
        for name, tensor in self._tensors().items():
            tensor.data, tensor.grad = state[name], None
        reseed_globals(*batch.key, "forward")
        with contextlib.nullcontext() if wanted else no_grad():
            outputs = self._call(mode, batch, lambda name, tensor: tensor)
        if wanted and outputs["objective"].requires_grad:
            outputs["objective"].backward()
        # Any buffer may be written on some batch, so each is reported on all.
        unwritten = {name: state[name] for name in self._buffers} if mode == "train" else {}
        grads = {name: self.parameters[name].grad for name in wanted}
        filled = {name: np.zeros_like(state[name]) if grad is None else grad for name, grad in grads.items()}
        return unwritten | {name: tensor.data for name, tensor in outputs.items()}, filled

    def _tensors(self) -> dict[str, Tensor]:
        return self.parameters | {name: getattr(*place) for name, place in self._buffers.items()}

    def _call(self, mode: str, batch: Microbatch, declare: Declare) -> dict[str, Tensor]:
        inputs = {name: declare(name, Tensor(array)) for name, array in batch.arrays.items()}
        x, y = nest("x", inputs), nest("y", inputs)
        self.model.train(mode == "train")
        with self._surroundings(batch, declare) as written:
            if self.loss is None:
                given = () if y is None else (y,)
                terms, output = split_own_loss(
                    self.model(*given, **x) if isinstance(x, dict) else self.model(x, *given)
                )
            else:
                output = self.model(**x) if isinstance(x, dict) else self.model(x)
                terms = {} if mode == "predict" else apply_loss(self.loss, output, y)
            outputs = {} if mode == "predict" else self._terms(terms, batch.rows)
        if written and mode != "train":
            raise ValueError(f"{next(iter(written))} is written while evaluating. Write it only `if self.training`.")
        if mode == "train":
            outputs["objective"] = (outputs["term/loss"] * inputs["weight"]).sum()
        for name, value in flatten("prediction", tuple(output) if isinstance(output, list) else output).items():
            if isinstance(value, Tensor) and value.shape[:1] == (batch.rows,):
                outputs[name] = value
        return outputs | written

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
            with setting(NOISE, noise), setting(PATHS, self._paths), setting(FLOAT, self.dtype):
                yield written
        finally:
            for name, (owner, attribute) in self._buffers.items():
                if getattr(owner, attribute) is not before[name]:
                    written[name], vars(owner)[attribute] = getattr(owner, attribute), before[name]
        for name, tensor in written.items():
            if tensor.shape != before[name].shape:
                raise ValueError(f"the buffer {name} changes shape, from {before[name].shape} to {tensor.shape}")

    def _terms(self, returned: Any, rows: int) -> dict[str, Tensor]:
        terms = {}
        for name, value in named_terms(returned).items():
            if not isinstance(value, Tensor):
                raise TypeError(f"'{name}' must be an mlrun Tensor, not {type(value).__name__}")
            if value.ndim == 0 and self.loss is None:
                self.averages_loss = True
                value = value.broadcast_to(rows)
            require_per_example(name, tuple(value.shape), rows)
            terms[f"term/{name}"] = value.to(self.dtype).mean(range(1, value.ndim))
        return terms


def is_column_against_vector(output: Any, y: Any) -> bool:
    """Shapes (n, 1) and (n,), which arithmetic broadcasts to every pair of rows."""
    rows: Any = getattr(y, "shape", ())
    return len(rows) == 1 and rows[0] > 1 and tuple(getattr(main_output(output), "shape", ())) == (rows[0], 1)


def apply_loss(loss: Callable[[Any, Any], Any], output: Any, y: Any) -> Mapping[str, Any]:
    terms = named_terms(loss(output, y))
    for name, value in terms.items() if is_column_against_vector(output, y) else ():
        if tuple(getattr(value, "shape", ())) == (len(y), len(y)):
            raise ValueError(
                f"'{name}' pairs every row's output with every row's target, since the output has shape "
                f"({len(y)}, 1) and y has ({len(y)},). Use output[:, 0]."
            )
    return terms


def named_terms(returned: Any) -> Mapping[str, Any]:
    """What a loss returned, by name. `loss` is minimised and the rest are logged."""
    terms = returned if isinstance(returned, Mapping) else {"loss": returned}
    if "loss" not in terms:
        raise ValueError(f"the loss returned {list(terms)}, and needs one named 'loss' to minimise")
    for name in terms:
        if name in RESERVED or not isinstance(name, str) or "/" in name:
            raise ValueError(f"a loss term cannot be named {name!r}: the metric log uses {RESERVED} and '/' itself")
    return {"loss": terms["loss"], **terms}


def require_per_example(name: str, shape: tuple[int, ...], rows: int) -> None:
    if shape[:1] != (rows,):
        raise ValueError(
            f"the loss must give a value for each of the {rows} examples, but '{name}' has shape {shape}. "
            'Leave out the mean over the batch (reduction="none").'
        )


def split_own_loss(returned: Any) -> tuple[Any, Any]:
    """The loss terms and the predictions in what a model returns when it computes its own loss."""
    if isinstance(returned, tuple | list) and not hasattr(returned, "loss"):
        return returned[-1], returned[0] if len(returned) == 2 else tuple(returned[:-1])
    if isinstance(returned, Mapping):
        single = {name: value for name, value in returned.items() if name == "loss" or getattr(value, "ndim", 1) == 0}
        return single, {name: value for name, value in returned.items() if name not in single}
    if hasattr(returned, "loss"):
        return returned.loss, getattr(returned, "logits", None)
    return returned, None
