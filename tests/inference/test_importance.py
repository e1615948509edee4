"""`mlrun eval --importance`, against scikit-learn's, which shuffles the table itself."""

import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.dummy import DummyRegressor
from sklearn.inspection import permutation_importance

import mlrun


def test_importance_is_the_change_in_each_score(loans, cli):
    loans.old.loc[::7, "risk"] = np.nan  # so that its flag has to move with it
    loans.old.to_csv("loans.csv", index=False)
    model, names = mlrun.load(loans.train("status")), ["risk", "grade", "noise"]
    found = cli("eval", "latest", "new.csv", "--importance", "--json")["importance"]
    assert [each["column"] for each in found] == names

    def scores(_, table, truth):
        bad = model.predict_proba(table)[:, 0]
        return {"loss": -sk.log_loss(truth, bad), "auroc": sk.roc_auc_score(truth, bad)}

    truth = loans.new.status == "bad"
    drops = permutation_importance(DummyRegressor(), loans.new[names], truth, scoring=scores, random_state=0)
    for each, expected, spread in zip(
        found, drops["loss"].importances_mean, drops["loss"].importances_std, strict=True
    ):
        assert each["importance"] == pytest.approx(expected, abs=3 * spread)  # which are other shuffles
    assert [-each["changes"]["auroc"] for each in found] == pytest.approx(drops["auroc"].importances_mean, abs=0.02)
    assert "240 rows of val" in cli("eval", "latest", "--importance").stderr


def test_arrays_have_numbered_columns_and_pictures_are_refused(cli):
    x = np.random.default_rng(0).normal(size=(200, 4))
    for name, inputs in (("flat", x), ("square", x.reshape(-1, 2, 2))):
        np.savez(name, x=inputs, y=3 * x[:, 2])
        mlrun.train(
            None, ["data=arrays", f"data.path={name}.npz", "trainer.epochs=2", "optimizer.lr=0.02", f"run_id={name}"]
        )
    assert cli("eval", "flat", "--importance", "--json")["importance"][0]["column"] == "x[2]"
    assert "is for a table" in cli("eval", "square", "--importance", status=2).output
