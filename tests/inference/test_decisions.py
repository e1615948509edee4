"""Thresholds, and probabilities under class weights."""

import signal

import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

import mlrun
from mlrun.training import calibration
from support import after_step


@pytest.mark.parametrize("loss", ["auto", "bce"])
def test_a_threshold_decides_for_the_positive_class(loans, cli, loss):
    run = loans.train("status", f"loss={loss}")
    assert list(run.best["metrics"]).count("val/auroc") == 1
    found = loans.predict("latest", "--threshold", 0.2)
    assert (found.prediction == np.where(found.p_bad >= 0.2, "bad", "good")).all()
    assert (found.prediction != loans.predict("latest").prediction).any()
    assert mlrun.load(run).predict("new.csv", threshold=0.2).tolist() == found.prediction.tolist()
    scores = cli("eval", "latest", "new.csv", "--threshold", 0.2, "metrics=[average_precision]", "--json")["metrics"]
    truth, decided = loans.new.status == "bad", found.prediction == "bad"
    expected = {
        name: getattr(sk, f"{name}_score")(truth, decided) for name in ("accuracy", "precision", "recall", "f1")
    }
    expected |= {
        "average_precision": sk.average_precision_score(truth, found.p_bad),
        "loss": sk.log_loss(truth, found.p_bad),
    }
    assert scores == pytest.approx({f"test/{name}": value for name, value in expected.items()}, rel=1e-4)


def test_a_threshold_that_cannot_apply_is_refused(plants, cli):
    plants("data.ignore=[id,soil]", labels=("fern", "ivy"))
    for wrong in ("50", "nan", "-0.1"):
        assert "from 0 to 1" in cli("predict", "latest", "plants.csv", "--threshold", wrong, status=2).output
    assert "needs --raw" in cli("export", "latest", "--out", "m.onnx", "--threshold", 0.5, status=2).output
    plants()
    assert "between two classes" in cli("eval", "latest", "--threshold", 0.5, status=2).output


@pytest.mark.parametrize("settings", [[], ["loss=bce"], ["data.val_fraction=0"]])
def test_probabilities_stay_calibrated_under_class_weights(loans, cli, settings):
    run = loans.train("status", *settings, "loss.class_weights=balanced")
    for checkpoint in ("best", "last"):
        found = loans.predict("latest", "--checkpoint", checkpoint)
        assert np.abs(found.p_bad - loans.new.chance).mean() < 0.045
        assert found.p_bad.mean() == pytest.approx(loans.new.chance.mean(), abs=0.035)
    logits = mlrun.load(run).outputs("new.csv")
    weighted = 1 / (1 + np.exp(logits[:, 0] if logits.shape[1] == 1 else np.diff(logits)[:, 0]))
    assert weighted.mean() > 2 * loans.new.chance.mean()
    # The weights still decide, as they do in the metrics.
    recall = cli("eval", "latest", "new.csv", "metrics=[recall]", "--json")["metrics"]["test/recall"]
    assert recall == (loans.predict("latest").prediction[loans.new.status == "bad"] == "bad").mean() > 0.6


def test_an_interrupted_run_divides_its_class_weights_out(loans):
    with after_step(40, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        loans.train("status", "loss.class_weights=[9,1]", "trainer.batch_size=32")
    model = mlrun.load("latest")
    odds = np.exp(model.outputs("new.csv").astype(float)) / [9, 1]
    np.testing.assert_allclose(model.predict_proba("new.csv"), odds / odds.sum(1, keepdims=True), atol=1e-6)


def test_the_fit_is_a_logistic_regression_once_there_are_many_rows():
    generator = np.random.default_rng(0)
    margins, w = generator.normal(0, 4, 50_000), generator.uniform(0.5, 2, 50_000)
    y = (generator.random(50_000) < 1 / (1 + np.exp(1 - 0.4 * margins))).astype(int)
    logits = np.stack([np.zeros(50_000), margins], 1)
    fit = calibration.fit_logits(logits, y, w, calibration.undoing_weights(np.array([1.0, 5.0])))
    reference = LogisticRegression(C=1e9, tol=1e-9).fit(margins[:, None], y, w)
    assert [fit["scale"], *np.diff(fit["shift"])] == pytest.approx(
        [*reference.coef_[0], *reference.intercept_], abs=1e-3
    )


def test_each_yes_or_no_label_takes_the_threshold(loans, cli):
    for name, table in (("loans", loans.old), ("new", loans.new)):
        table.assign(status=table.status == "bad", fee=table.fee > 3).to_csv(f"{name}.csv", index=False)
    loans.train("status,fee")
    found = loans.predict("latest", "--threshold", 0.2)
    assert (found.prediction_fee == (found.p_fee >= 0.2)).all()
    scores = cli("eval", "latest", "new.csv", "--threshold", 0.2, "--json")["metrics"]
    assert scores["test/accuracy_fee"] == (found.prediction_fee == (loans.new.fee > 3)).mean()
