"""Steps whose microbatches differ in size, carry buffers or divide by a count give the NumPy engine's numbers."""

import dataclasses

import numpy as np
import pytest

import mlrun
from engines.popxl.programs import make_task
from engines.popxl.target import engine, named
from engines.popxl.test_parity import LAYOUTS, assert_same_fit
from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.autograd.tracing import trace
from mlrun.data.source import Microbatch
from mlrun.graph import Program
from mlrun.optim.rules import SGD, Group
from mlrun.optim.update import Update
from mlrun.training.engine import Step


class OwnLoss(nn.Module):
    """It averages over the batch, so short microbatches have Graphs of their own. On zeros, all its results are NaN."""

    def __init__(self):
        self.layer, self.norm = nn.Linear(64, 10, bias=False), nn.BatchNorm1d(10)

    def forward(self, x, y):
        x = x.flatten(1)
        return nn.cross_entropy(self.norm(self.layer(x / x.abs().sum(1, keepdims=True) * 50)), y)


def own(project, model, loss, **trainer):
    (project / "own.yaml").write_text(
        f"model: {{_target_: engines.popxl.test_sizes.{model}}}\nloss: {loss}\noptimizer: {{name: sgd, lr: 0.01}}\n"
        f"trainer: {trainer}\n"
    )
    return "own.yaml"


@pytest.mark.parametrize("layout", [*LAYOUTS[1:4], LAYOUTS[5], LAYOUTS[-1]], ids=named)
def test_a_step_may_hold_microbatches_of_two_sizes(project, layout):
    made = make_task(conf=own(project, "OwnLoss", "model", epochs=2, batch_size=700, microbatch_size=75))
    assert len(made.feed.program.train) == 3
    assert_same_fit(layout, made, made.state)


@pytest.mark.parametrize("left_over", [1, 2])
def test_batch_norm_and_class_weights_with_a_short_last_batch(left_over):
    made = make_task(
        *("model.hidden=[5]", "model.batch_norm=true", "loss=cross_entropy", "loss.class_weights=balanced"),
        *("optimizer=sgd", "trainer.epochs=2", "trainer.microbatch_size=256"),
        f"trainer.batch_size={len(make_task().data.splits['train']) - left_over}",
    )
    assert min(made.feed.program.train) == left_over
    assert "divisor" in dict(made.feed.program.train[256].outputs)
    assert_same_fit({"replicas": 2, "shard": True, "steps_per_call": 2}, made, made.state)


WEIGHT, TRAIL = "model/w", "model/trail"


def by_hand(sizes, record, carried=()):
    """A Program of one weight and one buffer, whose train Graphs are `record(w, trail, x, weight)`."""
    state = {WEIGHT: np.array([1, 2], "f"), TRAIL: np.array([1, 1], "f")}

    def graph(rows):
        given = {**state, "x": np.ones((rows, 2), "f"), "weight": np.ones(rows, "f")}
        return trace(lambda tracer: record(*(tracer.declare(name, Tensor(each)) for name, each in given.items())))

    update = Update(SGD(), {"w": Group(match="*")}, ["trail"])
    program = Program("float32", (WEIGHT,), update.graph(state, "float32"), train={n: graph(n) for n in sizes})
    return dataclasses.replace(program, carried=carried), state, update.hyperparameters(0, 1.0)


def microbatch(rows, value, weight=1):
    return Microbatch({"x": np.full((rows, 2), value, "f"), "weight": np.full(rows, weight, "f")}, rows, None)


@pytest.mark.parametrize("layout", [{"steps_per_call": 2}, {"remote": True}], ids=named)
@pytest.mark.parametrize("sizes", [(2,), (2, 1), (2, 2, 2, 1), (1, 2)], ids=str)
def test_a_carried_buffer_passes_from_each_microbatch_to_the_next(layout, sizes):
    def record(w, trail, x, weight):
        return {"objective": (w * trail * x).sum(), TRAIL: trail * 2 + x[0]}

    program, state, hyper = by_hand((1, 2), record, carried=(TRAIL,))
    batches = [microbatch(rows, value) for value, rows in enumerate(sizes, 1)]
    w, trail = state[WEIGHT], state[TRAIL]
    for batch in batches * 2:
        w, trail = w - trail * batch.arrays["x"].sum(0), trail * 2 + batch.arrays["x"][0]
    with engine(**layout).open(program, state) as session:
        session.train([Step(batches, hyper, {})] * 2)
        assert {name: array.tolist() for name, array in session.state().items()} == {WEIGHT: [*w], TRAIL: [*trail]}


def test_replicas_cannot_carry_a_buffer():
    program, _, _ = by_hand([2], lambda w, trail, x, weight: {"objective": (w * x).sum(), TRAIL: trail + 1}, (TRAIL,))
    with pytest.raises(mlrun.InputError, match=r"the buffer trail, .* Set engine\.replicas=1"):
        engine(replicas=2).check(program)


@pytest.mark.parametrize("layout", [{}, {"replicas": 2, "shard": True}, {"replicas": 4, "remote": True}], ids=named)
def test_gradients_are_divided_by_the_steps_whole_divisor(layout):
    def record(w, trail, x, weight):
        return {"objective": ((w * x).sum(1) * weight).sum(), "divisor": weight.sum(), TRAIL: trail}

    program, state, hyper = by_hand((1, 2), record)
    with engine(**layout).open(program, state) as session:
        session.train([Step([microbatch(2, 1), microbatch(2, 2, weight=2), microbatch(1, 7, weight=2)], hyper, {})])
        session.train([Step([microbatch(2, 1, weight=0)], hyper, {})])
        found = session.state()
    assert (found[WEIGHT].tolist(), found[TRAIL].tolist()) == ([1 - 24 / 8, 2 - 24 / 8], [1, 1])
