import numpy as np
import pytest
import torch

from mlrun import nn
from mlrun.stochastic import (
    Categorical,
    ConfigOp,
    ModuleOp,
    ParamOp,
    TensorOp,
    TorchOp,
    TorchParamBackwardEstimator,
    compute_graph,
    eval_mode,
)

pytestmark = pytest.mark.asyncio


class Product(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.unused = (torch.nn.Parameter(torch.tensor([2.0, 3.0], dtype=torch.float64)) for _ in "ab")

    def forward(self, *factors):
        return self.scale * factors[0] * factors[1]


async def test_torch_gradients_with_star_args_a_scalar_root_and_plain_inputs():
    op = TorchOp(module := Product())
    async with compute_graph():
        first = await ConfigOp([5.0, 7.0])()
        result = await op(first, torch.tensor(10.0, dtype=torch.float64))
    result.compute_grads(0.1, {"TorchOp": TorchParamBackwardEstimator(module).backward})
    grads = op.ctx.get(result.call_id, "grad_params")
    assert (grads["scale"].tolist(), grads["unused"].tolist(), first.grad) == ([5, 7], [0, 0], [2, 3])
    assert grads["scale"].dtype == torch.float64 and module.scale.grad is None
    assert len(op.ctx.get(result.call_id, "tensor_input")[0]) == 2


async def test_a_torch_policy_gets_the_derivative_of_the_log_probability():
    torch.manual_seed(0)
    first, second, x = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2), torch.randn(3)
    op = TorchOp(first)
    async with compute_graph(seed=0):
        hidden = await op(x)
        action = await Categorical()(logits=await TorchOp(second)(hidden))
    action.compute_grads(backward_fns={op: TorchParamBackwardEstimator(first).backward})
    second(first(x)).log_softmax(0)[action.value].backward()
    torch.testing.assert_close(op.ctx.get(hidden.call_id, "grad_params")["weight"], first.weight.grad)
    with pytest.raises(ValueError, match="another module"):
        action.compute_grads(backward_fns={TorchOp: TorchParamBackwardEstimator(first).backward})


async def test_torch_keeps_no_graph_in_eval_mode():
    with eval_mode():
        result = await TorchOp(torch.nn.Linear(1, 1))([1.0])
    assert not result.value.requires_grad
    with pytest.raises(RuntimeError, match="eval_mode"):
        result.compute_grads()


async def test_module_param_and_tensor_ops_agree_with_torch():
    layer = nn.Linear(3, 2, rng=np.random.default_rng(0)).to("float64")
    op, start = ModuleOp(layer), ParamOp([0.5, -1.0, 2.0])
    async with compute_graph():
        x = await start()
        hidden = await op(x)
        loss = await TensorOp(lambda h, parts, power: (h.tanh() ** power).sum() * parts["a"])(hidden, {"a": x[2]}, 2)
    loss.compute_grads(1.0)

    weight, theirs = (torch.tensor(each, dtype=float, requires_grad=True) for each in (layer.weight.data, start.value))
    expected = ((weight @ theirs).tanh() ** 2).sum() * theirs[2]
    expected.backward()
    assert loss.value == pytest.approx(expected.item())
    np.testing.assert_allclose(op.ctx.get(hidden.call_id, "grad_params")["weight"], weight.grad)
    np.testing.assert_allclose(x.grad, theirs.grad)
    np.testing.assert_allclose(start.ctx.get(x.call_id, "grad_params")["value"], theirs.grad, rtol=1e-6)


async def test_a_tensor_op_refuses_to_lose_a_parameters_gradient():
    weight = nn.Parameter(1.0)
    with pytest.raises(TypeError, match="reads a Parameter"):
        (await TensorOp(lambda x: x * weight)(2.0)).compute_grads(1.0)
