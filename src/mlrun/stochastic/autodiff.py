"""Ops whose backward comes from an autograd library: mlrun's own here, and torch's in torch_ops.py."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.autograd.context import FLOAT, GRAD_ENABLED, setting
from mlrun.autograd.tape import leaf_gradients
from mlrun.stochastic import trees
from mlrun.stochastic.basic import as_real, function_name
from mlrun.stochastic.ops import GradInType, Op, OpCtx
from mlrun.stochastic.runs import CallID, get_call_id

_NUMBERS = (int, float, np.number, np.bool_)


class Tape(NamedTuple):
    """One call, in the library's tensors."""

    args: list[Any]
    kwargs: dict[str, Any]
    output: Any


def lifted(value: Any, lift: Callable[[Any], Any]) -> Any:
    """Applies `lift` to each leaf. A list of numbers, however deep, counts as one array."""
    if not isinstance(value, trees.CONTAINERS):
        return lift(value)
    if value and _is_array(value):
        return lift(np.array(value))
    return trees.rebuilt(value, [lifted(child, lift) for _, child in trees.items(value)])


def _is_array(value: Any) -> bool:
    return isinstance(value, _NUMBERS) or (isinstance(value, list | tuple) and all(map(_is_array, value)))


def seeds(output: Any, grad: Any) -> Iterator[tuple[Any, Any]]:
    """Each leaf of `output` with its gradient. One number stands for all of them."""
    if not isinstance(output, trees.CONTAINERS):
        yield output, 0.0 if grad is None else grad
    elif isinstance(grad, trees.CONTAINERS) and not trees.same_level(output, grad):
        raise ValueError(f"Mismatched gradient structures: {trees.outline(grad)} for {trees.outline(output)}")
    else:
        for key, child in trees.items(output):
            yield from seeds(child, grad[key] if isinstance(grad, trees.CONTAINERS) else grad)


def input_grads(ctx: OpCtx, call_id: CallID, given: GradInType, grad_of: Callable[[Any], Any]) -> GradInType:
    """The gradients of a call's input tensors, nested as the inputs were before they were lifted."""

    def lowered(value: Any, tensor: Any) -> Any:
        if isinstance(tensor, trees.CONTAINERS):
            return trees.rebuilt(tensor, [lowered(value[key], child) for key, child in trees.items(tensor)])
        grad = grad_of(tensor)
        if grad is None:
            return trees.filled(value, 0.0)
        return grad.tolist() if isinstance(value, (*trees.CONTAINERS, *_NUMBERS)) else grad

    args, kwargs = lowered(given, ctx.get(call_id, "tensor_input"))
    return args, kwargs


def keep(op: Op, tape: Tape) -> None:
    call_id, names = get_call_id(), op._positional_names
    filed = tape.args[len(names) :], dict(zip(names, tape.args, strict=False), **tape.kwargs)
    op.ctx.update(call_id, "tensor_input", filed)
    op.ctx.update(call_id, "tape", tape)


def cotangent(grad: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(as_real(grad))
    if array.ndim and array.shape != shape:
        raise ValueError(f"its gradient has shape {array.shape}, but its output has {shape}")
    return array if array.shape == shape else np.full(shape, array)


def _plain(array: np.ndarray) -> Any:
    return array.copy() if array.ndim else array.item()


def _pull(pairs: Sequence[tuple[Any, np.ndarray]]) -> dict[int, tuple[Tensor, np.ndarray]]:
    """The gradient of each leaf, by its id. No `.grad` is written, so that calls do not disturb one another."""
    found: dict[int, tuple[Tensor, np.ndarray]] = {}
    for output, seed in pairs:
        if output.requires_grad:
            for leaf, grad in leaf_gradients(output, seed.astype(output.dtype).reshape(output.shape)):
                found[id(leaf)] = leaf, found[id(leaf)][1] + grad if id(leaf) in found else np.asarray(grad)
    return found


class TensorOp(Op[Any]):
    """A differentiable function, written with mlrun Tensors. It takes and gives numbers and NumPy arrays."""

    def __init__(self, fxn: Callable[..., Any]) -> None:
        if isinstance(fxn, nn.Module) or not callable(fxn) or inspect.iscoroutinefunction(fxn):
            raise TypeError("TensorOp wraps a plain function. For a Module use ModuleOp, and for an async one FxnOp.")
        self.fxn, self.name = fxn, function_name(fxn, type(self).__name__)

    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.fxn)

    async def forward(self, *args: Any, **kwargs: Any) -> Any:
        def lift(value: Any) -> Any:
            numeric = isinstance(value, (*_NUMBERS, np.ndarray)) or hasattr(value, "detach")
            if not numeric or isinstance(value, int):  # a whole number may be an index or an axis
                return value
            array = np.asarray(as_real(value)) if hasattr(value, "detach") else np.asarray(value)
            return Tensor(array, True, np.float64) if array.dtype.kind == "f" else Tensor(array)

        inputs, named = [lifted(each, lift) for each in args], {k: lifted(each, lift) for k, each in kwargs.items()}
        with setting(FLOAT, np.dtype(np.float64)), setting(GRAD_ENABLED, True):
            output = self.fxn(*inputs, **named)
        keep(self, Tape(inputs, named, output))
        return trees.map_leaves(lambda each: _plain(each.data) if isinstance(each, Tensor) else each, output)

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        pairs = [pair for pair in seeds(ctx.get(call_id, "tape").output, grad_output) if isinstance(pair[0], Tensor)]
        grads = _pull([(output, cotangent(grad, output.shape)) for output, grad in pairs])
        if any(isinstance(leaf, nn.Parameter) and leaf.requires_grad for leaf, _ in grads.values()):
            raise TypeError("it reads a Parameter, whose gradient would be lost. Pass in a ParamOp's result instead.")
        return input_grads(ctx, call_id, (input_args, input_kwargs), lambda each: grads.get(id(each), (0, None))[1])


