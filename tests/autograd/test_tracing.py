"""A traced Graph repeats the function on other data, or tracing refuses."""

import itertools
import json

import numpy as np
import pytest

from mlrun import nn
from mlrun.autograd import Function, Tensor, no_grad, where
from mlrun.autograd.primitives import PRIMITIVES
from mlrun.autograd.tracing import TraceError, require_same, trace
from mlrun.graph.wire import decode_graph, encode_graph

X = np.array([[1.0, -2.0], [3.0, 4.0]])


def traced(function, x=X):
    return trace(lambda tracer: {"out": function(tracer.declare("x", Tensor(x, requires_grad=True)))})


def replay(graph, x):
    values = []
    for node in graph.nodes:
        if node.op in ("input", "constant"):
            value = x if node.op == "input" else node.options["value"].array
        else:
            value, _ = (node.custom or PRIMITIVES[node.op]).run([values[i] for i in node.inputs], node.options)
        assert (value.shape, value.dtype) == (node.shape, node.dtype)
        values.append(value)
    return values[dict(graph.outputs)["out"]]


def ops(graph):
    return [node.op for node in graph.nodes]


def scaler(factor):
    class Scale(Function):
        @staticmethod
        def forward(ctx, x, *settings):
            return x * factor

    return Scale


def test_a_graph_survives_json_and_repeats_a_model_on_other_data():
    rng, two = np.random.default_rng(0), np.int64(2)  # sizes often come from NumPy, which JSON does not know
    model = nn.Sequential(
        nn.Conv2d(two, 4, two, padding=two, groups=two, rng=rng),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(two),
        nn.Flatten(2),
        nn.MultiheadAttention(9, 3, causal=True, rng=rng),
        nn.LayerNorm(9),
    ).to("float64")
    for parameter in model.parameters():
        parameter.requires_grad = False

    def function(x):
        out = model(x)[::-1, np.int64(1) :]
        return where(out > 0, out**two, -out).std(two)[[0, -1], out[:, 0, :3].argmax(-1)]

    first, second = rng.normal(size=(2, 2, 2, 4, 4))
    graph = traced(function, first)
    received = decode_graph(json.loads(json.dumps(encode_graph(graph), allow_nan=False)))
    assert received == graph
    np.testing.assert_array_equal(replay(received, second), function(Tensor(second)).data)


@pytest.mark.parametrize(
    "read",
    [
        bool,
        float,
        int,
        Tensor,
        Tensor.item,
        Tensor.tolist,
        Tensor.numpy,
        Tensor.backward,
        np.asarray,
        np.arctan,
        lambda x: x.data,
        lambda x: setattr(x, "data", 1),
        lambda x: x[None][x[None] > 0],
        lambda x: f"{x:.1f}",
    ],
)
def test_reading_a_value_is_refused(read):
    with pytest.raises(TraceError, match=r"engine\.trace=false"):
        traced(lambda x: read(x.sum()))
    assert (Tensor(1.0) + 1).item() == 2


def test_constants_may_be_read_and_are_folded():
    graph = traced(lambda x: x * (Tensor(np.ones(2)) * Tensor(3.0).item()))
    assert ops(graph) == ["input", "constant", "mul"]
    assert graph.nodes[1].options["value"].array.tolist() == [3, 3]


def test_dead_and_repeated_calls_are_dropped():
    assert ops(traced(lambda x: (x.log() * 7, x.exp() + x.exp())[1])) == ["input", "exp", "add"]


def test_the_line_is_recorded_but_not_compared():
    first = traced(lambda x: x.exp())
    second = traced(lambda x: x.exp(), X + 1)
    require_same(first, second)
    assert hash(first) == hash(second)
    assert first.nodes[1].line != second.nodes[1].line
    assert first.nodes[1].line.startswith(f"{__file__}, line ")


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x * np.random.default_rng(n).random(2),
        lambda x, n: x**n,
        lambda x, n: x.exp() if n % 2 else x,
        lambda x, n: scaler(1).apply(x, n),
        lambda x, n: scaler(1).apply(x, np.float32(n)),
        lambda x, n: scaler(1).apply(x, (0, n)),
    ],
)
def test_captured_randomness_is_caught(use):
    counter = itertools.count(1)
    with pytest.raises(TraceError, match=r"different the second time.*test_tracing\.py, line"):
        require_same(*(traced(lambda x: use(x, next(counter))) for _ in range(2)))


def test_a_stray_parameter_is_refused():
    with pytest.raises(TraceError, match="no parameter of the model"):
        traced(lambda x: nn.Linear(2, 2)(x))


@pytest.mark.parametrize("stop", [no_grad()(Tensor.exp), no_grad()(Tensor.squeeze), lambda x: x.exp().detach()])
def test_no_grad_and_detach_cut_the_gradient_path(stop):
    graph = traced(lambda x: stop(x) * x.sin())
    assert {graph.nodes[i].op for i in graph.gradient_path("out", ["x"])} == {"input", "sin", "mul"}
    assert traced(stop).gradient_path("out", ["x"]) == set()


def test_a_trace_begun_under_no_grad_keeps_its_gradient():
    with no_grad():
        assert ops(traced(Tensor.exp)) == ["input", "exp"]


def test_functions_of_one_name_stay_apart_and_cannot_be_serialised():
    graph = traced(lambda x: scaler(2).apply(x) + scaler(3).apply(x))
    np.testing.assert_array_equal(replay(graph, X + 1), (X + 1) * 5)
    with pytest.raises(ValueError, match="custom op Scale"):
        encode_graph(graph)
