"""mlrun's own losses, for a torch.nn.Module."""

import functools
from typing import Any

import torch
from torch import Tensor

from mlrun import autograd
from mlrun.autograd.shapes import ShapeTracer, stand_in
from mlrun.autograd.tracing import Tracer, trace
from mlrun.engines.torch.lowering import Lowered
from mlrun.tasks.calling import Loss
from mlrun.training.scores import main_output
from mlrun.training.terms import Weighted


class BuiltInLoss:
    """One of mlrun's losses on torch tensors. It is traced for each shape, so that it is written only once."""

    def __init__(self, per_example: Loss, dtype: str) -> None:
        self._per_example, self._dtype = per_example, dtype
        self._lowered = functools.lru_cache(256)(self._lower)

    def __call__(self, output: Any, y: Tensor) -> Tensor | Weighted:
        output = main_output(tuple(output) if isinstance(output, list) else output)
        if not isinstance(output, Tensor):
            raise TypeError(f"the model must return a Tensor, or a tuple or dict of them, not {type(output).__name__}")
        if output.is_complex():
            raise TypeError("the model's output is complex, which this loss cannot take. Give a loss._target_.")
        lowered = self._lowered(output.shape, y.shape, str(y.dtype).removeprefix("torch."), y.device)
        found = lowered({"output": output.to(getattr(torch, self._dtype)), "y": y})
        return Weighted(**found) if "counts" in found else found["losses"]

    def _lower(self, shape: torch.Size, y_shape: torch.Size, y_dtype: str, device: torch.device) -> Lowered:
        def record(tracer: Tracer) -> dict[str, autograd.Tensor]:
            output = tracer.declare("output", autograd.Tensor(stand_in(tuple(shape), self._dtype)))
            loss = self._per_example(output, tracer.declare("y", autograd.Tensor(stand_in(tuple(y_shape), y_dtype))))
            return loss._asdict() if isinstance(loss, Weighted) else {"losses": loss}

        return Lowered(trace(record, ShapeTracer()), device)
