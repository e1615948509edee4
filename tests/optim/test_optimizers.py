"""Optimizers and clipping against torch's, and LAMB against its paper."""

import numpy as np
import pytest
import torch

from mlrun import nn, optim
from mlrun.autograd import Tensor
from mlrun.config.options import OPTIONS
from mlrun.optim.gradients import p_norms

SETTINGS = [
    *((name, {}) for name in ("SGD", "Adam", "AdamW", "RMSprop")),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.05, "betas": (0.7, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.5), "amsgrad": True}),
    ("AdamW", {"lr": 0.05, "betas": (0.8, 0.6), "weight_decay": 0.3, "amsgrad": True}),
    ("AdamW", {"weight_decay": 0.0}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.01, "weight_decay": 0.1}),
    ("RMSprop", {"momentum": 0.7, "centered": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1}),
    ("Adafactor", {"weight_decay": 0.1}),
]


def draw(seed, dtype="float64"):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(size=shape), dtype) for shape in ((3, 2), (4,), ())]


def twins(dtype="float64"):
    return [nn.Parameter(each) for each in draw(0, dtype)], [torch.tensor(each) for each in draw(0, dtype)]


def give(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad if grad is None or isinstance(param, Tensor) else torch.tensor(grad)


def test_every_rule_is_tested():
    elsewhere = {"lamb", "lion", "muon", "schedule_free"}  # below, or in test_open_rules.py
    assert {name.lower() for name, _ in SETTINGS} | elsewhere == OPTIONS["optimizer"].keys()


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-6), ("float64", 1e-13)])
@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_whole_runs_equal_torch(name, options, dtype, bound):
    ours, theirs = twins(dtype)
    optimizers = getattr(optim, name)(ours, **options), getattr(torch.optim, name)(theirs, **options)
    for step in range(40):
        grads = draw(step + 1, dtype)
        grads[1] = grads[1] if step % 3 else None  # a parameter without a gradient keeps its own step count
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            give(params, grads)
            optimizer.step()
        for mine, other in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(mine.data, other.numpy(), rtol=bound, atol=bound, strict=True)


@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_lamb_follows_the_paper(scale, decay):
    x, m, v = draw(0)[0] * scale, 0, 0
    param = nn.Parameter(x)
    optimizer = optim.LAMB([param], 0.02, betas=(0.8, 0.95), eps=1e-3, weight_decay=decay)
    for t in range(1, 40):
        g = param.grad = draw(t)[0] * (t > 1)
        optimizer.step()
        m, v = 0.8 * m + 0.2 * g, 0.95 * v + 0.05 * g**2
        r = m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-3) + decay * x
        x = x - 0.02 * (np.linalg.norm(x) / np.linalg.norm(r) if x.any() and r.any() else 1) * r
        np.testing.assert_allclose(param.data, x, rtol=1e-12)


@pytest.mark.parametrize(("name", "options"), [*SETTINGS, ("LAMB", {})])
def test_a_saved_state_continues_exactly(name, options):
    def finish(reload):
        params = twins()[0]
        optimizer = getattr(optim, name)(params, **options)
        optimizer.lr /= 2
        for step in range(5):
            give(params, draw(step))
            optimizer.step()
            if reload:
                state, optimizer = optimizer.state_dict(), getattr(optim, name)(params, **options)
                optimizer.load_state_dict(state)
        return [each.tolist() for each in params]

    assert finish(reload=True) == finish(reload=False)


@pytest.mark.parametrize("given", [lambda param: param, lambda param: [param, param], lambda param: iter([param])])
def test_a_lone_or_repeated_parameter_counts_once(given):
    param = nn.Parameter([1.0, 1.0])
    optimizer = optim.SGD(given(param), lr=1)
    (param * [3, 4]).sum().backward()
    assert optim.clip_grad_norm_(given(param), float("inf")) == 5
    optimizer.step()
    optimizer.zero_grad()
    assert (param.tolist(), param.grad) == ([-2, -3], None)


@pytest.mark.parametrize("limit", [0.5, 100])
@pytest.mark.parametrize("name", ["clip_grad_norm_", "clip_grad_value_"])
def test_clipping(name, limit):
    ours, theirs = twins()
    for params in (ours, theirs):
        give(params, [draw(1)[0], None, draw(1)[2]])
    norm, expected = getattr(optim, name)(ours, limit), getattr(torch.nn.utils, name)(theirs, limit)
    assert norm == (None if expected is None else pytest.approx(expected.item(), rel=1e-13))
    for place in (0, 2):
        np.testing.assert_allclose(ours[place].grad, theirs[place].grad.numpy(), rtol=1e-13, strict=True)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, np.inf])
def test_gradient_norms(p):
    flat = [each.ravel() for each in draw(0)]
    norms, total = p_norms([Tensor(each) for each in draw(0)], p)
    expected = [np.linalg.norm(each, p) for each in (*flat, np.concatenate(flat))]
    assert [each.item() for each in (*norms, total)] == pytest.approx(expected, rel=1e-13)


def state_of_sgd(params):
    optimizer = optim.SGD(params, momentum=0.9)
    give(params, draw(0))
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda params: optim.SGD(params, -1), "lr must be a number at least 0"),
        (lambda params: optim.SGD(params, nesterov=True), "needs a momentum"),
        (lambda params: optim.Adam(params, learning_rate=1), "Did you mean 'lr'"),
        (lambda params: optim.Adam(params, betas=(0.9, 1)), "below 1"),
        (lambda params: optim.Adam(params, groups=[]), "an optimizer for each"),
        (lambda params: optim.Adam([]), "list of Tensors"),
        (lambda params: optim.Adam(nn.Linear(1, 1)), r"model.parameters\(\), but got a Linear"),
        (lambda params: optim.Adam([{"params": params}]), "but got a dict"),
        (lambda params: optim.Adam([params[0] * 2]), "never gets a .grad"),
        (lambda params: optim.Adam(params[:1]).load_state_dict(state_of_sgd(params)), "for 3 parameters, not 1"),
        (lambda params: optim.Adam(params).load_state_dict(state_of_sgd(params)), "this optimizer keeps"),
        (lambda params: optim.clip_grad_norm_(params, -1), "max_norm must be a number above 0"),
        (lambda params: optim.clip_grad_value_(params, float("nan")), "clip_value must be a number above 0"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(twins()[0])
