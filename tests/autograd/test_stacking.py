"""A stacked Graph against its trials' own Graphs, run one by one."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlrun.autograd import Function, Tensor
from mlrun.autograd.primitives import PRIMITIVES
from mlrun.autograd.stacking import RULES, can_stack, outline, stack_graphs
from mlrun.autograd.tracing import trace
from mlrun.engines.numpy.plan import Plan
from mlrun.engines.torch.lowering import Lowered
from mlrun.graph import Graph
from mlrun.verify.builtin import CASES, _program

EVERY_CASE = [(name, number) for name in CASES for number in range(len(CASES[name]))]


def trials_of(cases, seeds):
    """Each seed gives other inputs, other noise and other constants."""
    built = [_program(cases, seed, "float64") for seed in seeds]
    inputs = [state | batch.arrays for _, state, batch in built]
    together = {name: np.stack([each[name] for each in inputs]) for name in inputs[0]}
    return [program.train[1] for program, _, _ in built], built[0][0].trainable, inputs, together


def on_numpy(graph, wanted, inputs):
    with np.errstate(all="ignore"):
        outputs, grads = Plan(graph, wanted).run(inputs)
    return outputs | grads


def on_torch(graph, wanted, inputs):
    tensors = {name: torch.tensor(array, requires_grad=name in wanted) for name, array in inputs.items()}
    outputs = Lowered(graph, torch.device("cpu"))(tensors)
    outputs["objective"].sum().backward()
    return {
        name: each.detach().numpy() for name, each in (outputs | {name: tensors[name].grad for name in wanted}).items()
    }


def assert_as_alone(found, seat, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert found[name][seat].shape == np.shape(array)
        np.testing.assert_allclose(found[name][seat], array, rtol=1e-11, atol=1e-12, err_msg=name)


def test_every_primitive_has_a_rule():
    assert RULES.keys() == PRIMITIVES.keys()


@pytest.mark.parametrize("run", [on_numpy, on_torch])
def test_every_primitive_and_layer_gives_each_trial_its_own_values_though_a_neighbour_is_nan(run):
    graphs, wanted, inputs, together = trials_of(EVERY_CASE, range(3))
    assert len(set(map(outline, graphs))) == 1 and len(set(graphs)) == 3
    for name in wanted:
        together[name][1] = np.nan
    found = run(stack_graphs(graphs), wanted, together)
    assert np.isnan(found["objective"][1])
    for seat in (0, 2):
        assert_as_alone(found, seat, on_numpy(graphs[seat], wanted, inputs[seat]))


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(EVERY_CASE), min_size=1, max_size=3), st.lists(st.integers(0, 3), min_size=1, max_size=4)
)
def test_any_number_of_trials_stack_and_every_node_has_the_shape_that_it_states(cases, seeds):
    graphs, wanted, inputs, together = trials_of(cases, seeds)
    stacked = stack_graphs(graphs)
    found = on_numpy(stacked, wanted, together)
    for seat, graph in enumerate(graphs):
        assert_as_alone(found, seat, on_numpy(graph, wanted, inputs[seat]))
    every = on_numpy(Graph(stacked.nodes, tuple((str(n), n) for n in range(len(stacked.nodes)))), (), together)
    assert [(each.shape, each.dtype.name) for each in every.values()] == [(n.shape, n.dtype) for n in stacked.nodes]


def test_an_index_past_one_trials_table_never_reads_the_next():
    def look_up(tracer):
        return {
            "rows": tracer.declare("table", Tensor(np.ones((3, 2))))._op(
                "take", tracer.declare("i", Tensor([0])), axis=0
            )
        }

    with pytest.raises(IndexError):
        Plan(stack_graphs([trace(look_up)] * 2)).run({"table": np.ones((2, 3, 2)), "i": np.array([[3], [0]])})


def test_a_users_function_cannot_be_stacked():
    class Double(Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    assert not can_stack(trace(lambda tracer: {"y": Double.apply(tracer.declare("x", Tensor(np.ones(2))))}))
