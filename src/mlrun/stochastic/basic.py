"""Ops for plain functions, settings and losses, and helpers for writing a `backward`."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from mlrun.stochastic import trees
from mlrun.stochastic.ops import NO_DERIVATIVE, GradInType, Op, OpCtx
from mlrun.stochastic.runs import CallID

T = TypeVar("T")


def assign_constant_grads(input_args: Sequence[Any], input_kwargs: Mapping[str, Any], grad_val: Any) -> GradInType:
    """Gradients that mirror the inputs, with `grad_val` at each leaf."""
    named = {name: trees.filled(each, grad_val) for name, each in input_kwargs.items()}
    return [trees.filled(each, grad_val) for each in input_args], named


def assign_default_grads(
    input_grads: GradInType, input_args: Sequence[Any], input_kwargs: Mapping[str, Any], default_grad_val: Any = 0.0
) -> GradInType:
    """Fills in the leaves, trailing positions and keys that `input_grads` lacks. What it has is kept."""

    def complete(grad: Any, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(grad, dict):
            defaults = {key: trees.filled(each, default_grad_val) for key, each in given.items()}
            return defaults | {key: complete(each, given.get(key)) for key, each in grad.items()}
        if isinstance(given, list | tuple) and isinstance(grad, list | tuple):
            rest = [trees.filled(each, default_grad_val) for each in given[len(grad) :]]
            return [*map(complete, grad, given), *grad[len(given) :], *rest]
        return grad

    return complete(input_grads[0], list(input_args)), complete(input_grads[1], dict(input_kwargs))


def function_name(function: Callable, otherwise: str) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else otherwise


def as_real(value: Any) -> Any:
    """A float, or a float64 array."""
    if type(value) is float:
        return value
    if hasattr(value, "detach"):  # a tensor of torch or of mlrun
        value = value.detach().tolist()
    array = np.asarray(value, np.float64)
    return array if array.ndim else float(array)


def grad_for(given: Any, grad: Any) -> Any:
    """`grad` summed over the axes along which `given` was broadcast, and nested as `given` is."""
    if not isinstance(grad, np.ndarray):
        return grad
    shape = np.shape(as_real(given))
    grad = grad.sum(tuple(range(grad.ndim - len(shape))))
    grad = grad.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
    return grad.tolist() if isinstance(given, list | tuple) or not shape else grad


class FxnOp(Op[T]):
    """A black box: any function, plain or async. Its gradient is 0.0 at every leaf of each input."""

    def __init__(self, fxn: Callable[..., T | Awaitable[T]]) -> None:
        if not callable(fxn):
            raise TypeError(f"FxnOp wraps a function, not {type(fxn).__name__}")
        self.fxn, self.name = fxn, function_name(fxn, type(self).__name__)

    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.fxn)

    async def forward(self, *args: Any, **kwargs: Any) -> T:
        value: Any = self.fxn(*args, **kwargs)
        return await value if hasattr(type(value), "__await__") else value

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        if call_id.run_id.is_episode:  # training asks only where a zero would bias the estimate
            raise TypeError(f"it is a black box, but its input changes smoothly with the weights. {NO_DERIVATIVE}")
        return assign_constant_grads(input_args, input_kwargs, 0.0)


class ConfigOp(Op[T]):
    """Gives its `config`. A gradient for it must nest as the config does, and ends here."""

    def __init__(self, config: T) -> None:
        self.config = config

    async def forward(self) -> T:
        return self.config

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        config = ctx.get(call_id, "output").value
        if not trees.nests_alike(config, grad_output):
            raise ValueError(
                f"Mismatched gradient structures: '{ctx.op.name}' gives {trees.outline(config)}, "
                f"but its gradient is {trees.outline(grad_output)}"
            )
        return [], {}


class StopGradOp(Op[T]):
    """Passes a value on, and no gradient back."""

    _passes_gradient = False

    async def forward(self, x: T) -> T:
        return x

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        return [], {"x": None}


class MSELossOp(Op[float]):
    """The mean squared difference of two numbers, or of two arrays of one shape."""

    async def forward(self, prediction: Any, target: Any) -> float:
        prediction, target = as_real(prediction), as_real(target)
        if np.shape(prediction) != np.shape(target):
            raise ValueError(f"the prediction has shape {np.shape(prediction)}, and the target {np.shape(target)}")
        return float(np.mean(np.square(prediction - target)))

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        prediction, target = input_kwargs["prediction"], input_kwargs["target"]
        error = as_real(prediction) - as_real(target)
        grad = error * (2 * as_real(grad_output) / np.size(error))
        return [], {"prediction": grad_for(prediction, grad), "target": grad_for(target, -grad)}
