"""Models, optimizers and replica layouts give the NumPy engine's numbers."""

import dataclasses

import numpy as np
import pytest

from engines.popxl.programs import fit, make_task, steps_of
from engines.popxl.target import NUMPY, distance, engine, named
from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.autograd.tracing import trace
from mlrun.data.keys import Key
from mlrun.data.source import Draw, Microbatch
from mlrun.graph import Program
from mlrun.optim.rules import SGD, Group
from mlrun.optim.update import Update
from mlrun.tasks.portable.forward import Forward
from mlrun.tasks.portable.tracing import traced_program
from mlrun.training.engine import Step
from mlrun.training.settings import TrainerSettings

LAYOUTS = [
    {"replicas": 1, "steps_per_call": 1},
    {"replicas": 1, "remote": True},
    {"replicas": 2, "steps_per_call": 1},
    {"replicas": 2, "shard": True},
    {"replicas": 4, "group_size": 2, "remote": True},
    {"replicas": 4, "shard": True, "remote": True, "steps_per_call": 3},
    {"replicas": 4, "group_stride": 2, "shard": True},
    {"replicas": 8, "group_size": 1},
    {"replicas": 8, "shard": True},
    {"replicas": 8, "group_size": 4, "shard": True, "remote": True},
    {"replicas": 8, "group_size": 2, "group_stride": 2, "shard": True},
]
# No tensor divides evenly, a batch is 9 microbatches of which the last is short, and the update reduces over shards.
AWKWARD = [
    *("model.hidden=[13]", "model.batch_norm=true", "model.dropout=0.2", "optimizer=lamb", "optimizer.lr=1e-3"),
    *("trainer.batch_size=70", "trainer.microbatch_size=8", "trainer.max_steps=7", "trainer.epochs=null"),
    *("trainer.clip_norm=1", "trainer.ema_decay=0.5", "trainer.track_grad_norm=inf", "trainer.validate_every_steps=4"),
]


def assert_same_fit(layout, task, state):
    (ours, log), (expected, expected_log) = (fit(each, task, state) for each in (engine(**layout), NUMPY))
    for name in expected:
        assert distance({name: ours[name]}, {name: expected[name]}) < 1e-5, name
    assert len(log) == len(expected_log) > 0
    for record, expected_record in zip(log, expected_log, strict=True):
        assert record.pop("split") == expected_record.pop("split")
        assert record == pytest.approx(expected_record, rel=1e-5)


def assert_same_gradients(program, state, batch, **layout):
    with engine(**layout).open(program, state) as ours, NUMPY.open(program, state) as theirs:
        (outputs, gradients), (expected_outputs, expected) = ours.gradients(batch), theirs.gradients(batch)
        assert outputs["objective"] == pytest.approx(expected_outputs["objective"], rel=1e-5)
        assert distance(outputs, expected_outputs) < 1e-5
        assert distance(gradients, expected) < 1e-5
        for mode in ("eval", "predict"):
            assert distance(ours.forward(batch, mode), theirs.forward(batch, mode)) < 1e-5
        assert distance(ours.state(), state) == 0


@pytest.mark.parametrize("layout", LAYOUTS, ids=named)
def test_no_layout_changes_the_numbers(layout):
    made = make_task(*AWKWARD)
    assert_same_fit(layout, made, made.state)


@pytest.mark.parametrize(
    "model",
    [
        ["model.dropout=0.3", "loss=cross_entropy", "loss.label_smoothing=0.1", "loss.class_weights=balanced"],
        ["model=cnn"],  # the digits' blank backgrounds tie in every pooling layer
        ["model=cnn", "model.batch_norm=true", "model.hidden=[8]"],
        ["model=resnet", "model.channels=[4,8]"],
    ],
    ids=" ".join,
)
def test_shipped_models_have_the_same_gradients(model):
    made = make_task(*model)
    (step,) = steps_of(made, 1)
    assert_same_gradients(made.feed.program, made.state, step.microbatches[0], replicas=2, shard=True)


def test_the_shipped_transformer_has_the_same_gradients():
    made = make_task("model.width=16", "data.context=12", "trainer.batch_size=4", conf="text_gpt")
    (step,) = steps_of(made, 1)
    assert_same_gradients(made.feed.program, made.state, step.microbatches[0], replicas=2, shard=True)


@pytest.mark.parametrize("conf", ["poisson", "corridor", "variational"])
def test_stochastic_programs_learn_the_same(conf):
    settings = ["trainer.max_steps=5", "trainer.epochs=null", "trainer.microbatch_size=8"]
    made = make_task(*settings, conf=conf)
    assert_same_fit({"replicas": 2, "shard": True, "steps_per_call": 2}, made, made.state)


