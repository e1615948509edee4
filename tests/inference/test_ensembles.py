"""A sweep's best setting as one model, against its trials' own predictions."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn import metrics as sk

import mlrun
from mlrun.reporting.report.predictions import outcomes_for
from mlrun.runs.run import read_run
from mlrun.tasks.loading import load_data
from mlrun.tasks.saved_run import read_saved

FOLDS = "data.folds=3", "data.fold=0,1,2"


def trials(sweep):
    return [Path(sweep["dir"], name) for name in sweep["best"]["trials"]]


def test_folds_are_averaged_by_default_and_scored_out_of_fold(loans, cli):
    sweep = loans.sweep("cost", *FOLDS, "optimizer.lr=1e-5,0.03", "data.test_path=new.csv")
    name, members = sweep["id"], trials(sweep)
    assert [each.name for each in members] == ["t0003", "t0004", "t0005"]
    alone = np.array([mlrun.load(each).predict("new.csv") for each in members])
    np.testing.assert_allclose(loans.predict(name).prediction, alone.mean(0), rtol=1e-6)
    np.testing.assert_allclose(mlrun.load(name).predict(loans.new), alone.mean(0), rtol=1e-6)
    np.testing.assert_allclose(loans.predict(name, "--no-ensemble").prediction, alone[0], rtol=1e-6)

    held_out = np.full(1200, np.nan)
    for member in members:
        rows = load_data(read_saved(read_run(member)).config, {"run:dir": "."}).splits["val"].rows
        held_out[rows] = mlrun.load(member).predict("loans.csv")[rows]
    scored = cli("eval", name, "--json")
    assert len(scored["members"]) == 3
    assert scored["metrics"]["val/r2"] == pytest.approx(sk.r2_score(loans.old.cost, held_out), rel=1e-5)
    assert scored["metrics"]["test/mae"] == pytest.approx(
        sk.mean_absolute_error(loans.new.cost, alone.mean(0)), rel=1e-5
    )
    assert "out of fold" in cli("eval", name, "--importance").stderr

    fresh = cli("eval", name, "new.csv", "--json")
    assert fresh["notes"] == [] and fresh["metrics"]["test/mae"] == pytest.approx(scored["metrics"]["test/mae"])
    pd.concat([loans.new[:50], loans.old[::6]]).to_csv("some.csv", index=False)
    assert "200 of its 250 rows were also trained on" in cli("eval", name, "some.csv", "--json")["notes"][0]
    assert "too good" in cli("eval", name, "loans.csv", "--json")["notes"][0]

    cli("export", name, "--out", "all.onnx", "--raw")
    feed = {
        key: loans.new[key].to_numpy(object if key == "grade" else np.float32) for key in ("risk", "grade", "noise")
    }
    np.testing.assert_allclose(onnxruntime.InferenceSession("all.onnx").run(None, feed)[0], alone.mean(0), rtol=1e-5)
    assert "t0003 alone" in cli("export", name, "--out", "one.onnx", "--json")["notes"][0]
    assert "Add --raw" in cli("export", name, "--out", "one.onnx", "--ensemble", status=2).output


def test_held_out_rows_are_scored_without_the_calibration_that_was_fitted_on_them(loans, cli):
    sweep = loans.sweep("status", "data.folds=2", "data.fold=0,1", "loss.class_weights=[4,1]")
    scored = cli("eval", sweep["id"], "--json")["metrics"]
    own = [cli("eval", each, "--json")["metrics"] for each in trials(sweep)]
    for name in ("val/loss", "val/accuracy"):
        assert scored[name] == pytest.approx(np.mean([each[name] for each in own]), rel=1e-3)


def test_seeds_are_averaged_when_asked(loans, cli):
    sweep = loans.sweep("status", "seed=0,1", "loss.class_weights=[4,1]")
    name = sweep["id"]
    alone = np.array([mlrun.load(each).predict_proba("new.csv")[:, 0] for each in trials(sweep)])
    np.testing.assert_allclose(loans.predict(name).p_bad, alone[0], atol=1e-6)
    found, mean, truth = loans.predict(name, "--ensemble"), alone.mean(0), loans.new.status == "bad"
    np.testing.assert_allclose(found.p_bad, mean, atol=1e-6)
    assert ((found.prediction == "bad") == (4 * mean > 1 - mean)).all()
    scores = cli("eval", name, "new.csv", "--ensemble", "--json")["metrics"]
    assert scores["test/accuracy"] == (found.prediction == loans.new.status).mean()
    assert scores["test/auroc"] == pytest.approx(sk.roc_auc_score(truth, mean), rel=1e-5)

    cli("export", name, "--out", "both.safetensors", "--ensemble")
    assert {key.partition(".")[0] for key in load_file("both.safetensors")} == {"t0000", "t0001"}
    assert all(
        "calibration" in each for each in json.loads(Path("both.safetensors.json").read_text())["members"].values()
    )
    assert cli("export", name, "--out", "both.onnx", "--ensemble", "--json")["difference"] < 1e-5
    assert "is one run" in cli("predict", f"{name}/t0000", "new.csv", "--ensemble", status=2).output
    Path(sweep["dir"], "leaderboard.csv").write_text("rank\n")
    assert "leaderboard.csv is missing or damaged" in cli("eval", name, "--ensemble", status=2).output


@pytest.mark.long
def test_folds_of_pixels_share_one_input(cli):
    sweep = cli("sweep", "conf=digits_mlp", "data.val_fraction=null", *FOLDS, "trainer.epochs=1", "--json")
    cli("export", sweep["id"], "--out", "all.onnx")
    scaling = json.loads(Path("all.onnx.json").read_text())["preprocessing"]
    session = onnxruntime.InferenceSession("all.onnx")
    pixels = np.random.default_rng(0).integers(17, size=(9, *session.get_inputs()[0].shape[1:]))
    logits = session.run(None, {"x": ((pixels - scaling["mean"]) / scaling["std"]).astype(np.float32)})[0]
    mean = np.mean([mlrun.load(each).predict_proba(pixels) for each in trials(sweep)], 0)
    np.testing.assert_allclose(np.exp(logits), mean, atol=1e-5)


def test_targets_of_mixed_kinds_and_text(loans, cli):
    for name, table in (("loans", loans.old), ("new", loans.new)):
        table["grade"] = "the grade of this loan is " + table.grade
        table.to_csv(f"{name}.csv", index=False)
    sweep = cli(
        "sweep", *loans.settings("status", "cost"), "data.text=grade", "data.folds=2", "data.fold=0,1", "--json"
    )
    alone = [mlrun.load(each) for each in trials(sweep)]
    cost = np.mean([each.predict(loans.new)["cost"] for each in alone], 0)
    bad = np.mean([each.predict_proba(loans.new)["status"][:, 0] for each in alone], 0)
    found = loans.predict("latest", "--threshold", 0.3)
    assert set(found) == {"prediction_status", "prediction_cost", "p_status_bad", "p_status_good"}
    np.testing.assert_allclose(found[["prediction_cost", "p_status_bad"]], np.stack([cost, bad], 1), rtol=1e-5)
    scored = cli("eval", "latest", "new.csv", "--threshold", 0.3, "--importance", "--json")
    assert scored["metrics"]["test/mae_cost"] == pytest.approx(sk.mean_absolute_error(loans.new.cost, cost), rel=1e-5)
    assert scored["metrics"]["test/recall_status"] == sk.recall_score(loans.new.status == "bad", bad >= 0.3)
    assert [each["column"] for each in scored["importance"]] == ["risk", "grade", "noise"]
    drawn, _ = outcomes_for(read_run(trials(sweep)[0]))
    assert {name: each["kind"] for name, each in drawn.items()} == {
        "val, status": "confusion",
        "val, cost": "scatter",
        "importance": "importance",
    }
