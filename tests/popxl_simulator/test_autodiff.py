import numpy as np
import pytest

from popxl_simulator.harness import PopartError, evaluate, normal, ops, popxl, with_gradients

autodiff = popxl.transforms.autodiff
X = np.array([1, -2, 3], np.float32)


def subgraph(function, *inputs):
    return popxl.gir().create_graph(function, *inputs)


def test_gradients_follow_the_requested_order():
    def build(a, b):
        graph = subgraph(lambda a, b: (a * b, a + b), a, b)
        info = autodiff(graph, graph.outputs[::-1], graph.inputs[::-1])
        site = ops.call_with_info(graph, a, b)
        grad_site = ops.call_with_info(info.graph, 1.0, 10.0, inputs_dict=info.inputs_dict(site))
        assert info.fwd_parent_ins_to_grad_parent_outs(site, grad_site) == dict(
            zip((b, a), grad_site.outputs, strict=True)
        )
        assert [each.connection_type.name for each in info.expected_inputs] == ["FwdGrad"] * 2 + ["Fwd"] * 3
        return grad_site.outputs

    assert evaluate(build, 2.0, 3.0) == [21, 31]


def test_activations_are_appended_to_the_graph_and_its_existing_calls(ir):
    x = popxl.variable(X)
    graph = subgraph(lambda t: ops.exp(t) + t, x)
    site = ops.call_with_info(graph, x)
    assert len(site.outputs) == 1
    autodiff(graph)
    assert len(graph.outputs) == len(site.outputs) == len(ops.call(graph, x)) == 2


def test_nested_calls_match_finite_differences():
    def network(x, w):
        layer = subgraph(lambda h, w: (ops.tanh(h @ w) * 2, h), x, w)
        hidden, _ = ops.call(layer, x, w)
        return ops.sum(ops.call(layer, hidden, w)[0])

    def reference(x, w):
        return (np.tanh(np.tanh(x @ w) * 2 @ w) * 2).sum()

    x, w, direction = normal(2, 3), normal(3, 3), normal(3, 3, seed=1).astype(float)
    slope = (reference(x, w + 1e-6 * direction) - reference(x, w - 1e-6 * direction)) / 2e-6
    assert (with_gradients(network, x, w)[2] * direction).sum() == pytest.approx(slope, rel=1e-4)


def test_a_callee_may_take_masks_and_labels():
    def outer(x, mask, labels):
        inner = subgraph(lambda x, m, i: x * ops.cast(m, x.dtype) * ops.cast(i, x.dtype), x, mask, labels)
        return ops.call(inner, x, mask, labels)[0]

    assert with_gradients(outer, X, X > 0, np.array([4, 5, 6]))[1].tolist() == [4, 0, 6]


def test_a_supplied_gradient_graph_is_used(ir):
    x = popxl.variable(X)
    inner = subgraph(ops.exp, x)
    outer = subgraph(lambda t: ops.call(inner, t), x)
    info = autodiff(inner)
    infos = autodiff(outer, called_graphs_grad_info={inner: info}, return_all_grad_graphs=True)
    assert infos[outer].graph.called_graphs == (info.graph,)


@pytest.mark.parametrize(
    "silent",
    [
        lambda x: ops.scaled_add(x, x),
        lambda x: ops.repeat(subgraph(ops.exp, x), 2, x)[0],
        lambda x: ops.collectives.replicated_all_reduce(x),
        lambda x: x.reshape_((3,)),
        lambda x: x.T_,
        lambda x: x.detach_(),
        lambda x: ops.lamb_square(x),
        lambda x: ops.cast(ops.argmax(x), x.dtype),
        lambda x: ops.cast(ops.isnan(x), x.dtype),
        lambda x: ops.cast(ops.greater(x, -x), x.dtype).detach(),
        lambda x: ops.nll_loss_with_softmax_grad(x, popxl.constant(0))[0],
    ],
)
def test_some_ops_silently_pass_no_gradient(silent):
    assert with_gradients(lambda x: x + silent(x), X)[1].tolist() == [1, 1, 1]
    with pytest.raises(PopartError, match="no gradient reaches"):
        with_gradients(silent, X)


@pytest.mark.parametrize(
    "refusing",
    [
        lambda x: x * ops.cast(ops.greater(x, -x), x.dtype),
        lambda x: x * ops.cast(~ops.isnan(x), x.dtype),
        lambda x: ops.slice_(x, 0, 2),
        lambda x: ops.collectives.replicated_reduce_scatter(x),
    ],
)
def test_some_ops_refuse_a_gradient(refusing):
    with pytest.raises(PopartError, match="a gradient reaches"):
        with_gradients(refusing, X)


def test_labels_must_be_left_out_of_the_required_gradients(ir):
    graph = subgraph(ops.nll_loss, popxl.variable(X), popxl.variable(0))
    with pytest.raises(PopartError, match=r"no gradient reaches .*labels"):
        autodiff(graph)


@pytest.mark.parametrize("modifying", [ops.relu_, lambda x: ops.call(subgraph(ops.relu_, x), x)[0]])
def test_modifying_ops_are_refused_even_in_callees(modifying):
    with pytest.raises(PopartError, match="modifying op relu_"):
        with_gradients(modifying, X)
