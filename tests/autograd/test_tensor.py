"""A Tensor's methods: broadcasting, reductions, shapes, ties and dtypes."""

import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as hnp

from mlrun import nn
from mlrun.autograd import Tensor, concat, maximum, minimum, stack, where


def values(*shapes):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.uniform(0.5, 2, shape)) for shape in shapes]


def assert_like_torch(ours, theirs, *arrays):
    mine = [Tensor(each, requires_grad=True) for each in arrays]
    other = [torch.tensor(each, requires_grad=True) for each in arrays]
    out, expected = ours(*mine), theirs(*other)
    np.testing.assert_allclose(out.data, expected.detach().numpy(), rtol=1e-12, atol=1e-12, strict=True)
    grad = np.random.default_rng(1).normal(size=out.shape)
    out.backward(grad)
    expected.backward(torch.tensor(grad))
    for one, another in zip(mine, other, strict=True):
        np.testing.assert_allclose(one.grad, another.grad.numpy(), rtol=1e-11, atol=1e-11, strict=True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(each, each) for each in (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)]
    + [(maximum, torch.maximum), (minimum, torch.minimum)]
    + [(lambda x, y: where(x > 1, x, y), lambda x, y: torch.where(x > 1, x, y))],
)
@given(hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=3))
def test_broadcasting(ours, theirs, shapes):
    assert_like_torch(ours, theirs, *values(*shapes.input_shapes))


@given(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, max_side=3, max_dims=2))
def test_matmul_of_vectors_matrices_and_batches(shapes):
    assert_like_torch(operator.matmul, operator.matmul, *values(*shapes.input_shapes))


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("axis", [None, 0, -1, (2, 0), [-2]])
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "var", "std", "logsumexp"])
def test_reductions(name, axis, keep):
    oracle = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
    options = {"correction": 0} if name in ("var", "std") else {}
    dims = (0, 1, 2) if axis is None else axis
    for ours in (lambda x: getattr(x, name)(axis, keep), lambda x: getattr(x, name)(dim=axis, keepdim=keep)):
        assert_like_torch(ours, lambda x: oracle(x, dims, keepdim=keep, **options), *values((2, 3, 4)))


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: 2 - x,
        lambda x: 2 / x,
        lambda x: 2**x,
        lambda x: abs(1 - x).square(),
        lambda x: x.softmax(dim=1),
        lambda x: x.log_softmax(-1),
        lambda x: x.clamp(min=0.8, max=1.5),
        lambda x: x.masked_fill(~((x > 1) & (x <= 1.5) | (x < 0.6)), 3),
        lambda x: x.view(-1, 4),
        lambda x: x.reshape((4, 6)).T,
        lambda x: x.flatten(1),
        lambda x: x.flatten(0, -2),
        lambda x: x.sum().flatten(),
        lambda x: x.unsqueeze(-1).unsqueeze(0).squeeze(dim=0),
        lambda x: x[:1].squeeze(),
        lambda x: x.permute(-1, 0, 1),
        lambda x: x.transpose(0, -1),
        lambda x: x.broadcast_to((2, 2, 3, 4)),
        lambda x: x.chunk(2, dim=1)[1],
        lambda x: x.gather(2, (x[..., :2] > 1) * 3),
        lambda x: sum(row * row for row in x),
    ],
)
def test_expressions_that_read_as_in_torch(expression):
    assert_like_torch(expression, expression, *values((2, 3, 4)))


