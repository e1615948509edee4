"""How modules find, name, save and convert their parameters and buffers."""

import copy

import numpy as np
import pytest

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.autograd.context import setting
from mlrun.autograd.tracing import trace
from mlrun.nn.module import PATHS


class Model(nn.Module):
    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.scale = nn.Parameter(rng.normal(size=2).astype("float32"), requires_grad=False)
        self.body = nn.Sequential(nn.Linear(2, 2, False, rng=rng), nn.BatchNorm1d(2, affine=False))
        self.heads = {"a": [nn.Linear(2, 2, rng=rng)], "again": self.body}
        self.heads["a"][0].weight = self.body[0].weight
        self.register_buffer("calls", 0)

    def forward(self, x):
        self.calls = self.calls + 1
        return self.heads["a"][0](self.body(x)) * self.scale


X = np.random.default_rng(0).normal(size=(4, 2))


def test_tied_weights_and_shared_modules_are_listed_once():
    model = Model()
    model.body.owner = model
    assert [path for path, _ in model.named_parameters()] == ["scale", "body.0.weight", "heads.a.0.bias"]
    assert [path for path, _ in model.named_buffers()] == ["calls", "body.1.running_mean", "body.1.running_var"]


def test_a_tied_weight_gets_both_gradients():
    first, second = nn.Linear(1, 1, False), nn.Linear(1, 1, False)
    first.weight = second.weight = nn.Parameter([[3.0]])
    model = nn.Sequential(first, second)
    model([1.0]).backward()
    assert [each.grad.item() for each in model.parameters()] == [6]
    model.zero_grad()
    assert first.weight.grad is None


def test_a_state_dict_is_a_copy_that_restores_the_model():
    model, other = Model(), Model(seed=1)
    model(X)
    state = model.state_dict()
    other.load_state_dict(state)
    for value in state.values():
        value[...] = 0
    assert other.calls.item() == 1
    assert other.heads["a"][0].weight is other.body[0].weight
    assert other.eval()(X).tolist() == model.eval()(X).tolist()


@pytest.mark.parametrize(
    ("change", "message"), [({"x": 1}, r"unexpected \['x'\]"), ({"calls": np.ones(2)}, r"calls has shape \(\)")]
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    model = Model()
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(Model(seed=1).state_dict() | change)
    np.testing.assert_equal(model.state_dict(), Model().state_dict())


def test_a_deep_copy_is_independent_and_still_tied():
    model = Model()
    twin = copy.deepcopy(model)
    assert twin.heads["a"][0].weight is twin.body[0].weight
    assert twin(X).tolist() == Model()(X).tolist()
    assert model.calls.item() == 0


@pytest.mark.parametrize("dtype", ["float64", np.float64, np.dtype("float64"), float])
def test_to_converts_only_floats(dtype):
    state = Model().to(dtype).state_dict()
    assert state.pop("calls").dtype == np.int64
    assert {value.dtype.name for value in state.values()} == {"float64"}


def test_a_buffer_keeps_its_dtype_and_never_a_gradient():
    module = nn.Module()
    for _ in range(2):
        module.register_buffer("level", np.float64(0))
    module.level = 0.1
    assert module.level.item() == 0.1
    module.level = Tensor(2.0, requires_grad=True)
    assert (module.level.dtype, module.level.requires_grad, len(module.named_buffers())) == ("float64", False, 1)


def test_the_mode_reaches_every_module():
    model = Model()
    assert [module.training for _, module in model.eval().named_modules()] == [False] * 5
    assert model.train().body[1].training


def test_containers():
    chain = nn.Sequential(nn.ReLU(), nn.Identity()).append(nn.Sigmoid())
    assert (len(chain), chain([-1.0]).item(), chain[:2]([-1.0]).item()) == (3, 0.5, 0)
    assert list(nn.ModuleList([nn.ReLU(), nn.Linear(1, 1)]).state_dict()) == ["1.weight", "1.bias"]


def test_traced_nodes_carry_the_module_path():
    model = nn.Sequential(nn.ReLU(), nn.Sequential(nn.Tanh()))
    with setting(PATHS, {id(module): path for path, module in model.named_modules()}):
        graph = trace(lambda tracer: {"out": model(tracer.declare("x", Tensor(X))).exp()})
    assert [node.module for node in graph.nodes] == ["", "0", "1.0", ""]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Model().to("cuda"), "float32 or float64"),
        (lambda: Model().to(int), "float32 or float64"),
        (lambda: nn.Sequential([nn.ReLU()]), "separate arguments"),
        (lambda: nn.Sequential(nn.ReLU), "separate arguments"),
        (lambda: nn.ModuleList()(X), "ModuleList has no forward"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        misuse()
