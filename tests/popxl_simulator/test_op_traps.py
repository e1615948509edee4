"""Where popxl's ops differ from what a NumPy or torch user expects."""

import numpy as np
import pytest

from popxl_simulator.harness import PopartError, evaluate, normal, ops, popxl, stored, with_gradients

FLOATS = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
INTS = np.array([1, 2, 3], np.int32)


@pytest.mark.parametrize(
    ("build", "error"),
    [
        (lambda x, i: x + i, PopartError),
        (lambda x, i: x**2, PopartError),
        (lambda x, i: ops.greater(x, i), PopartError),
        (lambda x, i: ops.where(i, x, i), PopartError),
        (lambda x, i: x * ops.cast(x, popxl.float16), PopartError),
        (lambda x, i: ops.concat([x[0], i]), TypeError),
        (lambda x, i: ops.add(x, 1.0), TypeError),
        (lambda x, i: ops.exp(i), PopartError),
        (lambda x, i: ops.sum(ops.equal(i, i)), PopartError),
        (lambda x, i: x < x, TypeError),
        (lambda x, i: x > 0, TypeError),
        (lambda x, i: list(x), TypeError),
        (lambda x, i: x.sum(), AttributeError),
        (lambda x, i: ops.sigmoid(x), AttributeError),
        (lambda x, i: x[None], TypeError),
        (lambda x, i: x[..., 0], TypeError),
        (lambda x, i: x[:, i], TypeError),
        (lambda x, i: x[-1], ValueError),
        (lambda x, i: x.reshape(3, 2), TypeError),
        (lambda x, i: x.reshape(6), TypeError),
        (lambda x, i: x.reshape((4, 2)), PopartError),
        (lambda x, i: x.transpose(0, 1), TypeError),
        (lambda x, i: x.transpose((-1, 0)), ValueError),
        (lambda x, i: ops.slice(x, 0, 2, 2), PopartError),
        (lambda x, i: x + x.T, PopartError),
        (lambda x, i: x @ x, PopartError),
        (lambda x, i: ops.add_(x[0], x), PopartError),
        (lambda x, i: ops.argmax(x, axis=1), TypeError),
        (lambda x, i: ops.sum(x, dim=1), TypeError),
        (lambda x, i: ops.onehot(i, 4, x[0, :2], -1), TypeError),
        (lambda x, i: ops.onehot(i, i[0], x[0, :2], -1), PopartError),
        (lambda x, i: ops.nll_loss(x, i), PopartError),
        (lambda x, i: ops.nll_loss(x, x[:, 0]), PopartError),
        (lambda x, i: ops.dropout(x, i[:2], 0.5), ValueError),
        (lambda x, i: ops.layer_norm(x.reshape((1, 2, 3)), x[0], x[0]), PopartError),
        (lambda x, i: ops.conv(*[x.reshape((1, 1, 2, 3))] * 2, stride=1), TypeError),
        (lambda x, i: ops.conv(*[x.reshape((1, 1, 2, 3))] * 2, padding=(1, 1)), PopartError),
        (lambda x, i: ops.conv(*[x.reshape((1, 2, 3))] * 2), PopartError),
        (lambda x, i: ops.conv(*[x.reshape((1, 2, 1, 3))] * 2, groups=2), PopartError),
        (lambda x, i: ops.max_pool(x.reshape((1, 1, 6)), (2,), dilation=(2,)), PopartError),
    ],
)
def test_refused_while_building(ir, build, error):
    x, i = popxl.variable(FLOATS), popxl.variable(INTS)
    with pytest.raises(error):
        build(x, i)


def test_64_bit_data_is_narrowed_but_a_64_bit_type_does_not_compile(ir):
    assert [popxl.variable(np.ones(1, kind)).dtype.name for kind in ("f8", "i8", "u8")] == [
        "float32",
        "int32",
        "uint32",
    ]
    stored(popxl.variable(1.0, popxl.float64) * 2)
    with pytest.raises(PopartError, match="64-bit"):
        popxl.Session(ir)


def test_a_host_scalar_takes_the_tensors_type():
    halved, quotient = evaluate(lambda i: [i * 0.5, -i / 2], INTS)
    assert halved.tolist() == [0, 0, 0]
    assert quotient.tolist() == [0, -1, -1]