class Transformer(nn.Module):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.tokens, self.places = nn.Embedding(11, 8, rng=rng), nn.Embedding(5, 8, rng=rng)
        self.norm, self.attention = nn.LayerNorm(8), nn.MultiheadAttention(8, 2, causal=True, rng=rng)

    def forward(self, x):
        hidden = self.tokens(x) + self.places(np.arange(5))
        return (hidden + self.attention(self.norm(hidden)).gelu()) @ self.tokens.weight.T


def program_of(model, loss, *batches):
    forward = Forward(model, loss, "float32")
    program, update, state = traced_program(forward, lambda mode: [batches], SGD(), TrainerSettings())
    return program, state, update.hyperparameters(0, 0.1)


def text(seed):
    tokens = np.random.default_rng(seed).integers(0, 11, (3, 6))
    return Microbatch({"x": tokens[:, :-1], "y": tokens[:, 1:], "weight": np.ones(3, "f")}, 3, Key(0, "train", 0, 0))


def transformer():
    return program_of(Transformer(), nn.CrossEntropyLoss(reduction="none"), text(0), text(1))[:2]


def test_tied_embeddings_have_the_same_gradients():
    assert_same_gradients(*transformer(), text(2))


def test_ignored_labels_have_the_same_gradients():
    batch = text(2)
    batch.arrays["y"] = np.where(batch.arrays["y"] % 3, batch.arrays["y"], -100)
    assert_same_gradients(*transformer(), batch)


@pytest.mark.parametrize(("name", "value"), [("x", 11), ("x", -1), ("y", 11), ("y", -1)])
def test_an_index_out_of_range_is_refused(name, value):
    batch = text(2)
    batch.arrays[name] = np.full((3, 5), value)
    with engine().open(*transformer()) as session, pytest.raises(IndexError, match=f"index {value} .* from 0 to 10"):
        session.gradients(batch)


