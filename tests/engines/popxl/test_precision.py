"""Mixed precision and its loss scale."""

import numpy as np
import pytest

import mlrun
from engines.popxl.programs import make_task, steps_of
from engines.popxl.target import NUMPY, distance, engine, named, overrides
from mlrun.engines.popxl.precision import PRODUCTS, mixed
from mlrun.training import loss_scale
from support import assert_same_run, saved

MIXED = {"precision": "16-mixed"}
SCALE = "engine/popxl/loss_scale"


def test_digits_are_learnt_as_in_float32(project):
    half = mlrun.train("digits_mlp", overrides(**MIXED, steps_per_call=15))
    assert half.metrics["val/accuracy"] == pytest.approx(mlrun.train("digits_mlp").metrics["val/accuracy"], abs=0.01)
    assert {array.dtype.name for name, array in saved(half.dir).items() if name.startswith("model/")} == {"float32"}


def test_a_resume_keeps_the_loss_scale(project):
    settings = ["model.hidden=[15]", "scheduler=constant", "trainer.batch_size=256"]
    settings += overrides(**MIXED, replicas=2, shard=True, steps_per_call=3)
    unbroken = mlrun.train("digits_mlp", [*settings, "trainer.epochs=2"])
    resumed = mlrun.resume(mlrun.train("digits_mlp", [*settings, "trainer.epochs=1"]), ["trainer.epochs=2"])
    assert saved(resumed.dir)[SCALE].tolist() == [2**16, 12]
    assert_same_run(resumed.dir, unbroken.dir)
    assert SCALE not in saved(mlrun.resume(resumed, ["trainer.epochs=3", "engine.precision=null"]).dir)


@pytest.mark.parametrize(
    ("conf", "settings"),
    [
        ("digits_mlp", ["model=cnn", "model.batch_norm=true"]),
        ("text_gpt", ["model.width=16", "data.context=12", "trainer.batch_size=4"]),
    ],
    ids=["cnn", "gpt"],
)
def test_products_are_in_float16_and_gradients_stay_close(conf, settings):
    made = make_task(*settings, conf=conf)
    program, (batch,) = made.feed.program, steps_of(made, 1)[0].microbatches
    types = {(node.op, node.dtype) for node in mixed(program.train[batch.rows]).nodes}
    assert {dtype for op, dtype in types if op in PRODUCTS} == {"float16"}
    assert {dtype for op, dtype in types if op in ("sum", "log_softmax", "batch_norm", "layer_norm")} == {"float32"}
    with engine(**MIXED).open(program, made.state) as ours, NUMPY.open(program, made.state) as theirs:
        assert 1e-5 < distance(ours.gradients(batch)[1], theirs.gradients(batch)[1]) < 0.05


def trained(made, steps, scale, **layout):
    with engine(**MIXED, **layout).open(made.feed.program, made.state | {SCALE: np.array(scale, float)}) as session:
        return [bool(outcome.reports["finite"]) for outcome in session.train(steps)], session.state()


@pytest.mark.parametrize("layout", [{}, {"replicas": 2, "shard": True}], ids=named)
def test_a_step_that_overflows_is_taken_again_at_half_the_scale(layout):
    made = make_task("model.hidden=[15]", "model.batch_norm=true", "trainer.microbatch_size=16")
    steps = steps_of(made, 1)
    finite, state = trained(made, steps, [2**24, 5], **layout)
    scale, good_steps = state[SCALE]
    assert (finite, good_steps) == ([True], 1) and 2**10 < scale < 2**24
    assert distance(state, trained(made, steps, [scale, 0], **layout)[1]) == 0


def test_the_scale_grows_inside_a_call_as_between_calls():
    made = make_task("model.hidden=[15]")
    steps, start = steps_of(made, 5), [2.0**-6, loss_scale._GROWTH_INTERVAL - 2]  # low enough to lose digits
    (_, at_once), (_, singly) = (trained(made, steps, start, steps_per_call=count) for count in (8, 1))
    assert at_once[SCALE].tolist() == [2.0**-5, 3]
    assert distance(at_once, singly) == 0


def test_the_scale_keeps_small_gradients_from_vanishing():
    made = make_task("model.hidden=[15]", "optimizer=sgd", "optimizer.lr=1e6", "scheduler=constant")
    (step,) = steps_of(made, 1)
    step.microbatches[0].arrays["weight"] *= 1e-7
    with NUMPY.open(made.feed.program, made.state) as session:
        session.train([step])
        expected = {name: session.state()[name] - made.state[name] for name in made.feed.program.trainable}

    def error(scale):
        state = trained(made, [step], [scale, 0])[1]
        return distance({name: state[name] - made.state[name] for name in expected}, expected)

    assert error(2**16) < 0.02 and error(1) > 0.5


def test_a_loss_that_is_not_finite_still_stops_training():
    made = make_task("model.hidden=[15]")
    steps = steps_of(made, 3)
    steps[1].microbatches[0].arrays["x"][0] = np.nan
    assert trained(made, steps, [4, 0])[0] == [True, False]
