"""Default settings against scikit-learn's linear models, on the same five folds."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mlrun
from data.tables import as_csv, load


@pytest.mark.parametrize(
    ("name", "peer", "metric", "margin"),
    [
        pytest.param("wine", LogisticRegression, "accuracy", 0.02, marks=pytest.mark.long),
        pytest.param("breast_cancer", LogisticRegression, "accuracy", 0.02, marks=pytest.mark.long),
        ("diabetes", Ridge, "r2", 0.05),
    ],
)
def test_defaults_match_a_scaled_linear_model(project, name, peer, metric, margin):
    bunch = getattr(datasets, f"load_{name}")()
    x, y, names = bunch.data, bunch.target, [*bunch.feature_names, "y"]
    content, ours, theirs = as_csv(np.column_stack([x, y]).tolist(), names), [], []
    for fold in range(5):
        train, val = (split.rows for split in load(content, "y", folds=5, fold=fold).splits.values())
        theirs.append(make_pipeline(StandardScaler(), peer()).fit(x[train], y[train]).score(x[val], y[val]))
        # The fold is the test split, since the validation rows choose the best step.
        for path, rows in (("known.csv", train), ("new.csv", val)):
            np.savetxt(path, np.column_stack([x, y])[rows], "%.9g", ",", header=",".join(names), comments="")
        overrides = ["data=table", "data.path=known.csv", "data.test_path=new.csv", "data.target=y"]
        ours.append(mlrun.train(None, overrides).metrics[f"test/{metric}"])
    print(f"{name}: mlrun {np.mean(ours):.4f}, scikit-learn {np.mean(theirs):.4f}")
    assert np.mean(ours) >= np.mean(theirs) - margin
