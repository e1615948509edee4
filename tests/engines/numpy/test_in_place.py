"""The update in place against the same Graph run plainly, which the optimizer tests hold against torch."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlrun.autograd import Tensor
from mlrun.autograd.tracing import trace
from mlrun.engines.numpy import in_place as in_place_module
from mlrun.engines.numpy.in_place import InPlaceUpdate
from mlrun.engines.numpy.plan import Plan
from mlrun.optim.adafactor import Adafactor
from mlrun.optim.rules import LAMB, SGD, Adagrad, Adam, AdamW, Group, Lion, RMSprop, Rule
from mlrun.optim.schedule_free import ScheduleFree
from mlrun.optim.update import Update
from mlrun.training.updating import update_program


class Remembering(Rule):
    """Its slots are copies of its inputs, of one another, and views of other shapes."""

    def init(self, weight):
        same = dict.fromkeys(("before", "grad", "twin", "other_twin"), weight)
        return same | {"turned": weight.T, "flat_grad": weight.ravel()}

    def apply(self, weight, grad, slots, hyper):
        twin = slots["twin"] * 0.5 + slots["grad"] - slots["other_twin"].sum()
        new = {"before": weight, "grad": grad, "twin": twin, "other_twin": twin}
        new |= {"turned": slots["twin"].T, "flat_grad": grad.reshape(-1)}
        return weight - (grad + slots["before"] - weight) * hyper["lr"], new


class Anchored(Rule):
    """It reads a slot that it never writes."""

    def init(self, weight):
        return {"anchor": weight}

    def apply(self, weight, grad, slots, hyper):
        return weight - (grad + weight - slots["anchor"]) * hyper["lr"], slots


class Multiplying(Rule):
    """NumPy's matmul is a ufunc, but not an elementwise one."""

    def apply(self, weight, grad, slots, hyper):
        return weight - (grad @ weight if weight.shape == (3, 3) else grad) * hyper["lr"], {}


RULES = [
    *(Remembering(), Anchored(), Multiplying(), Lion(weight_decay=0.1), Adagrad(), Adafactor(), ScheduleFree()),
    SGD(),
    SGD(momentum=0.9, nesterov=True, weight_decay=0.1),
    SGD(momentum=0.9, dampening=0.5),
    Adam(weight_decay=0.1, amsgrad=True),
    AdamW(),
    LAMB(),
    RMSprop(momentum=0.5, centered=True),
]
# One value, none, a path that ends as another does, and more than a block holds.
SHAPES = {"w": (3, 3), "a/w": (5,), "b.w": (2, 1, 2), "one": (), "empty": (0, 3), "large": (3, 13_001)}
groups = st.sampled_from([Group(match="*"), Group(match="*", lr_scale=0.5), Group(match="*", weight_decay=0.3)])


def updating(update, weights):
    program, state = update_program(update, weights, weights["model/w"].dtype.name)
    return program, state, InPlaceUpdate(program, state)


def inputs_for(update, step, grads, dtype, active=True):
    hyper = {name: dtype(value) for name, value in update.hyperparameters(step, 0.1).items()}
    named = {f"grad/model/{path}": grad for path, grad in grads.items()}
    return {**hyper, **named, "objective": dtype(1), "active": np.bool_(active)}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
@settings(max_examples=6)
@given(
    st.fixed_dictionaries(dict.fromkeys(SHAPES, groups)),
    st.fixed_dictionaries(
        {}, optional={"clip_norm": st.just(1), "clip_value": st.just(0.5), "ema_decay": st.just(0.9)}
    ),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from([2**10, 2**24]),
)
def test_it_gives_the_graphs_own_bytes_and_skips_what_the_graph_skips(rule, trained, options, dtype, large):
    rng, update = np.random.default_rng(0), Update(rule, trained, grad_norm=2, **options)
    weights = {f"model/{path}": rng.normal(size=shape).astype(dtype) for path, shape in SHAPES.items()}
    with mock.patch.object(in_place_module, "_LARGE_BYTES", large):
        program, state, in_place = updating(update, weights)
    for step, trouble in enumerate([None, "inactive", None, "infinite", None]):
        grads = {path: rng.normal(size=shape).astype(dtype) for path, shape in SHAPES.items()}
        grads["w"][0, 0] = np.inf if trouble == "infinite" else 1
        inputs, earlier = inputs_for(update, step, grads, dtype, trouble != "inactive"), in_place.snapshot()
        with np.errstate(all="ignore"):
            expected, reports = Plan(program.update).run(state | inputs)[0], in_place.apply(inputs, step)
        np.testing.assert_equal(earlier, state)
        state = {name: expected.get(name, old) for name, old in state.items()}
        np.testing.assert_equal(in_place.snapshot() | reports, state | expected)


@pytest.mark.parametrize("rule", [Adam(), SGD(momentum=0.9)])
def test_a_dead_units_momentum_never_becomes_subnormal(rule):
    update = Update(rule, {"w": Group(match="*")})
    _, _, in_place = updating(update, {"model/w": np.ones(2, np.float32)})
    for step in range(1200):
        in_place.apply(inputs_for(update, step, {"w": np.float32([step == 0, 1])}, np.float32), step)
        dead, live = in_place.state[f"optimizer/{rule.slots[0]}/w"]
        assert dead == 0 or dead >= np.finfo(np.float32).smallest_normal
    assert dead == 0 and live > 0.99


def test_no_output_is_a_view_of_a_weight_that_the_update_will_overwrite():
    graph = trace(lambda tracer: {"prediction": tracer.declare("model/w", Tensor(np.ones(3))).broadcast_to(2, 3)})
    weight = np.ones(3)
    prediction = Plan(graph).run({"model/w": weight})[0]["prediction"]
    weight += 1
    assert prediction.tolist() == [[1, 1, 1]] * 2


@pytest.mark.parametrize("uses", [1, 2])
def test_a_linear_layers_gradient_goes_to_its_room_unless_the_weight_is_tied(uses):
    x, weight = np.random.default_rng(0).normal(size=(2, 3, 3))

    def record(tracer):
        shared = tracer.declare("model/w", Tensor(weight))
        parts = [Tensor(x * (use + 1))._op("linear", shared).sum() for use in range(uses)]
        return {"objective": sum(parts[1:], parts[0])}

    room = np.empty((3, 3))
    grad = Plan(trace(record), ["model/w"]).run({"model/w": weight, "grad/model/w": room})[1]["model/w"]
    np.testing.assert_allclose(grad, np.tile(x.sum(0), (3, 1)) * (1 if uses == 1 else 3))
    assert (grad is room) == (uses == 1)