class Walking(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(3, 5)
        self.register_buffer("place", np.zeros(1, np.int64))

    def forward(self, x):
        return x * self.table(self.place)


def test_an_index_that_comes_from_the_state_is_checked_too():
    program, state, _ = program_of(Walking(), nn.MSELoss("none"), text(0), text(1))
    with engine().open(program, state | {"model/place": np.array([2])}) as session:
        assert set(session.forward(text(2))) == {"term/loss", "prediction"}
        session.load(state | {"model/place": np.array([3])})
        with pytest.raises(IndexError, match="index 3 is out of range in table"):
            session.forward(text(2))


class Counting(nn.Module):
    """Has whole-number, boolean and scalar State, and a buffer that nothing reads."""

    def __init__(self):
        self.scale = nn.Parameter(np.array(2.0))
        self.register_buffer("seen", np.zeros(2, np.int64))
        self.register_buffer("flag", np.array(False))
        self.register_buffer("spare", np.arange(3.0))

    def forward(self, x):
        if self.training:
            self.seen, self.flag = self.seen + x.sum(), ~self.flag
        return x * self.scale


@pytest.mark.parametrize("layout", [{}, {"replicas": 2, "shard": True, "remote": True}], ids=named)
def test_state_of_every_type_is_kept_and_loaded(layout):
    program, state, hyper = program_of(Counting(), nn.MSELoss("none"), text(0), text(1))
    if layout:  # replicas cannot carry buffers, so these are treated as BatchNorm's are
        program = dataclasses.replace(program, carried=())
    state["engine/of_another"] = np.array(0.1)
    step, found = Step([text(seed) for seed in range(3)], hyper, {}), []
    for each in (engine(**layout), NUMPY):
        with each.open(program, state) as session:
            session.train([step])
            session.load(session.state() | {"model/spare": np.ones(3, "f")})
            session.train([step]), session.train([step])
            found.append(session.state())
    counted = step.microbatches[:1] if layout else step.microbatches
    assert found[0]["model/seen"].tolist() == [3 * sum(batch.arrays["x"].sum() for batch in counted)] * 2
    for name, expected in found[1].items():
        np.testing.assert_allclose(found[0][name], expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize("layout", [{}, {"replicas": 4, "shard": True}], ids=named)
@pytest.mark.parametrize(
    "optimizer",
    [
        ["optimizer=sgd", "optimizer.momentum=0.9", "optimizer.nesterov=true", "scheduler=onecycle"],
        ["optimizer=adam", "optimizer.amsgrad=true", "optimizer.weight_decay=0.1", "trainer.clip_value=0.5"],
        ["optimizer=adamw", "optimizer.groups=[{ndim: 1, lr_scale: 2}]", "trainer.track_grad_norm=1"],
        ["optimizer=rmsprop", "optimizer.centered=true", "optimizer.momentum=0.5", "trainer.track_grad_norm=3"],
        ["optimizer=lamb", "trainer.clip_norm=1", "trainer.ema_decay=0.9", "scheduler.warmup_steps=2"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_updates_from_identical_gradients_agree(optimizer, layout):
    made = make_task("model.hidden=[5]", *optimizer)
    program, steps = given_gradients(made.feed.program, made.state, steps_of(made, 4))
    with engine(**layout).open(program, made.state) as ours, NUMPY.open(program, made.state) as theirs:
        for outcome, step in zip(ours.train(steps), steps, strict=True):
            assert distance(outcome.reports, theirs.train([step])[0].reports) < 1e-6
        for name, array in ours.state().items():
            assert distance({name: array}, {name: theirs.state()[name]}) < 1e-6, name


def given_gradients(program, state, steps):
    """The same update, behind a model whose gradients are its batch."""

    def record(tracer):
        pairs = [[tracer.declare(at + name, Tensor(state[name])) for at in ("", "x/")] for name in program.trainable]
        return {"objective": sum((weight * gradient).sum() for weight, gradient in pairs)}

    def batch(rng):
        gradients = {f"x/{name}": rng.normal(size=state[name].shape).astype("f") for name in program.trainable}
        return Microbatch({**gradients, "weight": np.ones(1, "f")}, 1, None)

    given = Program("float32", program.trainable, program.update, train={1: trace(record)})
    return given, [step._replace(microbatches=[batch(np.random.default_rng(n))]) for n, step in enumerate(steps)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByRows(SGD):
    """Needs each gradient whole."""

    def apply(self, weight, grad, slots, hyper):
        return weight - (grad - grad.mean(-1, keepdims=True)) * hyper["lr"], {}


def test_an_update_that_is_not_elementwise_gathers_its_shards():
    state = {"model/w": np.ones((3, 5), "f")}
    update = Update(ByRows(), {"w": Group(match="*")})
    program = Program("float32", ("model/w",), update.graph(state, "float32"))
    program, steps = given_gradients(program, state, [Step([], update.hyperparameters(0, 0.5), {})])
    gradient = steps[0].microbatches[0].arrays["x/model/w"]
    with engine(replicas=2, shard=True).open(program, state) as session:
        session.train(steps)
        assert distance(session.state(), {"model/w": 1 - (gradient - gradient.mean(1, keepdims=True)) / 2}) < 1e-6


class Moody:
    """A Source that reads the weights, and gives from 1 to 7 microbatches."""

    needs_state, steps_per_epoch, scored_splits = True, 4, ()

    def __init__(self, batches):
        self.batches = batches

    def draw(self, step, state):
        size = float(sum(np.abs(array).sum() for name, array in state.items() if name.startswith("model/")))
        return Draw(self.batches.draw(step).microbatches[: 1 + step * 3 % 7], {"size": size})


@pytest.mark.parametrize("layout", [{}, {"replicas": 2, "shard": True, "steps_per_call": 2}], ids=named)
def test_a_source_that_needs_the_state_may_vary_its_microbatches(layout):
    made = make_task(*AWKWARD, "trainer.log_every_steps=1")
    feed = dataclasses.replace(made.feed, source=Moody(made.feed.source))
    task = dataclasses.replace(made, feed=feed, loop_settings=dataclasses.replace(made.loop_settings, monitor=None))
    assert_same_fit(layout, task, made.state)


@pytest.mark.parametrize("layout", [{}, {"replicas": 2, "shard": True, "remote": True}], ids=named)
def test_nothing_is_applied_after_a_step_that_is_not_finite(layout):
    made = make_task("trainer.microbatch_size=16")
    steps = steps_of(made, 12)
    steps[2].microbatches[1].arrays["x"][0] = np.nan
    with engine(**layout).open(made.feed.program, made.state) as session:
        session.train(steps[:2])
        before = session.state()
        session.load(made.state)
        assert [bool(outcome.reports["finite"]) for outcome in session.train(steps)] == [True, True, False]
        assert distance(session.state(), before) == 0
        assert session.train(steps[3:4])[0].reports["finite"]
        assert distance(session.state(), before) > 0
