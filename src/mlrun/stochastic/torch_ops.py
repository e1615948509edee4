"""A torch module as an op. torch is imported only once one is made."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrun.stochastic import trees
from mlrun.stochastic.autodiff import Tape, input_grads, keep, lifted, seeds
from mlrun.stochastic.ops import GradInType, Op, OpCtx
from mlrun.stochastic.runs import CallID, get_call_id, is_training


class TorchOp(Op[Any]):
    """A `torch.nn.Module`, called as it is; floats and arrays become tensors. Its backward is autograd's."""

    def __init__(self, module: Any) -> None:
        import torch

        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"TorchOp wraps a torch.nn.Module, not {type(module).__name__}. For mlrun's, use ModuleOp.")
        self.module = module

    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.module.forward)

    async def forward(self, *args: Any, **kwargs: Any) -> Any:
        import torch

        like = next((each for each in self.module.parameters() if each.is_floating_point()), torch.empty(0))

        def lift(value: Any) -> Any:
            if isinstance(value, float | np.ndarray | np.floating):
                real = np.asarray(value).dtype.kind == "f"
                value = torch.tensor(value, dtype=like.dtype if real else None, device=like.device)
            if not isinstance(value, torch.Tensor):
                return value
            return value.detach().requires_grad_(value.is_floating_point())

        inputs, named = [lifted(each, lift) for each in args], {k: lifted(each, lift) for k, each in kwargs.items()}
        with torch.set_grad_enabled(is_training()):
            output = self.module(*inputs, **named)
        keep(self, Tape(inputs, named, output))
        self.ctx.update(get_call_id(), "differentiable", is_training())
        return output

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        grads = _pull(ctx, call_id, grad_output, ())
        return input_grads(ctx, call_id, (input_args, input_kwargs), lambda each: grads.get(id(each)))


class TorchParamBackwardEstimator:
    """Give its `backward` to `compute_grads` for a TorchOp, and the op also keeps `grad_params`, a tensor by name."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def backward(
        self, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        parameters = dict(self.module.named_parameters())
        own = {id(each) for each in ctx.op.module.parameters()} if isinstance(ctx.op, TorchOp) else set()
        if parameters and own.isdisjoint(map(id, parameters.values())):
            raise ValueError(f"this estimator is for another module than that of '{ctx.op.name}'. Key it by op name.")
        grads = _pull(ctx, call_id, grad_output, list(parameters.values()))
        by_name = {name: grads.get(id(each), each.new_zeros(each.shape)) for name, each in parameters.items()}
        ctx.update(call_id, "grad_params", by_name)
        return input_grads(ctx, call_id, (input_args, input_kwargs), lambda each: grads.get(id(each)))


def _pull(ctx: OpCtx, call_id: CallID, grad_output: Any, parameters: Sequence[Any]) -> dict[int, Any]:
    """The gradients of the call's inputs and of `parameters`, by id. No `.grad` is written."""
    import torch

    if not ctx.get(call_id, "differentiable"):
        raise RuntimeError(f"'{ctx.op.name}' was called within eval_mode(), so it has no gradient")
    tape = ctx.get(call_id, "tape")
    outputs, cotangents = [], []
    for output, grad in seeds(tape.output, grad_output):
        if getattr(output, "requires_grad", False):
            grad = torch.as_tensor(grad, dtype=output.dtype, device=output.device)
            if grad.ndim and grad.shape != output.shape:
                raise ValueError(
                    f"its gradient has shape {tuple(grad.shape)}, but its output has {tuple(output.shape)}"
                )
            outputs.append(output)
            cotangents.append(grad.expand(output.shape))
    candidates = [*trees.leaves((tape.args, tape.kwargs)), *parameters]
    wanted = [each for each in candidates if getattr(each, "requires_grad", False)]
    if not outputs or not wanted:
        return {}
    grads = torch.autograd.grad(outputs, wanted, cotangents, retain_graph=True, allow_unused=True)
    return {id(each): grad for each, grad in zip(wanted, grads, strict=True) if grad is not None}
