"""The Loop's arithmetic and decisions, on models whose answers are known."""

from itertools import pairwise

import numpy as np
import pytest

import mlrun
from mlrun.runs.run import list_runs
from support import history, saved

OWN = """
import numpy as np
from mlrun import nn

class Level(nn.Module):
    def __init__(self):
        self.level = nn.Parameter(0.0)

    def forward(self, x):
        return x * 0 + self.level

def rows(n):
    pair = np.arange(n, dtype=float), np.arange(n, dtype=float)
    return {"train": pair, "val": pair}

def output(output, y):
    return output

def scripted(values):
    left = iter(values)
    return lambda predictions, y: float(next(left)) if len(y) == 13 else 0.0
"""


@pytest.fixture
def own(project):
    (project / "own.py").write_text(OWN)


def scripted(*values):
    metric = f"{{_target_: own.scripted, name: score, values: [{', '.join(map(str, values))}]}}"
    return [f"metrics=[{metric}]", "trainer.monitor=val/score", "trainer.mode=min"]


def test_a_short_last_window_of_microbatches_is_a_whole_step(own):
    run = mlrun.train(
        None,
        [
            "model._target_=own.Level",
            "data._target_=own.rows",
            "data.n=5",
            "loss._target_=own.output",
            "optimizer=sgd",
            "optimizer.lr=1",
            "scheduler=constant",
            "trainer.epochs=1",
            "trainer.batch_size=4",
            "trainer.microbatch_size=1",
        ],
    )
    assert saved(run.dir)["model/level"] == -2


def test_each_validation_row_counts_once(own):
    settings = "model._target_=own.Level data._target_=own.rows data.n=5 loss=mse optimizer.lr=0 trainer.batch_size=2"
    run = mlrun.train(None, [*settings.split(), "trainer.epochs=1"])
    assert run.metrics["val/loss"] == run.metrics["train/loss"] == (0 + 1 + 4 + 9 + 16) / 5
    assert run.metrics["val/mae"] == run.metrics["train/mae"] == 2


@pytest.mark.parametrize("trace", ["true", "false"])
def test_microbatches_and_tracing_change_no_number_even_with_dropout(blobs, trace):
    settings = [*blobs, "dtype=float64", "model.dropout=0.5", "model.hidden=[7,3]"]
    whole = saved(mlrun.train(None, settings).dir)
    parts = saved(mlrun.train(None, [*settings, "trainer.microbatch_size=3", f"engine.trace={trace}"]).dir)
    without = saved(mlrun.train(None, [*settings, "model.dropout=0"]).dir)
    for name in whole:
        np.testing.assert_allclose(parts[name], whole[name], rtol=0, atol=1e-12)
    assert np.abs(without["model/head.0.weight"] - whole["model/head.0.weight"]).max() > 1e-4


def test_batch_norm_buffers_are_the_mean_over_microbatches(blobs):
    settings = ["model.batch_norm=true", "trainer.max_steps=1", "trainer.shuffle=false", "trainer.microbatch_size=8"]
    run = mlrun.train(None, [*blobs, *settings, "dtype=float64"])
    hidden = np.load("blobs.npz")["x_train"][:16] @ saved(run.dir, "step-000000000")["model/head.0.weight"].T
    variance = (hidden[:8].var(0, ddof=1) + hidden[8:].var(0, ddof=1)) / 2
    np.testing.assert_allclose(saved(run.dir)["model/head.1.running_mean"], 0.1 * hidden.mean(0))
    np.testing.assert_allclose(saved(run.dir)["model/head.1.running_var"], 0.9 + 0.1 * variance)


def test_a_group_that_matches_nothing_is_refused(blobs, project):
    with pytest.raises(mlrun.InputError, match=r"optimizer.groups.0 matches no parameter.*head.0.weight"):
        mlrun.train(None, [*blobs, "optimizer.groups=[{match: 'norm*', weight_decay: 0}]"])
    assert not (project / "runs").exists()


def test_nan_is_never_best(blobs, own):
    run = mlrun.train(None, [*blobs, "trainer.epochs=4", *scripted("nan", 0.5, 0.4, "nan")])
    assert (run.best["step"], run.best["metrics"]["val/score"]) == (12, 0.4)
    assert [each["score"] for each in history(run.dir, "val")] == [None, 0.5, 0.4, None]


def test_early_stopping_counts_validations_since_the_best(blobs, own):
    run = mlrun.train(None, [*blobs, "trainer.early_stop_patience=2", *scripted(3, 4, 2, 2, 5, 1)])
    assert (run.status, run.step, run.best["step"]) == ("completed", 20, 12)