def test_joining_and_sample_variance():
    arrays = values((2, 3), (2, 3))
    assert_like_torch(lambda *parts: concat(parts, dim=-1), lambda *parts: torch.cat(parts, -1), *arrays)
    assert_like_torch(lambda *parts: stack(parts, -1), lambda *parts: torch.stack(parts, -1), *arrays)
    assert_like_torch(lambda x: x.std(1, ddof=1), lambda x: x.std(1), arrays[0])


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    ("function", "point", "gradient"),
    [
        (Tensor.relu, [-1, 0, 1], [0, 0, 1]),
        (Tensor.abs, [-1, 0, 1], [-1, 0, 1]),
        (lambda x: x.clip(0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda x: maximum(x, 0), [-1, 0, 1], [0, 0.5, 1]),
        (lambda x: minimum(x, 0), [-1, 0, 1], [1, 0.5, 0]),
        (Tensor.max, [2, 1, 2], [0.5, 0, 0.5]),
        (Tensor.min, [1, 1, 2], [0.5, 0.5, 0]),
        (Tensor.std, [3, 3], [0, 0]),
        (lambda x: x**0, [0], [0]),
        (Tensor.logsumexp, [-np.inf, 1000, 1000], [0, 0.5, 0.5]),
        # A value that was not selected gets no gradient, even when the one arriving is infinite.
        (lambda x: x.relu().sqrt(), [-1, 4], [0, 0.25]),
        (lambda x: maximum(x, 0).sqrt(), [-1, 4], [0, 0.25]),
        (lambda x: x.clip(min=0).sqrt(), [-1, 4], [0, 0.25]),
        (lambda x: nn.MaxPool2d(2)(x.reshape(1, 1, 2, 2)).sqrt(), [-1, 0, 0, -1], [0, np.inf, 0, 0]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ties_and_kinks(function, point, gradient, dtype):
    x = Tensor(point, requires_grad=True, dtype=dtype)
    function(x).sum().backward()
    assert x.grad.tolist() == gradient


def test_argmax_takes_the_first_of_a_tie():
    x = Tensor([[1, 3, 3], [3, 0, 3]])
    assert (x.argmax().item(), x.argmax(dim=-1).tolist(), x.argmax(0).tolist()) == (1, [1, 0], [1, 0, 0])


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64", "bool"])
def test_extremes_of_whole_numbers(dtype):
    array = np.array([[0, 1, -128], [5, 0, 7]]).astype(dtype)
    x = Tensor(array)
    for out, expected in [
        (x.min(0), array.min(0)),
        (x.max(0), array.max(0)),
        (minimum(x[0], x[1]), array.min(0)),
        (np.minimum(x[0], x[1]), array.min(0)),
    ]:
        np.testing.assert_array_equal(out.data, expected, strict=True)
    np.testing.assert_allclose(x.logsumexp(1).data, np.logaddexp.reduce(array.astype(float), 1), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("other", [2, 0.1, np.float64(0.1), np.array([0.1, 0.2]), np.array([1, 2]), [0.1, 0.2]])
def test_scalars_and_arrays_never_promote_a_float(other, dtype):
    array = np.array([1, 2], dtype)
    for op in (operator.add, operator.sub, operator.mul, operator.truediv, operator.lt, operator.ge, operator.ne):
        x, plain = Tensor(array, requires_grad=True), np.asarray(other, dtype)
        np.testing.assert_array_equal(op(x, other).data, op(array, plain), strict=True)
        np.testing.assert_array_equal(op(other, x).data, op(plain, array), strict=True)


def test_dtypes_of_mixed_tensors():
    narrow, wide, pixels = Tensor([1.0], requires_grad=True), Tensor(np.ones(1)), Tensor(np.uint8([1, 200]))
    (narrow * wide).backward()
    assert (narrow.grad.dtype, (narrow * wide).dtype, (pixels / 255).dtype) == ("float32", "float64", "float32")
    assert (pixels - 128).tolist() == [-127, 72]
    assert ((pixels > 0) + (pixels > 9)).tolist() == [1, 2]
    assert (pixels > 0).sum().item() == 2
    assert (True & (pixels > 9)).tolist() == [False, True]
    assert Tensor(np.ones(1, ">f4")).dtype == np.float32


def test_numpy_functions_keep_the_gradient_or_refuse():
    x = Tensor([0.0, 1.0], requires_grad=True)
    (np.exp(x).sum() + np.ones(2) @ x + [2, 3] @ x).backward()
    np.testing.assert_allclose(x.grad, [4, np.e + 4], rtol=1e-6)
    for lossy in (np.asarray, np.arctan):
        with pytest.raises(TypeError, match="drop this Tensor's gradient"):
            lossy(x)


def test_printing():
    assert repr(Tensor([1.5], requires_grad=True)) == "Tensor([1.5], dtype=float32, requires_grad=True)"
    assert f"{Tensor(0.126):.2f}" == "0.13"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: Tensor("a"), "holds real numbers"),
        (lambda x: Tensor([1], requires_grad=True), "only a float Tensor"),
        (lambda x: x @ x, r"shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: x * None, "cannot be combined with None"),
        (lambda x: x & x, "need boolean"),
        (lambda x: x.sum(2), "axis 2 is out of bounds"),
        (lambda x: x.swapaxes(0, 2), "axis 2 is out of bounds"),
        (lambda x: x.reshape(4), "cannot reshape"),
        (lambda x: x.flatten(1, 0), "cannot flatten"),
        (lambda x: x.chunk(0), "into 0 chunks"),
        (lambda x: x.var(0, ddof=2), "needs more than 2 values"),
        (lambda x: x.gather(1, [0, 1]), "cannot gather"),
        (lambda x: x.gather(1, [[0], [3]]), "do not fit an axis of 3"),
        (lambda x: concat([]), "at least one"),
        (lambda x: stack([]), "at least one"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        misuse(Tensor(np.ones((2, 3))))


@pytest.mark.parametrize("exponents", [[0, 1, 2, 3], [1.0, 2.0, 5.0, 8.0]])
def test_an_array_of_whole_exponents_takes_any_base(exponents):
    bases, exponents = np.array([[-2.5], [-1], [0], [0.5]]), np.array(exponents)
    assert_like_torch(lambda x: x**exponents, lambda x: x ** torch.tensor(exponents), bases)


def test_powers_at_and_below_zero_are_numpys():
    bases, exponents = np.array([[-2.0], [0], [3]]), np.array([-3, -2, -0.5, 0, 0.5, 1, 2.5, 7])
    with np.errstate(all="ignore"):
        expected = bases**exponents
    np.testing.assert_allclose((Tensor(bases) ** Tensor(exponents)).data, expected, rtol=1e-14)
    for base, row in zip(bases[:, 0].tolist(), expected, strict=True):
        np.testing.assert_allclose((base ** Tensor(exponents)).data, row, rtol=1e-14)
