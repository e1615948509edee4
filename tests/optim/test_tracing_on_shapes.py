"""The update is traced without its arrays, and is the Graph that real arrays give."""

import tracemalloc

import numpy as np
import pytest

from mlrun.autograd import Tensor, concat, where
from mlrun.autograd.shapes import ShapeTracer, stand_in
from mlrun.autograd.tracing import trace
from mlrun.optim.rules import LAMB, Group
from mlrun.optim.update import Update

FUNCTIONS = [
    lambda x, y: where(x > 0, x * y[0, :, 0], 1.5).to(np.float64) ** 2,
    lambda x, y: x @ y + np.arange(5.0),
    lambda x, y: x.T.reshape(-1)[::2].sign() * (Tensor(np.arange(6.0)) * 2).sum(),
    lambda x, y: x.var(0) + x.max(1, keepdims=True) + y.mean((0, 2)) + x.argmax(0),
    lambda x, y: concat([x, x * 2], 1).softmax(0)[[2, 0]],
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_shapes_give_the_graph_that_values_give(function):
    def recording(make):
        shapes = {"x": (3, 4), "y": (2, 4, 5)}
        return lambda tracer: {
            "out": function(*(tracer.declare(name, Tensor(make(shape, np.float32))) for name, shape in shapes.items()))
        }

    assert trace(recording(stand_in), ShapeTracer()) == trace(recording(np.ones))


def test_an_update_of_four_gigabytes_is_traced_in_under_a_megabyte():
    update = Update(LAMB(), {"w": Group(match="*")}, clip_norm=1.0, clip_value=1.0, grad_norm=1, ema_decay=0.9)
    names = ("model/w", "optimizer/exp_avg/w", "optimizer/exp_avg_sq/w", "optimizer/ema/w")
    tracemalloc.start()
    try:
        graph = update.graph(dict.fromkeys(names, stand_in((2**14, 2**14), np.float32)), "float32")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**20
    assert {graph.nodes[index].shape for name, index in graph.outputs if name in names} == {(2**14, 2**14)}
