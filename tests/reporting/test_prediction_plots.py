"""The report's ROC, precision-recall, calibration and importance, as Chromium draws them."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

import mlrun

ODD = ("</script><script>alert(1)</script>", "<b>[red]</b>")


def traces(page, title):
    return page.locator(f".card:has(h3:has-text('{title}')) .chart").evaluate("chart => chart.data")


def test_the_curves_are_scikit_learns_and_names_stay_text(cli, browse):
    generator = np.random.default_rng(0)
    for name in ("old", "new"):
        signal = generator.normal(size=250)
        labels = np.where(signal + generator.normal(size=250) > 1, ODD[0], "fine")
        table = pd.DataFrame({ODD[1]: signal, "noise": generator.normal(size=250), "label": labels})
        table.to_csv(f"{name}.csv", index=False)
    data = ["data=table", "data.path=old.csv", "data.val_path=new.csv", "data.target=label"]
    run = mlrun.train(
        None, [*data, "model=mlp", "trainer.epochs=5", "optimizer.lr=0.01", "loss.class_weights=balanced"]
    )
    cli("report", "latest")
    page, truth, p = browse(), labels == ODD[0], mlrun.load(run).predict_proba("new.csv")[:, 0]

    fallout, found, _ = sk.roc_curve(truth, p, drop_intermediate=False)
    precision, recall, _ = sk.precision_recall_curve(truth, p)
    observed, stated = calibration_curve(truth, p, n_bins=10, strategy="quantile")
    expected = {
        "ROC": (fallout, found),
        "Precision-recall": (recall[-2::-1], precision[-2::-1]),
        "Calibration": (stated, observed),
    }
    for title, (x, y) in expected.items():
        drawn = traces(page, f"{title} of")[-1]
        assert drawn["x"] == pytest.approx(x, abs=1e-5) and drawn["y"] == pytest.approx(y, abs=1e-5)
    assert f"ROC of {ODD[0][:29]}…: val, area {sk.roc_auc_score(truth, p):.4g}" in page.locator("h3").all_inner_texts()
    assert page.locator(".card:has-text('Permutation importance') .ytick text").all_text_contents() == [ODD[1], "noise"]

    measured = cli("eval", "latest", "--importance", "--json")["importance"]
    cli("eval", "latest")
    cli("report", "latest")
    assert traces(browse(), "Permutation importance")[0]["x"] == [each["importance"] for each in measured]
