"""The baseline against scikit-learn's dummy models."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor

import mlrun
from mlrun.reporting.entries import Entry
from mlrun.reporting.report.page import report_data

QUICK = ["model.hidden=[4]", "trainer.epochs=1"]


def arrays(draw, weighted):
    generator, stored = np.random.default_rng(3), {}
    for split, rows in {"train": 80, "val": 50, "test": 30}.items():
        stored |= {f"x_{split}": generator.normal(size=(rows, 3)), f"y_{split}": draw(generator, rows)}
        if weighted:
            stored[f"w_{split}"] = generator.exponential(size=rows)
    np.savez("d.npz", **stored)
    return stored


def part(stored, split):
    counted = (stored[f"y_{split}"] != -100).reshape(len(stored[f"y_{split}"]), -1).all(1)
    return [stored[f"{name}_{split}"][counted] if f"{name}_{split}" in stored else None for name in "xyw"]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("labels", "loss"), [([0, 1, 1, 1, 2, -100], "cross_entropy"), ([0, 0, 1], "bce"), ([0, 1, 1], "cross_entropy")]
)
def test_classes(cli, labels, loss, weighted):
    stored = arrays(lambda generator, rows: generator.choice(labels, rows), weighted)
    settings = ["data=arrays", "data.path=d.npz", f"loss={loss}", "metrics=[accuracy,f1,auroc,perplexity]"]
    found = cli("train", *settings, *QUICK, "--json")["baseline"]
    dummy = DummyClassifier(strategy="prior").fit(*part(stored, "train"))
    assert found["answer"] == f"the most common class, '{dummy.predict([[0]])[0]}'"
    f1 = {"average": "macro"} if 2 in labels else {"pos_label": int(dummy.class_prior_.argmin())}
    for split in ("val", "test"):
        x, y, w = part(stored, split)
        surprise = metrics.log_loss(y, dummy.predict_proba(x), sample_weight=w)
        expected = {
            "loss": surprise,
            "perplexity": np.exp(surprise),
            "accuracy": dummy.score(x, y, w),
            "f1": metrics.f1_score(y, dummy.predict(x), sample_weight=w, **f1),
            "auroc": 0.5,
        }
        assert {name: found["metrics"][f"{split}/{name}"] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("shape", "weighted"), [((), False), ((2,), True)])
def test_quantities(cli, shape, weighted):
    stored = arrays(lambda generator, rows: generator.normal(50, 9, (rows, *shape)), weighted)
    found = cli("train", "data=arrays", "data.path=d.npz", *QUICK, "--json")["baseline"]["metrics"]
    x, y, w = part(stored, "val")
    predicted = DummyRegressor().fit(*part(stored, "train")).predict(x)
    squared = metrics.mean_squared_error(y, predicted, sample_weight=w)
    assert found["val/mae"] == pytest.approx(metrics.mean_absolute_error(y, predicted, sample_weight=w))
    assert found["val/r2"] == pytest.approx(metrics.r2_score(y, predicted, sample_weight=w))
    assert (found["val/loss"], found["val/rmse"]) == pytest.approx((squared, squared**0.5))


def test_a_table_is_scored_in_its_own_units_wherever_scores_are_shown(cli, project):
    prices = {"train": [1000, 2000, 3000, 6000], "val": [2000, 5000], "new": [3010, 2970]}
    for name, values in prices.items():
        rows = [f"{size},{price}" for size, price in zip((3.5, 1.5, 4.5, 2.5), values, strict=False)]
        (project / f"{name}.csv").write_text("\n".join(["size,price", *rows]))
    data = ["data=table", "data.path=train.csv", "data.val_path=val.csv", "data.target=price", "loss=mse"]
    for printed in (cli("train", *data, *QUICK, "run_id=one").stderr, cli("show", "one").stdout):
        line = next(line for line in printed.splitlines() if line.startswith("baseline"))
        assert "val/mae 1500 " in line
        assert "always the training mean" in line
    assert cli("eval", "one", "--json")["baseline"]["metrics"]["val/mae"] == pytest.approx(1500)
    assert cli("eval", "one", "--split", "train", "--json")["baseline"]["metrics"]["train/mae"] == pytest.approx(1500)
    shown = report_data([Entry.of(mlrun.resume("one"))])["runs"][0]["baseline"]
    assert shown["metrics"]["val/mae"] == pytest.approx(1500)
    (project / "train.csv").unlink()
    assert cli("eval", "one", "new.csv", "--json")["baseline"]["metrics"]["test/mae"] == pytest.approx(20, rel=1e-4)
    assert cli("eval", "one", "new.csv").stdout.splitlines()[-1].split()[:3:2] == ["baseline", "20"]


def test_it_is_scored_on_the_rows_that_the_model_is(cli):
    y = np.ones(9, int)
    y[[0, 8]] = 0  # one batch of two is spread over the split: its first row and its last
    np.savez("d.npz", x_train=np.eye(4), y_train=[0, 0, 0, 1], x_val=np.zeros((9, 4)), y_val=y)
    settings = ["data=arrays", "data.path=d.npz", "trainer.batch_size=2", "trainer.max_val_batches=1"]
    assert cli("train", *settings, *QUICK, "--json")["baseline"]["metrics"]["val/accuracy"] == 1
    whole = cli("eval", "latest", "trainer.max_val_batches=null", "--json")
    assert whole["baseline"]["metrics"]["val/accuracy"] == pytest.approx(2 / 9)


def test_a_dataset_is_not_read_for_it(cli, project):
    source = """
import numpy as np

class Rows:
    def __len__(self):
        return 5000
    def __getitem__(self, row):
        with open("reads", "a") as file:
            file.write("read")
        return np.float32([row % 7, 1]), np.float32(row / 7 + 0.5)

def load():
    return {"train": Rows(), "val": Rows()}
"""
    (project / "rows.py").write_text(source)
    brief = ["trainer.max_steps=1", "trainer.batch_size=2", "trainer.max_val_batches=1"]
    assert "baseline" not in cli("train", "data._target_=rows.load", *brief, "--json")
    assert (project / "reads").read_text().count("read") < 200