@pytest.mark.parametrize(("cadence", "period"), [("validate_every_epochs=2", 8), ("validate_every_steps=1", 1)])
def test_plateau_patience_counts_validations(blobs, own, cadence, period):
    settings = ["scheduler=plateau", "scheduler.patience=1", "trainer.log_every_steps=1", f"trainer.{cadence}"]
    length = ["trainer.epochs=null", f"trainer.max_steps={6 * period}"]
    run = mlrun.train(None, [*blobs, *settings, *length, *scripted(*[1] * 6)])
    records = history(run.dir, "train")
    assert [one["step"] for one, after in pairwise(records) if after["lr"] < one["lr"]] == [3 * period, 5 * period]


@pytest.mark.parametrize("lr", ["1e3", "1e38"])
def test_a_diverging_run_names_the_step_and_keeps_finite_weights(project, lr):
    x = np.random.default_rng(0).normal(size=(64, 3)) * 100
    np.savez("wild.npz", x_train=x, y_train=x.sum(1))
    with pytest.raises(mlrun.RunError, match=r"diverged: .* step \d+"):
        mlrun.train(None, ["data=arrays", "data.path=wild.npz", "optimizer=sgd", f"optimizer.lr={lr}"])
    (run,), _ = list_runs(project / "runs")
    assert run.status == "failed"
    assert all(np.isfinite(array).all() for array in saved(run.dir).values())


def test_a_saved_configs_microbatch_follows_a_new_batch_size(blobs):
    blobs.append("model.batch_norm=true")
    conf = mlrun.train(None, blobs).dir / "config.yaml"
    for size in ("trainer.batch_size=8", "trainer.batch_size=32"):
        assert history(mlrun.train(conf, [size]).dir) == history(mlrun.train(None, [*blobs, size]).dir)


def test_a_diverged_run_recovers_at_a_lower_rate(project):
    x = np.random.default_rng(0).normal(size=(640, 3)) * 100
    np.savez("wild.npz", x_train=x, y_train=x.sum(1))
    with pytest.raises(mlrun.RunError, match="checkpoint of step 0"):
        mlrun.train(None, ["data=arrays", "data.path=wild.npz", "optimizer=sgd", "optimizer.lr=0.5", "run_id=a"])
    assert mlrun.resume("a", ["optimizer.lr=1e-6"]).metrics["train/r2"] > 0.99


def test_init_from_says_when_the_classes_differ(blobs, caplog):
    first = mlrun.train(None, blobs)
    np.savez("other.npz", x_train=np.eye(4)[[0, 1, 2]], y_train=["a", "b", "c"])
    mlrun.train(None, [*blobs, f"trainer.init_from={first.id}"])
    assert "differ" not in caplog.text
    mlrun.train(None, [*blobs, f"trainer.init_from={first.id}", "data.path=other.npz"])
    assert "The classes differ" in caplog.text


def test_a_split_seed_without_a_split_is_refused(blobs):
    with pytest.raises(mlrun.InputError, match="split_seed does nothing"):
        mlrun.train(None, [*blobs, "data.split_seed=3"])


def test_regression_reports_its_own_metrics(project):
    x = np.random.default_rng(0).normal(size=(300, 3))
    np.savez("line.npz", x_train=x, y_train=x @ [1.0, -2.0, 0.5])
    run = mlrun.train(None, ["data=arrays", "data.path=line.npz", "data.val_fraction=0.2", "optimizer.lr=1e-2"])
    assert run.metrics["val/r2"] > 0.99
    assert run.metrics["val/rmse"] == pytest.approx(run.metrics["val/loss"] ** 0.5, rel=1e-4)


def test_init_from_takes_the_best_weights_except_those_skipped(blobs):
    first = mlrun.train(None, [*blobs, "optimizer.lr=0.05"])
    still = [*blobs, "optimizer.lr=0", "trainer.epochs=1", f"trainer.init_from={first.id}"]
    assert mlrun.train(None, still).metrics["val/loss"] == first.best["metrics"]["val/loss"]
    partial, best = saved(mlrun.train(None, [*still, "trainer.init_skip=[head.2.*]"]).dir), saved(first.dir, "best")
    assert (partial["model/head.0.weight"] == best["model/head.0.weight"]).all()
    assert (partial["model/head.2.weight"] != best["model/head.2.weight"]).all()
    with pytest.raises(mlrun.InputError, match=r"head.0.weight is \(9, 4\) here and \(8, 4\) there.*init_skip"):
        mlrun.train(None, [*still, "model.hidden=[9]"])


def test_the_saved_config_repeats_the_run_and_the_seed_changes_it(blobs):
    run = mlrun.train(None, [*blobs, "model.dropout=0.1", "run_id=first"])
    assert history(mlrun.train(run.dir / "config.yaml").dir) == history(run.dir)
    assert history(mlrun.train(run.dir / "config.yaml", ["seed=1"]).dir) != history(run.dir)
