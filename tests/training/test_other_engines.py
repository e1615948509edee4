"""The Loop's arithmetic and decisions hold on torch and on simulated IPUs, as test_loop.py shows on NumPy."""

from itertools import pairwise

import numpy as np
import pytest

import mlrun
from mlrun.runs.run import list_runs
from support import ENGINES, history, saved
from training.test_loop import OWN, scripted

LEVEL = ["model._target_=own.Level", "data._target_=own.rows", "data.n=5", "trainer.epochs=1", "scheduler=constant"]


@pytest.fixture(params=["torch", "popxl"])
def train(request, project):
    (project / "own.py").write_text(OWN)
    spread = ["engine.replicas=2", "engine.steps_per_call=3"] * (request.param == "popxl")
    return lambda *settings: mlrun.train(None, [*ENGINES[request.param], *spread, *settings])


def test_a_short_last_window_of_microbatches_is_a_whole_step(train):
    sizes = ["trainer.batch_size=4", "trainer.microbatch_size=1"]
    run = train(*LEVEL, *sizes, "loss._target_=own.output", "optimizer=sgd", "optimizer.lr=1")
    assert saved(run.dir)["model/level"] == -2


def test_each_validation_row_counts_once(train):
    run = train(*LEVEL, "loss=mse", "optimizer.lr=0", "trainer.batch_size=2")
    assert run.metrics["val/loss"] == (0 + 1 + 4 + 9 + 16) / 5
    assert run.metrics["val/mae"] == 2


def test_only_matrices_decay(train, blobs):
    groups = "optimizer={name: adamw, lr: 0.1, eps: 1e30, weight_decay: 1, groups: [{ndim: 1, weight_decay: 0}]}"
    # So large an eps leaves nothing of the gradient's step.
    run = train(*blobs, groups, "scheduler=constant", "model.batch_norm=true", "trainer.max_steps=1")
    before, after = saved(run.dir, "step-000000000"), saved(run.dir)
    for name, factor in {"0.weight": 0.9, "1.weight": 1, "1.bias": 1, "3.weight": 0.9, "3.bias": 1}.items():
        np.testing.assert_allclose(after[f"model/head.{name}"], factor * before[f"model/head.{name}"], atol=1e-6)


def test_nan_is_never_best(train, blobs):
    run = train(*blobs, "trainer.epochs=3", *scripted("nan", 0.5, 0.4))
    assert (run.best["step"], run.best["metrics"]["val/score"]) == (12, 0.4)


@pytest.mark.parametrize(("cadence", "period"), [("validate_every_epochs=2", 8), ("validate_every_steps=1", 1)])
def test_plateau_patience_counts_validations(train, blobs, cadence, period):
    settings = ["scheduler=plateau", "scheduler.patience=1", "trainer.log_every_steps=1", f"trainer.{cadence}"]
    run = train(*blobs, *settings, "trainer.epochs=null", f"trainer.max_steps={6 * period}", *scripted(*[1] * 6))
    records = history(run.dir, "train")
    assert [one["step"] for one, after in pairwise(records) if after["lr"] < one["lr"]] == [3 * period, 5 * period]


def test_a_diverging_run_names_the_step_and_keeps_finite_weights(train, project):
    x = np.random.default_rng(0).normal(size=(64, 3)) * 100
    np.savez("wild.npz", x_train=x, y_train=x.sum(1))
    with pytest.raises(mlrun.RunError, match=r"diverged: .* step \d+"):
        train("data=arrays", "data.path=wild.npz", "optimizer=sgd", "optimizer.lr=1e3")
    (run,), _ = list_runs(project / "runs")
    assert all(np.isfinite(array).all() for array in saved(run.dir).values())
