"""The torch tier: a user's torch.nn.Module with its loss, called as it is."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlrun import autograd
from mlrun.autograd.tracing import Tracer, trace
from mlrun.data.dataset import flatten, nest
from mlrun.data.source import Microbatch
from mlrun.engines.torch.devices import reseed, snapshot, to_tensor
from mlrun.engines.torch.lowering import Lowered, Tensors
from mlrun.engines.torch.own_optimizer import OwnParts
from mlrun.graph import State
from mlrun.training.forward import apply_loss, named_terms, require_per_example, split_own_loss
from mlrun.training.tally import main_output


class UserModule:
    """A Program's `opaque` in this tier. Without a `loss`, the module computes its own."""

    def __init__(self, module: torch.nn.Module, loss: Callable[[Any, Any], Any] | None, dtype: str) -> None:
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.module, self.loss, self.own = module.to(self.dtype), loss, OwnParts()
        self._device, self._mode = torch.device("cpu"), ""
        self._call: Callable[..., Any] = module
        self._find_tensors()

    def place(self, device: torch.device, compiled: bool = False) -> None:
        self._device, self._mode = device, ""
        self.module.to(device)
        if isinstance(self.loss, torch.nn.Module):
            self.loss.to(device, self.dtype)
        self._call = torch.compile(self.module) if compiled else self.module
        self._find_tensors()

    def materialize(self, batch: Microbatch) -> None:
        """Lazy layers make their parameters when they first see a batch."""
        if any(map(torch.nn.parameter.is_lazy, self.tensors().values())):
            with torch.no_grad():
                self.run("eval", batch, {})
            self._find_tensors()

    def tensors(self) -> Tensors:
        return {**self.parameters, **self._buffers()}

    def weights(self) -> State:
        return {name: snapshot(tensor) for name, tensor in self.tensors().items()}

    def run(self, mode: str, batch: Microbatch, instead: Mapping[str, Tensor]) -> Tensors:
        if mode != self._mode or self.module.training != (mode == "train"):
            self._mode = mode
            self.module.train(mode == "train")
        # Copies, since the user's code may write to its inputs.
        inputs = {name: to_tensor(np.array(array), self._device) for name, array in batch.arrays.items()}
        x, y = nest("x", inputs), nest("y", inputs)
        reseed(self._device, *batch.key, "forward")
        with self._surroundings(instead) as written:
            if self.loss is None:
                given = () if y is None else (y,)
                terms, output = split_own_loss(
                    self._call(*given, **x) if isinstance(x, dict) else self._call(x, *given)
                )
            else:
                output = self._call(**x) if isinstance(x, dict) else self._call(x)
                terms = {} if mode == "predict" else apply_loss(self.loss, output, y)
        outputs = {} if mode == "predict" else self._terms(terms, batch.rows)
        for name, value in flatten("prediction", tuple(output) if isinstance(output, list) else output).items():
            if isinstance(value, Tensor) and value.shape[:1] == (batch.rows,):
                outputs[name] = value
        if mode == "train":
            outputs |= {"objective": (outputs["term/loss"] * inputs["weight"]).sum(), **written}
        return outputs

    def _find_tensors(self) -> None:
        self.parameters: Tensors = {f"model/{path}": tensor for path, tensor in self.module.named_parameters()}
        persistent = self.module.state_dict(keep_vars=True)
        self._buffer_places = {
            f"model/{path}": (self.module.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2])
            for path, _ in self.module.named_buffers()
            if path in persistent
        }

    def _buffers(self) -> Tensors:
        return {name: getattr(*place) for name, place in self._buffer_places.items()}

    @contextlib.contextmanager
    def _surroundings(self, instead: Mapping[str, Tensor]) -> Iterator[Tensors]:
        """The module writes to copies of its buffers, which are reported, so that every microbatch starts alike."""
        buffers, default, written = self._buffers(), torch.get_default_dtype(), Tensors()
        if any(map(torch.nn.parameter.is_lazy, buffers.values())):
            buffers = {}
        parameters = {name: self.parameters[name].data for name in instead if name in self.parameters}
        for name in parameters:
            self.parameters[name].data = instead[name]
        for name, tensor in buffers.items():
            setattr(*self._buffer_places[name], instead.get(name, tensor).detach().clone())
        torch.set_default_dtype(self.dtype)
        try:
            yield written
        finally:
            torch.set_default_dtype(default)
            for name, data in parameters.items():
                self.parameters[name].data = data
            for name, tensor in buffers.items():
                written[name] = getattr(*self._buffer_places[name]).detach()
                setattr(*self._buffer_places[name], tensor)
        for name, tensor in written.items():
            if tensor.shape != buffers[name].shape:
                raise ValueError(f"the buffer {name} changes shape. If it is a cache, register it as not persistent.")

    def _terms(self, returned: Any, rows: int) -> Tensors:
        terms = {}
        for name, value in named_terms(returned).items():
            if not isinstance(value, Tensor):
                raise TypeError(f"'{name}' must be a torch Tensor, not {type(value).__name__}")
            if value.ndim == 0 and self.loss is None:
                value = value.expand(rows)
            require_per_example(name, tuple(value.shape), rows)
            value = value.to(self.dtype)
            terms[f"term/{name}"] = value.flatten(1).mean(1) if value.ndim > 1 else value
        return terms


class BuiltInLoss:
    """One of mlrun's losses on torch tensors. It is traced for each shape, so that it is written only once."""

    def __init__(self, per_example: Callable[[Any, Any], Any], dtype: str) -> None:
        self._per_example, self._dtype = per_example, dtype
        self._lowered = functools.lru_cache(256)(self._lower)

    def __call__(self, output: Any, y: Tensor) -> Tensor:
        output = main_output(tuple(output) if isinstance(output, list) else output)
        if not isinstance(output, Tensor):
            raise TypeError(f"the model must return a Tensor, or a tuple or dict of them, not {type(output).__name__}")
        lowered = self._lowered(output.shape, y.shape, str(y.dtype).removeprefix("torch."), y.device)
        return lowered({"output": output.to(getattr(torch, self._dtype)), "y": y})["loss"]

    def _lower(self, shape: torch.Size, y_shape: torch.Size, y_dtype: str, device: torch.device) -> Lowered:
        def record(tracer: Tracer) -> dict[str, autograd.Tensor]:
            output = tracer.declare("output", autograd.Tensor(np.zeros(shape, self._dtype)))
            return {"loss": self._per_example(output, tracer.declare("y", autograd.Tensor(np.zeros(y_shape, y_dtype))))}

        return Lowered(trace(record), device)