def test_only_plus_equals_is_in_place():
    def build(x):
        added = subtracted = multiplied = x
        added += 1
        subtracted -= 10
        multiplied *= 10
        return x

    assert evaluate(build, INTS).tolist() == [2, 3, 4]


def test_equality_is_identity(ir):
    x = popxl.variable(1.0)
    assert (x == x, x == popxl.variable(1.0), x == 1.0) == (True, False, False)


def test_logic_and_positions():
    x = np.array([0, np.nan, np.inf, 2], np.float32)
    results = evaluate(lambda t: [ops.isnan(t) | ops.isinf(t), ~ops.isfinite(t), t & ops.equal(t, t)], x)
    assert np.array(results).tolist() == [[0, 1, 1, 0], [0, 1, 1, 0], [0, 0, 1, 1]]
    largest, smallest = evaluate(lambda t: [ops.argmax(t), ops.argmin(t, 1, keepdim=True)], FLOATS)
    assert (largest.tolist(), smallest.tolist(), largest.dtype) == ([1, 1, 1], [[0], [0]], np.int32)


@pytest.mark.parametrize(
    "maximum",
    [ops.max, lambda x: ops.maximum(x[0], x[1]), lambda x: ops.max_pool(x.reshape((1, 1, 2)), (2,))],
)
def test_every_tied_element_gets_the_whole_gradient(maximum):
    assert with_gradients(maximum, np.zeros(2, np.float32))[1].tolist() == [1, 1]


def test_clip_gives_no_gradient_on_its_bounds():
    assert with_gradients(lambda x: ops.clip(x, 1, 3), FLOATS[0])[1].tolist() == [0, 1, 0]


def test_pool_stride_defaults_to_one():
    assert evaluate(lambda x: ops.max_pool(x.reshape((1, 1, 6)), (2,)), FLOATS).tolist() == [[[2, 3, 4, 5, 6]]]


def test_gather_out_of_range():
    indices = np.array([-1, 1, 3], np.int32)
    garbage, zeroed = evaluate(lambda x, i: [x[i], ops.gather(x, i, zero_OOR=True)], FLOATS[0], indices)
    np.testing.assert_equal(garbage, [np.nan, 2, np.nan])
    assert zeroed.tolist() == [0, 2, 0]


def test_gather_takes_the_wrong_negative_axis_at_rank_three(ir):
    index = popxl.constant([0])
    assert ops.gather(popxl.variable(normal(2, 3)), index, -1).shape == (2, 1)
    assert ops.gather(popxl.variable(normal(2, 3, 4)), index, -1).shape == (1, 3, 4)


def test_losses_top_out_and_ignore_rows():
    def build(p, y):
        return [ops.nll_loss(p, y), ops.nll_loss_with_softmax_grad(p, y)[0], ops.nll_loss(p, y, ignore_index=0)]

    np.testing.assert_allclose(evaluate(build, [[0.0, 1.0]], [0]), [16.118, 16.118, 0], rtol=1e-4)


def test_dropout_depends_only_on_its_seed():
    ones, seed = np.ones(4000, np.float32), popxl.create_seeds(1)
    dropped, gradient = with_gradients(lambda x, s: ops.dropout(x, s, 0.2), ones, seed)
    assert set(dropped) == {0, 1.25}
    assert dropped.mean() == pytest.approx(1, abs=0.03)
    np.testing.assert_array_equal(gradient, dropped)
    again, *others = evaluate(
        lambda x, s: [ops.dropout(x, each, 0.2) for each in (s, *ops.split_random_seed(s))], ones, seed
    )
    np.testing.assert_array_equal(again, dropped)
    assert len({mask.tobytes() for mask in (again, *others)}) == 3


def test_random_draws():
    uniform, gaussian = evaluate(
        lambda s: [ops.random_uniform(s, (4000,), 2, 4), ops.random_normal(s, (4000,), 1, 3)], popxl.create_seeds(0)
    )
    assert 2 <= uniform.min() < 2.01 and 3.99 < uniform.max() <= 4
    assert (gaussian.mean(), gaussian.std()) == pytest.approx((1, 3), abs=0.15)


def test_create_seeds_drops_axes_of_size_one():
    assert popxl.create_seeds(0).shape == (2,)
    assert popxl.create_seeds(0, batches_per_step=3, replicas=4).shape == (3, 4, 2)