class ModuleOp(Op[Any]):
    """An `mlrun.nn.Module`, called with one example: the op adds the batch axis to each input and drops it again.

    Its backward keeps `grad_params`, an array by parameter name. A Program trains the ModuleOps among its attributes.
    `example` is a tuple of arguments, needed only for an op that is too seldom called for a few rollouts to show them.
    """

    _trained = True

    def __init__(self, module: nn.Module, example: tuple[Any, ...] | None = None) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"ModuleOp wraps an mlrun.nn.Module, not {type(module).__name__}. For torch, use TorchOp.")
        if example is not None and not isinstance(example, tuple):
            raise TypeError("example is a tuple of the op's arguments, as in (np.zeros(4),)")
        self.module, self.example = module, example
        self._first = next(iter(module.parameters()), None)

    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.module.forward)

    async def forward(self, *args: Any, **kwargs: Any) -> Any:
        tape = self._run(args, kwargs)
        keep(self, tape)
        batched = bool(args or kwargs)
        return trees.map_leaves(lambda each: _plain(each.data[0, ...] if batched else each.data), tape.output)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Tape:
        dtype = FLOAT.get() if self._first is None else self._first.dtype

        def lift(value: Any) -> Tensor:
            array = np.asarray(as_real(value) if hasattr(value, "detach") else value)
            if array.dtype.kind not in "fiub":
                raise TypeError(f"a ModuleOp takes numbers and arrays, not {type(value).__name__}")
            real = array.dtype.kind == "f"
            # A copy, since an environment may go on to change its observation in place.
            return Tensor(np.array(array[None], dtype if real else None), requires_grad=real)

        inputs, named = [lifted(each, lift) for each in args], {k: lifted(each, lift) for k, each in kwargs.items()}
        with setting(GRAD_ENABLED, True):
            output = self.module(*inputs, **named)
        for each in trees.leaves(output):
            if not isinstance(each, Tensor):
                raise TypeError(f"the module must return Tensors, not {type(each).__name__}")
            if (args or kwargs) and each.shape[:1] != (1,):
                raise ValueError(f"the module must keep the batch axis, but for a batch of 1 it gives {each.shape}")
        return Tape(inputs, named, output)

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        assert isinstance(ctx.op, ModuleOp)
        tape = ctx.get(call_id, "tape")
        grads = _pull(list(zip(trees.leaves(tape.output), cotangents(tape, grad_output), strict=True)))
        named = ctx.op.module.named_parameters()
        by_name = {name: grads[id(each)][1] if id(each) in grads else np.zeros_like(each.data) for name, each in named}
        ctx.update(call_id, "grad_params", by_name)
        return input_grads(
            ctx, call_id, (input_args, input_kwargs), lambda each: grads[id(each)][1][0] if id(each) in grads else None
        )


def cotangents(tape: Tape, grad_output: Any) -> list[np.ndarray]:
    """For each output of a ModuleOp's call, its gradient without the batch axis."""
    start = 1 if tape.args or tape.kwargs else 0
    return [cotangent(grad, output.shape[start:]) for output, grad in seeds(tape.output, grad_output)]


def tensor_inputs(tape: Tape) -> list[Tensor]:
    """Dicts go by sorted key, so the order in which one was written does not matter."""
    return list(trees.leaves(trees.in_key_order((tape.args, tape.kwargs))))


class _Holder(nn.Module):
    def __init__(self, value: Any) -> None:
        self.value = nn.Parameter(np.array(value, FLOAT.get()))

    def forward(self) -> Tensor:
        return self.value


class ParamOp(ModuleOp):
    """A trained number or array. `await op()` gives its value."""

    def __init__(self, value: Any) -> None:
        holder = _Holder(value)
        super().__init__(holder, example=())
        self.parameter = holder.value

    @property
    def value(self) -> Any:
        return _plain(self.parameter.data)

    async def forward(self) -> Any:
        self.ctx.update(call_id := get_call_id(), "tape", Tape([], {}, self.parameter))
        self.ctx.update(call_id, "tensor_input", ([], {}))
        return self.value
