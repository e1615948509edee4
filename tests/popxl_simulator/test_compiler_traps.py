"""Programs that popxl builds without complaint, and that the SDK's compiler then crashes on or gets wrong."""

import numpy as np
import pytest

from popxl_simulator.harness import PopartError, counters, evaluate, ops, popxl, with_gradients


def choose(first, x):
    doubled, negated = (popxl.gir().create_graph(branch, x) for branch in (lambda t: t * 2, lambda t: -t))
    return ops.conditional(first, doubled, negated, [x], [x])[0]


def without_alias_zero_copy():
    popxl.gir()._pb_ir.getSessionOptions().aliasZeroCopy = False


@pytest.mark.parametrize("nest", [ops.call, lambda graph, *inputs: ops.repeat(graph, 2, *inputs)])
def test_a_conditional_in_a_subgraph_is_refused(nest):
    def build(x, first):
        without_alias_zero_copy()
        return nest(popxl.gir().create_graph(lambda x, first: choose(first, x), x, first), x, first)

    with pytest.raises(PopartError, match="subgraph partitioner"):
        evaluate(build, 3.0, True)


def test_a_conditional_needs_alias_zero_copy_off():
    def build(first, x):
        without_alias_zero_copy()
        return choose(first, x)

    assert evaluate(build, [True, False], [3.0, 3.0], replicas=2).tolist() == [6, -3]
    with pytest.raises(PopartError, match="aliasZeroCopy"):
        evaluate(choose, True, 3.0)


def test_a_cached_executable_keeps_its_constants(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path / "one"))
    assert evaluate(lambda x: x * 2, 1.0) == 2
    assert evaluate(lambda x: x * 3, 5.0) == 10  # the new variable, and the old constant
    assert evaluate(lambda x: x + 3, 5.0) == 8
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path / "another"))
    assert evaluate(lambda x: x * 3, 5.0) == 15


def test_maximum_does_not_broadcast():
    with pytest.raises(PopartError, match="does not broadcast"):
        evaluate(ops.maximum, np.ones(3, "f"), np.float32(2))


def test_an_infinite_gradient_becomes_nan_on_the_side_that_where_did_not_take():
    def root_of_clipped(x):
        zero = popxl.constant(0.0)
        return ops.sqrt(ops.where(ops.greater(zero, x), zero, x))

    np.testing.assert_array_equal(with_gradients(root_of_clipped, np.array([-1, 4], "f"))[1], [np.nan, 0.25])


def test_constant_folding_breaks_a_sequence():
    def build(x, between, ordered=True):
        with popxl.in_sequence(ordered):
            before = ops.exp(x)
            between(x)
        x += 1
        return before

    def folded(x):
        return popxl.constant(1.0) * 2

    assert evaluate(lambda x: build(x, lambda x: ops.sqrt(popxl.constant(4.0))), 0.0) == 1
    assert evaluate(lambda x: build(x, folded, ordered=False), 0.0) == 1
    with pytest.raises(PopartError, match="Inplacing ambiguity"):
        evaluate(lambda x: build(x, folded), 0.0)


def test_maxima_drop_nan_and_minus_infinity():
    x = np.array([[np.nan, 1], [-np.inf, -np.inf]], "f")
    rectified, larger, largest = evaluate(lambda x: [ops.relu(x), ops.maximum(x, x.T), ops.max(x, 1)], x)
    assert (rectified[0, 0], larger[0, 1], largest.tolist()) == (0, 1, [1, np.finfo("f").min])


def test_on_chip_memory_counts_what_is_live_at_once():
    def three_at_once(x):
        a, b = ops.exp(x), ops.sin(x)
        return ops.tanh(a * b)

    def build(x):
        kept = ops.cos(x)
        (result,) = ops.call(popxl.gir().create_graph(three_at_once, x), x)
        return kept + result

    evaluate(build, np.zeros(100, "f"))
    assert (counters.variable_bytes_per_replica, counters.on_chip_bytes_per_replica) == (400, 400 * (1 + 1 + 3))
