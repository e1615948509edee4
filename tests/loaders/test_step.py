"""The `step` argument of a loss or a model, and the run's length as an argument."""

import math

import numpy as np
import pytest

import mlrun
from support import history, on_engines

ANNEALED = "loss={_target_:feeds.annealed,total:'${run:total_steps}'}"
STILL = ["data._target_=feeds.rows", "optimizer.lr=1e-30", "trainer.batch_size=150", "trainer.epochs=4"]


def assert_grows_with_the_step(run):
    """The weights do not move, so only the step can change the loss."""
    for split, steps in {"train": range(4), "val": range(1, 5)}.items():
        plain = [each["loss"] / (1 + step / 4) for each, step in zip(history(run.dir, split), steps, strict=True)]
        np.testing.assert_allclose(plain, plain[0], rtol=1e-5)


@on_engines("numpy", "popxl")
def test_a_portable_loss_gets_the_step(engine):
    assert_grows_with_the_step(mlrun.train("run.yaml", [*STILL, ANNEALED, "model={name:mlp,hidden:[3]}", *engine]))


def test_a_torch_loss_gets_the_step_of_the_weights_that_it_scores(cli):
    run = mlrun.train("run.yaml", [*STILL, ANNEALED])
    assert_grows_with_the_step(run)
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(9, 4)).astype("f"), generator.integers(3, size=9)
    np.savez("new.npz", x=x, y=y)
    expected = np.mean((mlrun.load(run).outputs(x)[:, 0] - y) ** 2) * (1 + 1 / 4)  # the best is the first
    assert cli("eval", run.dir, "new.npz", "--json")["metrics"]["test/loss"] == pytest.approx(expected, rel=1e-5)
    assert cli("eval", run.dir, "--json")["metrics"]["test/loss"] == pytest.approx(run.metrics["test/loss"])
    with pytest.raises(mlrun.InputError, match="length cannot change"):
        mlrun.resume(run, ["trainer.epochs=8"])


def test_a_model_that_computes_its_loss_predicts_at_its_checkpoints_step():
    run = mlrun.train("run.yaml", [*STILL, "model._target_=feeds.OwnLoss", "loss=model", "trainer.epochs=1"])
    plain = mlrun.train("run.yaml", [*STILL, "trainer.epochs=1"])
    x = np.ones((2, 4), "f")
    np.testing.assert_allclose(mlrun.load(run).outputs(x), 2 * mlrun.load(plain).outputs(x), rtol=1e-6)


@pytest.mark.parametrize(("length", "steps"), [("total_steps", 6), ("steps_per_epoch", 3)])
def test_a_scheduler_that_is_given_a_length_counts_steps(length, steps):
    cosine = f"scheduler={{_target_:torch.optim.lr_scheduler.CosineAnnealingLR,T_max:'${{run:{length}}}'}}"
    run = mlrun.train("run.yaml", ["data._target_=feeds.rows", "trainer.batch_size=50", "trainer.epochs=2", cosine])
    expected = [0.05 * (1 + math.cos(math.pi * step / steps)) for step in range(6)]
    assert [each["lr"] for each in history(run.dir, "train")] == pytest.approx(expected)


def test_data_cannot_be_given_the_length_that_follows_from_it():
    with pytest.raises(mlrun.InputError, match="only a loss, an optimizer"):
        mlrun.train("run.yaml", ["data={_target_:feeds.loaders,kind:'${run:total_steps}'}"])
