"""Values and gradients of the differentiable ops, with torch as the reference."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from popxl_simulator.harness import evaluate, normal, ops, popxl, with_gradients


def agree(ours, theirs, *arrays):
    tensors = [
        torch.tensor(a, dtype=torch.float64, requires_grad=True) if a.dtype.kind == "f" else torch.tensor(a).long()
        for a in arrays
    ]
    expected = theirs(*tensors)
    expected.backward(torch.tensor(normal(*expected.shape, seed=9)).double())
    wanted = [expected.detach(), *(t.grad for t in tensors if t.requires_grad)]
    found = with_gradients(ours, *arrays, upstream=lambda shape: normal(*shape, seed=9))
    for actual, reference in zip(found, wanted, strict=True):
        np.testing.assert_allclose(actual, reference.float().numpy(), rtol=2e-4, atol=2e-5, strict=True)


X, Y = normal(2, 3, 4), normal(2, 3, 4, seed=1)
POSITIVE = np.abs(X) + 0.5


UNARY = ["abs", "exp", "sin", "cos", "tanh", "relu", "floor", "ceil", "sign", "log", "log2", "sqrt"]


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    agree(getattr(ops, name), getattr(torch, name), POSITIVE if name in ("log", "log2", "sqrt") else X)


REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
    "sumsquare": lambda x, *how: (x * x).sum(*how),
    "l1": lambda x, *how: torch.linalg.vector_norm(x, 1, *how),
    "l2": lambda x, *how: torch.linalg.vector_norm(x, 2, *how),
    "logsum": lambda x, *how: x.sum(*how).log(),
}


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (-1, True), ([0, 2], False)])
def test_reduction(name, axis, keepdims):
    dims = (0, 1, 2) if axis is None else axis
    x = POSITIVE if name == "logsum" else X
    agree(lambda t: getattr(ops, name)(t, axis, keepdims), lambda t: REDUCTIONS[name](t, dims, keepdims), x)


INDICES = np.array([[2, 0], [2, 1]], np.int32)
LABELS = np.array([[0, 3, 1], [1, 1, 2]], np.int32)
ONE = np.array([1], np.int32)
CHANNELS = (normal(3), normal(3, seed=1))
CASES = {
    "negate": (lambda x: -x, torch.neg, X),
    "gelu": (ops.gelu, lambda x: F.gelu(x, approximate="tanh"), X),
    "geluerf": (ops.geluerf, F.gelu, X),
    "swish": (ops.swish, F.silu, X),
    "clip": (lambda x: ops.clip(x, -0.3, 0.7), lambda x: x.clamp(-0.3, 0.7), X),
    "pow": (ops.pow, torch.pow, POSITIVE, Y),
    "square": (lambda x: x**2.0, torch.square, X),
    "scalars": (lambda x: 2 / x + 3 * x - (1 - x) % 0.7, lambda x: 2 / x + 3 * x - (1 - x).fmod(0.7), POSITIVE),
    "fan out": (lambda x: x * x + ops.identity(x), lambda x: x * x + x, X),
    "detach": (lambda x: x * x.detach(), lambda x: x * x.detach(), X),
    "where": (lambda x, y: ops.where(ops.greater(x, y), x, y), torch.maximum, X, Y[0]),
    "prod with a zero": (lambda x: ops.prod(x, 1), lambda x: x.prod(1), np.where(X > 1, 0, X)),
    "cumsum": (lambda x: ops.cumsum(x, 1), lambda x: x.cumsum(1), X),
    "reshape": (lambda x: x.reshape((4, -1)), lambda x: x.reshape(4, -1), X),
    "transpose": (lambda x: x.transpose((1, 2, 0)), lambda x: x.permute(1, 2, 0), X),
    "T reverses all axes": (lambda x: x.T, lambda x: x.permute(2, 1, 0), X),
    "slices": (lambda x: x[1, :-1, ::2], lambda x: x[1, :-1, ::2], X),
    "reversal": (lambda x: x[:, ::-1], lambda x: x.flip(1), X),
    "diag": (lambda x: x.diag(), torch.diag, X[0]),
    "concat": (lambda x, y: ops.concat([x, y], -1), lambda x, y: torch.cat([x, y], -1), X, Y[..., :1]),
    "split": (lambda x: ops.mul(*ops.split(x, [1, 2], 1)), lambda x: torch.mul(*x.split([1, 2], 1)), X),
    "gather": (lambda x, i: ops.gather(x, i, 1), lambda x, i: x[:, i], X, INDICES),
    "scatter": (
        lambda x, i, v: ops.scatter(x, i, v, 1),
        lambda x, i, v: x.scatter(1, i, v),
        X[0],
        INDICES,
        Y[0, :2, :2],
    ),
    "onehot": (
        lambda i, v: ops.onehot(i, popxl.constant(4), v, 1),
        lambda i, v: v[F.one_hot(i, 4)].transpose(1, 2),
        LABELS,
        normal(2),
    ),
    "dynamic_slice": (lambda x, i: ops.dynamic_slice(x, i, [2], [2], True), lambda x, i: x[..., 1:3], X, ONE),
    "dynamic_update": (
        lambda x, i, y: ops.dynamic_update(x, i, y, [1], [2], True),
        lambda x, i, y: torch.cat([x[:, :1], y], 1),
        X,
        ONE,
        Y[:, :2],
    ),
    "softmax": (lambda x: ops.softmax(x, -1), lambda x: x.softmax(-1), X),
    "softmax spans later axes": (lambda x: ops.softmax(x, 1), lambda x: x.flatten(1).softmax(1).view(2, 3, 4), X),
    "layer_norm": (ops.layer_norm, lambda x, w, b: F.group_norm(x, 1, w, b), X, *CHANNELS),
    "group_norm": (lambda *a: ops.group_norm(*a, 3), lambda x, w, b: F.group_norm(x, 3, w, b), X, *CHANNELS),
}


@pytest.mark.parametrize("name", CASES)
def test_op(name):
    agree(*CASES[name])


@given(st.sampled_from(["add", "sub", "mul", "div"]), mutually_broadcastable_shapes(num_shapes=2))
def test_broadcasting(name, shapes):
    left, right = shapes.input_shapes
    agree(getattr(ops, name), getattr(torch, name), normal(*left), np.array(abs(normal(*right, seed=1)) + 0.5, "f"))


@given(mutually_broadcastable_shapes(signature=np.matmul.signature, max_side=3, max_dims=2))
def test_matmul(shapes):
    left, right = shapes.input_shapes
    agree(ops.matmul, torch.matmul, normal(*left), normal(*right, seed=1))


def per_axis(data, count, low, high):
    return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))


@given(st.integers(1, 3), st.sampled_from([1, 2, 4]), st.data())
def test_conv(rank, groups, data):
    kernel, stride, dilation = per_axis(data, rank, 1, 3), per_axis(data, rank, 1, 3), per_axis(data, rank, 1, 2)
    padding = per_axis(data, 2 * rank, 0, 2)
    last_axis_first = [pad for axis in reversed(range(rank)) for pad in padding[axis::rank]]
    agree(
        lambda x, w: ops.conv(x, w, stride, padding, dilation, groups),
        lambda x, w: getattr(F, f"conv{rank}d")(F.pad(x, last_axis_first), w, None, stride, 0, dilation, groups),
        normal(2, 4, *[5, 6, 7][:rank]),
        normal(8, 4 // groups, *kernel),
    )


@pytest.mark.parametrize(("pad_type", "pads"), [("same_upper", (0, 1, 0, 1)), ("same_lower", (1, 0, 1, 0))])
def test_conv_same_padding(pad_type, pads):
    x, w = normal(1, 2, 4, 4), normal(3, 2, 2, 2)
    agree(lambda x, w: ops.conv(x, w, pad_type=pad_type), lambda x, w: F.conv2d(F.pad(x, pads), w), x, w)


@given(st.booleans(), st.data())
def test_pools(ceil_mode, data):
    kernel, stride, pad = per_axis(data, 2, 3, 4), per_axis(data, 2, 1, 2), per_axis(data, 2, 0, 1)
    x = normal(2, 2, 7, 8)
    agree(
        lambda t: ops.max_pool(t, kernel, stride, pad * 2, ceil_mode=ceil_mode),
        lambda t: F.max_pool2d(t, kernel, stride, pad, ceil_mode=ceil_mode),
        x,
    )
    agree(
        lambda t: ops.average_pool(t, kernel, stride, pad * 2, ceil_mode=ceil_mode),
        lambda t: F.avg_pool2d(t, kernel, stride, pad, ceil_mode, count_include_pad=False),
        x,
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignore", [None, 1])
def test_losses(reduction, ignore):
    def reference(logits, labels):
        return F.cross_entropy(logits.transpose(1, 2), labels, ignore_index=ignore or -100, reduction=reduction)

    agree(lambda x, y: ops.nll_loss(ops.softmax(x, 2), y, ignore, reduction), reference, X, LABELS)
    agree(lambda x, y: ops.nll_loss(x - ops.logsumexp(x, 2, True), y, ignore, reduction, True), reference, X, LABELS)

    loss, dx = evaluate(
        lambda x, y: ops.nll_loss_with_softmax_grad(ops.softmax(x, 2), y, 3, ignore, reduction), X, LABELS
    )
    logits = torch.tensor(X, requires_grad=True)
    expected = reference(logits, torch.tensor(LABELS).long())
    (3 * expected).sum().backward()
    np.testing.assert_allclose(loss, expected.detach(), rtol=1e-5)
    np.testing.assert_allclose(dx, logits.grad, atol=1e-6)


def test_batch_norm_inference():
    scale, bias, mean, var = *CHANNELS, normal(3, seed=2), POSITIVE[0, :, 0]
    expected = F.batch_norm(*map(torch.tensor, (X, mean, var, scale, bias)))
    np.testing.assert_allclose(evaluate(ops.batch_norm_inference, X, scale, bias, mean, var), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["exp", "relu", "gelu", "geluerf", "swish"])
def test_in_place_forms_overwrite_their_input(name):
    results = evaluate(lambda x: [getattr(ops, name)(x), getattr(ops, f"{name}_")(x), x], X)
    assert all(np.array_equal(result, results[0]) for result in results)
