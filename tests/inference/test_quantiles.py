"""`loss=quantile`, against scikit-learn's pinball loss and against data whose spread is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import mlrun
from mlrun.errors import InputError
from mlrun.training import calibration
from support import on_engines


def test_intervals_cover_new_rows_and_follow_the_spread(loans, cli):
    run = loans.train("cost", "loss=quantile", "data.test_path=new.csv", "trainer.epochs=12")
    found, cost = loans.predict("latest"), loans.new.cost
    assert list(found) == ["prediction", "q_0.1", "q_0.5", "q_0.9"]
    assert (found.prediction == found["q_0.5"]).all()
    inside = (found["q_0.1"] <= cost) & (cost <= found["q_0.9"])
    assert 0.75 < inside.mean() < 0.85
    widths = (found["q_0.9"] - found["q_0.1"]).groupby(loans.new.grade == "low").mean()
    assert widths[True] > 3 * widths[False]
    assert run.metrics["test/coverage"] == pytest.approx(inside.mean(), abs=1e-3)
    assert run.metrics["test/mae"] == pytest.approx(sk.mean_absolute_error(cost, found.prediction), rel=1e-5)
    assert cli("eval", "latest", "new.csv", "--json")["metrics"]["test/coverage"] == run.metrics["test/coverage"]
    for _ in range(2):  # the second replaces the first
        cli("predict", "latest", "new.csv", "--out", "intervals.csv")


@on_engines("numpy", "torch")
def test_the_loss_and_its_baseline_are_the_mean_pinball_loss(loans, cli, engine):
    settings = ["loss=quantile", "loss.quantiles=[0.8,0.3]", "data.val_fraction=0", "data.test_path=new.csv"]
    run = loans.train("cost,fee", *settings, "trainer.epochs=1", *engine)
    old, new = (each[["cost", "fee"]].to_numpy() for each in (loans.old, loans.new))
    y, raw = (new - old.mean(0)) / old.std(0), mlrun.load(run).outputs("new.csv").reshape(-1, 3, 2)
    usual = (np.quantile(old, [0.3, 0.5, 0.8], 0, method="weibull") - old.mean(0)) / old.std(0)
    for scores, answer in ((run.metrics, raw), (run.record.baseline["metrics"], np.broadcast_to(usual, raw.shape))):
        losses = [sk.mean_pinball_loss(y, answer[:, n], alpha=level) for n, level in enumerate((0.3, 0.5, 0.8))]
        assert scores["test/loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    result = cli("predict", "latest", "new.csv")
    names = "prediction_cost", "prediction_fee", "q_cost_0.3", "q_cost_0.8", "q_fee_0.3", "q_fee_0.8"
    assert result.stdout.partition("\n")[0] == ",".join(f'"{name}"' for name in names)
    assert "no validation rows" in result.stderr


def test_intervals_that_fell_short_are_widened_and_never_cross(loans):
    loans.old[:400].assign(**{f"n{n}": np.random.default_rng(10 + n).normal(size=400) for n in range(12)}).to_csv(
        "loans.csv", index=False
    )
    new = loans.new.assign(**{f"n{n}": np.random.default_rng(99 + n).normal(size=2000) for n in range(12)})
    overfitting = "model.hidden=[64]", "trainer.epochs=60", "data.val_fraction=0.6", "optimizer.lr=0.01"
    run = loans.train("fee", "loss=quantile", *overfitting)
    model, y = mlrun.load(run, "last"), new.fee.to_numpy()
    found, raw = model.predict_quantiles(new), model.outputs(new)
    assert (np.diff(raw) < 0).any() and (np.diff(found) >= 0).all()
    assert np.median(np.ptp(found, 1)) > 2 * np.median(np.ptp(raw, 1)) * y.std()
    assert 0.75 < ((found[:, 0] <= y) & (y <= found[:, 2])).mean() < 0.85


@given(st.integers(0, 2**32 - 1), st.sets(st.sampled_from([0.05, 0.2, 0.45, 0.6, 0.99]), min_size=1))
def test_calibrated_quantiles_rise_and_keep_their_median(seed, asked):
    generator, levels = np.random.default_rng(seed), sorted({*asked, 0.5})
    output, y = generator.normal(size=(30, 2 * len(levels))).round(), generator.normal(size=(30, 2))
    found = calibration.calibrated_quantiles(output, levels, calibration.fit_quantiles(output, y, np.ones(30), levels))
    assert (np.diff(found, axis=1) >= 0).all()
    assert (found[:, levels.index(0.5)] == calibration.median(output, levels)).all()


def test_settings_that_cannot_apply_are_refused(loans):
    for levels in ("[]", "[0.1,0.1]", "[10,90]", "[0,1]"):
        with pytest.raises(InputError, match=r"loss\.quantiles"):
            loans.train("cost", "loss=quantile", f"loss.quantiles={levels}")
    with pytest.raises(InputError, match="status"):
        loans.train("status", "loss=quantile")
