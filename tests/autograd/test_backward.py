"""The backward pass, no_grad and custom Functions."""

import threading

import numpy as np
import pytest

from mlrun.autograd import Function, Tensor, no_grad


def leaf(values, dtype="float64"):
    return Tensor(values, requires_grad=True, dtype=dtype)


def test_a_chain_of_100_000_ops_is_differentiated_and_freed():
    y = x = leaf(2)
    for _ in range(100_000):
        y = -y
    y.backward()
    del y
    assert x.grad == 1


def test_stacked_diamonds_visit_each_node_once():
    y = x = leaf(1)
    for _ in range(200):
        y = y * 0.5 + y * 1.5
    y.backward()
    assert x.grad == 2.0**200


def test_gradients_accumulate_in_arrays_of_their_own():
    x, y, seed = leaf([1, 2]), leaf([3, 4]), np.ones(2)
    total = x + y
    total.backward(seed)
    x.grad *= 5
    total.backward(seed)
    assert (x.grad.tolist(), y.grad.tolist(), seed.tolist(), total.grad) == ([6, 6], [2, 2], [1, 1], None)


def test_backward_uses_the_values_of_the_forward_pass():
    x = leaf(3)
    y = x * x
    x.data = 10
    y.backward()
    assert x.grad == 6


def test_backward_explains_misuse():
    with pytest.raises(RuntimeError, match="requires_grad=True"):
        Tensor(1.0).backward()
    with pytest.raises(RuntimeError, match="single number"):
        leaf([1, 2]).backward()
    with pytest.raises(ValueError, match=r"gradient has shape \(3,\)"):
        leaf([1, 2]).backward(np.ones(3))


@pytest.mark.parametrize(
    "op",
    [Tensor.exp, Tensor.sum, Tensor.mean, Tensor.max, Tensor.clip, Tensor.squeeze, lambda x: x[...], lambda x: x.T],
)
def test_no_grad_stops_the_gradient_even_where_an_op_has_nothing_to_do(op):
    x = leaf(2)
    assert not no_grad()(op)(x).requires_grad
    assert op(x).requires_grad


def test_no_grad_nests_and_survives_an_exception():
    x = leaf(2)
    with pytest.raises(KeyError), no_grad():
        with no_grad():
            pass
        assert not (x * x).requires_grad
        raise KeyError
    assert (x * x).requires_grad


def test_no_grad_belongs_to_one_thread():
    x, meeting, seen = leaf(2), threading.Barrier(2, timeout=30), []

    @no_grad()
    def quiet():
        meeting.wait()
        seen.append((x * x).requires_grad)
        meeting.wait()

    thread = threading.Thread(target=quiet)
    thread.start()
    meeting.wait()
    here = (x * x).requires_grad
    meeting.wait()
    thread.join()
    assert (here, seen) == (True, [False])


def function(forward, backward=None):
    return type("Mine", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


class ScaledProduct(Function):
    @staticmethod
    def forward(ctx, x, scale, y):
        ctx.save_for_backward(x, y)
        ctx.scale = scale
        return x * y * np.float64(scale)

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y * ctx.scale, None, grad * x * ctx.scale


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_function_broadcasts_and_keeps_the_dtype(dtype):
    x, y = leaf([[1, 2], [3, 4]], dtype), leaf([10, 20], dtype)
    out = ScaledProduct.apply(x, 2, y)
    (out + ScaledProduct.apply(x, 1, y)).sum().backward()
    np.testing.assert_array_equal(out.data, np.array([[20, 80], [60, 160]], dtype), strict=True)
    np.testing.assert_array_equal(x.grad, np.array([[30, 60], [30, 60]], dtype), strict=True)
    np.testing.assert_array_equal(y.grad, np.array([12, 18], dtype), strict=True)


def test_arrays_and_whole_numbers_do_not_widen_a_function():
    assert ScaledProduct.apply(leaf([1], "float32"), 1, np.ones(1)).dtype == np.float32
    assert ScaledProduct.apply(Tensor([1]), 0.5, Tensor([3])).dtype == np.float32


def test_a_function_may_give_no_gradient():
    x, y = leaf(1), leaf(2)
    function(lambda ctx, x, y: x + y, lambda ctx, grad: (None, grad)).apply(x * 2, y).backward()
    assert (x.grad, y.grad) == (None, 1)


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda ctx, x: (x, x), None, "Mine.forward must return one NumPy array"),
        (lambda ctx, x: np.negative(x, out=x), None, "read-only"),
        (lambda ctx, x: x, lambda ctx, grad: np.negative(grad, out=grad), "read-only"),
        (lambda ctx, x: x, lambda ctx, grad: (grad, grad), "2 gradients for 1 arguments"),
        (lambda ctx, x: x, lambda ctx, grad: np.ones(3), r"shape \(3,\) for an argument of shape \(2,\)"),
    ],
)
def test_a_faulty_function_is_explained(forward, backward, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(forward, backward).apply(leaf([1, 2])).sum().backward()
