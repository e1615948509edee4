"""Each primitive's value and derivative, against torch and against finite differences."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mlrun.autograd import Tensor
from mlrun.autograd.primitives import PRIMITIVES

RNG = np.random.default_rng(0)
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


def normal(*shape):
    return RNG.normal(size=shape)


def case(name, oracle, *inputs, **attrs):
    return pytest.param(name, oracle, inputs, attrs, id=name)


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True, eps=1e-3)


X, ROW, IMAGES, POSITIVE = normal(3, 4), normal(4), normal(2, 4, 6, 5), RNG.uniform(0.5, 2, (3, 4))
PICKS = np.array([[0, 2], [2, 2], [1, 0]])
WINDOW = {"stride": (2, 1), "padding": (1, 0)}
CASES = [
    *(case(name, getattr(torch, name), X) for name in ("neg", "exp", "sin", "cos", "tanh", "sigmoid", "abs", "relu")),
    *(case(name, getattr(torch, name), POSITIVE) for name in ("log", "sqrt")),
    *(case(name, getattr(F, name), X * 3) for name in ("softplus", "gelu")),
    *(case(name, getattr(torch, name), X, ROW) for name in ("add", "sub", "mul", "maximum", "less", "less_equal")),
    *(case("pow", lambda x, p=p: x**p, POSITIVE, exponent=p) for p in (-1.5, 0.0, 0.5, 1.0)),
    case("pow", lambda x: x**3, X, exponent=3.0),
    case("div", torch.div, ROW, POSITIVE),
    case("cast", lambda x: x.double(), X, dtype="float64"),
    case("cast", lambda x: x.long(), X * 3, dtype="int64"),
    case("detach", torch.detach, X),
    case("where", torch.where, X > 0, X, ROW),
    case("where", torch.where, np.array(False), X, POSITIVE),
    case("equal", torch.eq, X, X[0]),
    case("less", torch.less, X, X[0]),
    case("less_equal", torch.less_equal, X, X[0]),
    case("isfinite", torch.isfinite, np.array([1, np.inf, -np.inf, np.nan])),
    case("not", torch.logical_not, X > 0),
    case("and", torch.logical_and, X > 0, ROW > 0),
    case("or", torch.logical_or, X > 0, ROW > 0),
    case("sum", lambda x: x.sum((0, 2), keepdim=True), IMAGES, axes=(0, 2)),
    case("max", lambda x: x.amax((1, 3), keepdim=True), IMAGES, axes=(1, 3)),
    case("argmax", lambda x: x.argmax(1, keepdim=True), X, axis=1),
    case("variance", lambda x: x.var((0, 2), keepdim=True, correction=0), IMAGES, axes=(0, 2)),
    case("log_softmax", lambda x: x.log_softmax(1), IMAGES, axis=1),
    case("reshape", lambda x: x.reshape(2, 6), X, shape=(2, 6)),
    case("transpose", lambda x: x.permute(2, 0, 3, 1), IMAGES, axes=(2, 0, 3, 1)),
    case("broadcast", lambda x: x.expand(2, 3, 4), normal(3, 1), shape=(2, 3, 4)),
    case("slice", lambda x: x[1:3, 0:4:2], X, bounds=((1, 3, 1), (0, 4, 2))),
    case("concat", lambda *parts: torch.cat(parts, 1), X, normal(3, 1), normal(3, 2), axis=1),
    case("concat", lambda x: torch.cat([x]), X, axis=0),
    case("take", lambda x, index: x[:, index], IMAGES, PICKS, axis=1),
    case("gather", lambda x, index: x.gather(1, index), normal(3, 4, 2), np.stack([PICKS, 2 - PICKS], 2), axis=1),
    case("matmul", torch.matmul, normal(2, 1, 3, 4), normal(5, 4, 2)),
    case("linear", F.linear, normal(2, 3, 4), normal(5, 4), normal(5)),
    case("linear", F.linear, ROW, normal(5, 4)),
    case(
        "conv2d",
        lambda *inputs: F.conv2d(*inputs, dilation=(1, 2), groups=2, **WINDOW),
        *(IMAGES, normal(6, 2, 3, 2), normal(6)),
        dilation=(1, 2),
        groups=2,
        **WINDOW,
    ),
    case("max_pool2d", lambda x: F.max_pool2d(x, (3, 2), **WINDOW), IMAGES, kernel=(3, 2), **WINDOW),
    case("avg_pool2d", lambda x: F.avg_pool2d(x, (3, 2), **WINDOW), IMAGES, kernel=(3, 2), **WINDOW),
    case("batch_norm", batch_norm, IMAGES, normal(4), normal(4), eps=1e-3),
    case("batch_norm", batch_norm, X, normal(4), normal(4), eps=1e-3),
    case("channel_moments", lambda x: torch.stack(torch.var_mean(x.detach(), (0, 2, 3), False)[::-1]), IMAGES),
    case("layer_norm", lambda x, w, b: F.layer_norm(x, (5,), w, b, 1e-3), IMAGES, normal(5), normal(5), eps=1e-3),
]


def call(name, arrays, attrs):
    inputs = [Tensor(each, requires_grad=each.dtype.kind == "f") for each in arrays]
    return inputs, inputs[0]._op(name, *inputs[1:], **attrs)


def test_every_primitive_has_a_case():
    assert {each.values[0] for each in CASES} == set(PRIMITIVES)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("name", "oracle", "arrays", "attrs"), CASES)
def test_value_gradient_and_dtype_equal_torch(name, oracle, arrays, attrs, dtype):
    arrays = [each.astype(dtype if each.dtype.kind == "f" else each.dtype) for each in arrays]
    theirs = [torch.tensor(each, requires_grad=each.dtype.kind == "f") for each in arrays]
    for each in arrays:
        each.flags.writeable = False  # no primitive may write to its inputs
    ours, out = call(name, arrays, attrs)
    expected = oracle(*theirs)
    close = {"rtol": TOLERANCE[dtype], "atol": TOLERANCE[dtype], "strict": True}
    np.testing.assert_allclose(out.data, expected.detach().numpy(), **close)
    assert out.requires_grad == expected.requires_grad
    if out.requires_grad:
        grad = np.random.default_rng(1).normal(size=out.shape).astype(out.dtype)
        expected.backward(torch.tensor(grad))
        grad.flags.writeable = False
        out.backward(grad)
        for mine, other in zip(ours, theirs, strict=True):
            if other.requires_grad:
                np.testing.assert_allclose(mine.grad, other.grad.numpy(), **close)


@pytest.mark.parametrize(
    ("name", "oracle", "arrays", "attrs"),
    [each for each in CASES if call(each.values[0], *each.values[2:])[1].requires_grad],
)
def test_each_gradient_alone_equals_finite_differences(name, oracle, arrays, attrs):
    rng = np.random.default_rng(2)
    for place in (place for place, each in enumerate(arrays) if each.dtype.kind == "f"):
        first, *rest = inputs = [Tensor(each, requires_grad=index == place) for index, each in enumerate(arrays)]
        out = first._op(name, *rest, **attrs)
        grad, direction = rng.normal(size=out.shape), rng.normal(size=arrays[place].shape)
        out.backward(grad)
        above, below = (
            call(name, [*arrays[:place], arrays[place] + step * direction, *arrays[place + 1 :]], attrs)[1].data
            for step in (1e-6, -1e-6)
        )
        slope = ((above - below) * grad).sum() / 2e-6
        assert (inputs[place].grad * direction).sum() == pytest.approx(slope, rel=1e-7, abs=1e-7)
        assert sum(each.grad is not None for each in inputs) == 1


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", ["sigmoid", "softplus", "gelu", "tanh"])
def test_activations_hold_over_their_whole_range(name, dtype):
    values = np.concatenate([np.linspace(-12, 12, 4001), [-1e18, -1e4, 1e4, 1e18]]).astype(dtype)
    ours, theirs = Tensor(values, requires_grad=True), torch.tensor(values, dtype=torch.float64, requires_grad=True)
    expected = F.softplus(theirs, threshold=50) if name == "softplus" else getattr(F, name)(theirs)
    out = getattr(ours, name)()
    out.backward(np.ones_like(values))
    expected.sum().backward()
    bound = 1e-6 if dtype == "float32" else 1e-14
    np.testing.assert_allclose(out.data, expected.detach(), rtol=bound, atol=bound)
    np.testing.assert_allclose(ours.grad, theirs.grad, rtol=bound, atol=bound)


@pytest.mark.parametrize("name", ["relu", "gelu", "sigmoid", "softplus"])
def test_nan_is_never_hidden(name):
    assert np.isnan(getattr(Tensor(np.nan), name)().item())


@pytest.mark.parametrize("name", ["take", "gather"])
def test_a_negative_index_is_refused_when_a_graph_is_replayed(name):
    with pytest.raises(IndexError, match="index -1 is out of range"):
        PRIMITIVES[name].run([X, -PICKS // 2], {"axis": 1})
