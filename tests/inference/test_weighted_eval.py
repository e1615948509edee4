"""eval and predict on new files, for runs with sample weights, ignored targets, class weights or a positive class."""

import numpy as np
import pytest
from sklearn import metrics

import mlrun
from mlrun.runs.evaluation import kept_outcomes

QUICK = ["model.hidden=[4]", "trainer.epochs=2", "optimizer.lr=0.05"]


def write_table(path, seed, columns=("size", "count", "state"), labels=("bad", "good")):
    generator = np.random.default_rng(seed)
    size, count = generator.normal(size=120).round(3), generator.integers(1, 9, 120)
    table = {"size": size, "count": count, "state": np.array(labels)[1 * (size + generator.normal(size=120) > -1)]}
    rows = zip(*(table[name] for name in columns), strict=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in (columns, *rows)))
    return table


def train(project, *settings):
    write_table(project / "old.csv", 0)
    return mlrun.train(None, ["data=table", "data.path=old.csv", "data.target=state", *QUICK, *settings])


def test_a_weight_column_weighs_eval_and_is_no_input_to_predict(cli, project):
    run = train(project, "data.weight=count", "metrics=[accuracy,f1]")
    new = write_table(project / "new.csv", 1)
    write_table(project / "bare.csv", 1, ["size"])
    write_table(project / "equal.csv", 1, ["size", "state"])
    predicted = mlrun.load(run).predict("bare.csv")
    assert (predicted == mlrun.load(run).predict("new.csv")).all()
    for file, w in {"new.csv": new["count"], "equal.csv": None}.items():
        found = cli("eval", "latest", file, "--json")
        f1 = metrics.f1_score(new["state"], predicted, pos_label="bad", sample_weight=w)
        assert found["metrics"]["test/f1"] == pytest.approx(f1)
        assert found["metrics"]["test/accuracy"] == pytest.approx(np.average(new["state"] == predicted, weights=w))
        assert found["baseline"]["metrics"]["test/accuracy"] == pytest.approx(
            np.average(new["state"] == "good", weights=w)
        )
        assert any("weigh the same" in note for note in found["notes"]) == (w is None)
    for command in ("eval", "show"):
        assert "is of the class 'bad'" in cli(command, "latest").output


def test_labels_that_training_never_had_are_refused(cli, project):
    train(project)
    write_table(project / "new.csv", 1, labels=("bad.", "good."))
    assert "none of the model's classes" in cli("eval", "latest", "new.csv", status=2).stderr


def test_balanced_class_weights_outlast_the_training_file(cli, project):
    train(project, "loss.class_weights=balanced")
    write_table(project / "new.csv", 1)
    before = cli("eval", "latest", "new.csv", "--json")["metrics"]
    (project / "old.csv").unlink()
    assert cli("eval", "latest", "new.csv", "--json")["metrics"] == before


def test_arrays_with_weights_and_ignored_targets(cli):
    generator = np.random.default_rng(0)
    x, y, w = generator.normal(size=(90, 3)), generator.choice([0, 1, 2, -100], 90), generator.random(90)
    np.savez("old.npz", x_train=x, y_train=y, w_train=w, x_val=x[:40], y_val=y[:40], w_val=w[:40])
    np.savez("new.npz", x=x, y=y, w=w)
    run, counted = mlrun.train(None, ["data=arrays", "data.path=old.npz", *QUICK]), y != -100
    shares = mlrun.load(run).predict_proba("new.npz")[counted]
    found = cli("eval", "latest", "new.npz", "--json")["metrics"]
    assert found["test/loss"] == pytest.approx(metrics.log_loss(y[counted], shares, sample_weight=w[counted]), rel=1e-5)
    assert found["test/accuracy"] == pytest.approx(np.average(shares.argmax(1) == y[counted], weights=w[counted]))
    cli("eval", "latest")
    assert kept_outcomes(run)["val"]["rows"] == counted[:40].sum()
