"""The planned executor against the eager tape."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlrun.autograd import Tensor, maximum, where
from mlrun.autograd.tracing import trace
from mlrun.engines.numpy.plan import Plan

# Views, aliases and ufuncs, since the plan writes results over values that it believes are dead.
OPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: (a - b).tanh(),
    lambda a, b: a.T,
    lambda a, b: a.detach(),
    lambda a, b: a @ b,
    lambda a, b: where(a.sum() > 0, a, b),
    lambda a, b: a[:1] - b,
    lambda a, b: maximum(a.sum(0), b),
    lambda a, b: a.reshape(9).reshape(3, 3),
]
programs = st.lists(st.tuples(st.sampled_from(OPS), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=12)


@given(programs, st.booleans())
def test_any_graph_gives_the_tapes_values_and_gradients_and_spares_its_inputs(program, differentiate):
    def compute(w, x):
        values = [w, x]
        for op, first, second in program:
            values.append(op(values[first % len(values)], values[second % len(values)]))
        return {"objective": (values[-1] * w).sum(), "other": values[len(values) // 2] + 0}

    traced, arrays = np.random.default_rng(0).normal(size=(2, 2, 3, 3))
    graph = trace(lambda t: compute(t.declare("w", Tensor(traced[0], True)), t.declare("x", Tensor(traced[1]))))
    w = Tensor(arrays[0].copy(), requires_grad=True)
    expected = compute(w, Tensor(arrays[1].copy()))
    expected["objective"].backward()
    arrays.flags.writeable = False
    outputs, grads = Plan(graph, ["w"] * differentiate).run({"w": arrays[0], "x": arrays[1]})
    for name, tensor in expected.items():
        np.testing.assert_allclose(outputs[name], tensor.data, rtol=1e-10)
    if differentiate:
        np.testing.assert_allclose(grads["w"], w.grad, rtol=1e-10, atol=1e-12)


def test_an_input_that_no_gradient_reaches_gets_zeros_of_its_shape():
    def compute(tracer):
        w, gate = (tracer.declare(name, Tensor(np.ones(3), requires_grad=True)) for name in ("w", "gate"))
        return {"objective": where(gate > 0, w, 0).sum()}

    grads = Plan(trace(compute), ["w", "gate"]).run({"w": np.ones(3), "gate": np.ones(3)})[1]
    assert {name: grad.tolist() for name, grad in grads.items()} == {"w": [1, 1, 1], "gate": [0, 0, 0]}
