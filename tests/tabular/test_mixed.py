"""Several targets, of one kind or of mixed kinds."""

import csv

import numpy as np
import pytest

from mlrun.errors import InputError

SMALL = ["model.hidden=[16]", "model.members=2", "trainer.batch_size=32", "trainer.epochs=20"]
ALL = "[price,box,late]"


def predicted(cli, run):
    cli("predict", run.dir, "table.csv", "--out", "out.csv")
    with open("out.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def test_each_of_mixed_targets_is_learned_and_scored_in_its_own_terms(train, shop, cli):
    weights = np.arange(240) % 3 + 1
    run = train(shop | {"w": weights}, *SMALL, "data.weight=w", "data.test_path=table.csv", target=ALL)
    found, scores = predicted(cli, run), run.metrics
    misses = found["prediction_price"].astype(float) - shop["price"]
    assert scores["test/rmse_price"] == pytest.approx(np.sqrt(np.average(misses**2, weights=weights)), rel=1e-4)
    for name in ("box", "late"):
        assert scores[f"test/accuracy_{name}"] == pytest.approx(
            np.average(found[f"prediction_{name}"] == shop[name], weights=weights)
        )
    baseline = run.record.baseline["metrics"]
    assert scores["test/rmse_price"] < baseline["test/rmse_price"] / 2
    assert scores["test/accuracy_box"] > baseline["test/accuracy_box"] + 0.2
    assert scores["test/auroc_late"] > 0.85
    again = cli("eval", run.dir, "table.csv", "--json")["metrics"]
    assert again == pytest.approx({name: value for name, value in scores.items() if name.startswith("test/")}, rel=1e-5)


@pytest.mark.parametrize(
    ("target", "overrides", "names"),
    [
        ("[price,late]", ["metrics=[f1,mae]"], "f1_late mae_price"),
        ("[price,late]", ["metrics=[mae]", "model=mlp"], "mae mae_price mae_late"),
        ("[gift,late]", [], "accuracy accuracy_gift accuracy_late"),
        ("[box,colour]", ["trainer.monitor=val/accuracy_box"], "accuracy_box accuracy_colour auroc_colour"),
    ],
)
def test_which_scores_several_targets_get(train, shop, target, overrides, names):
    run = train(shop, "trainer.max_steps=1", "model.hidden=[4]", *overrides, target=target)
    assert {name for name in run.metrics if name.startswith("val/")} == {f"val/{n}" for n in ["loss", *names.split()]}


@pytest.mark.parametrize(
    ("target", "override", "message"),
    [
        (ALL, "loss=mse", "'box' holds categories, but data.task or the loss asks for quantities"),
        (ALL, "loss.class_weights=balanced", "not for targets of mixed kinds"),
        ("[box,late]", "loss=cross_entropy", "Use loss=auto"),
        ("[box,late]", "metrics=[rmse]", "rmse, which suits none"),
    ],
)
def test_what_does_not_suit_mixed_targets_is_refused(train, shop, target, override, message):
    with pytest.raises(InputError, match=message):
        train(shop, *SMALL, override, target=target)
