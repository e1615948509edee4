"""`model=tabular`: its arithmetic, the promises, and data that a plain network is bad at."""

import json

import numpy as np
import pytest
from scipy.special import expit, softmax

import mlrun
from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.data.dataset import ArraySplit, Dataset
from mlrun.data.table.preprocessor import Preprocessor
from mlrun.models.tabular.inputs import Numbers
from mlrun.models.tabular.settings import Tabular
from mlrun.training.losses import CrossEntropy
from mlrun.training.members import mean_loss
from support import after_step, assert_same_run, history, on_engines, saved

SMALL = ["model.hidden=[8]", "model.members=3", "trainer.batch_size=64", "trainer.epochs=4"]
BOX = ["data.ignore=[price,late]", *SMALL]


def test_a_number_is_embedded_linearly_between_its_quantiles():
    values = np.random.default_rng(0).lognormal(0, 2, (401, 1))
    numbers, x = Numbers(values, bins=4).to("float64"), np.geomspace(1e-4, 1e4, 50)
    edges, found = np.sort(values[:, 0])[::100], numbers(Tensor(x[:, None])).data
    at_edges = numbers(Tensor(edges[:, None])).data
    for column in range(1, numbers.width):
        np.testing.assert_allclose(found[:, column], np.interp(x, edges, at_edges[:, column]), atol=1e-5)
    assert np.ptp(at_edges[:, 1:], 0).all()
    scaled = (x - edges[2]) / (edges[3] - edges[1])
    np.testing.assert_allclose(found[:, 0], scaled / np.hypot(1, scaled / 3), atol=1e-5)


@pytest.mark.parametrize(
    ("task", "classes", "link"),
    [("classification", "abc", lambda z: softmax(z, -1)), ("classification", "", expit), ("regression", "", np.array)],
)
def test_the_prediction_is_the_members_mean_probability_or_value(task, classes, link):
    x = np.random.default_rng(0).normal(size=(20, 4))
    data = Dataset({"train": ArraySplit({"x": x}, "float64")}, task, tuple(classes))
    nn.manual_seed(0)
    model = Tabular(members=5).build_for(data, 3, built_in_loss=True).to("float64")
    model.weight.data *= 300  # so that the members disagree
    each = model.by_member(Tensor(x)).data
    np.testing.assert_allclose(link(model(Tensor(x)).data), link(each).mean(0), atol=1e-12)


def test_each_member_has_its_own_loss_under_class_weights():
    generator, weights = np.random.default_rng(0), np.array([1.0, 5.0, 2.0])
    logits, y = generator.normal(size=(4, 7, 3)), generator.integers(3, size=7)
    loss = CrossEntropy(class_weights=tuple(weights)).per_example(Dataset({}, "classification", tuple("abc")))
    losses, counts = mean_loss(loss, Tensor(logits), Tensor(y))
    surprise = -np.log(softmax(logits, -1))[:, np.arange(7), y].mean(0)
    np.testing.assert_allclose(losses.data, surprise * weights[y])
    np.testing.assert_allclose(counts.data, weights[y])


def test_a_stopped_run_resumes_to_the_same_bytes_and_predicts_what_it_scored(train, shop):
    settings = [*BOX, "model.dropout=0.2", "model.batch_norm=true", "data.test_path=table.csv"]
    whole = train(shop, *settings, target="box")
    with after_step(5, lambda: (_ for _ in ()).throw(KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
        train(shop, *settings, "run_id=stopped", target="box")
    assert_same_run(whole.dir, mlrun.resume("runs/stopped").dir)
    model = mlrun.load(whole)
    truth = [model.classes.index(label) for label in shop["box"]]
    surprise = -np.log(model.predict_proba("table.csv")[np.arange(len(truth)), truth]).mean()
    assert surprise == pytest.approx(whole.metrics["test/loss"], rel=1e-5)


@on_engines("torch")
def test_engines_and_microbatches_agree(train, shop, engine):
    settings = [*BOX, "loss.class_weights=balanced", "model.dropout=0.1", "optimizer.lr=1e-3"]
    exact = [] if "engine=popxl" in engine else ["dtype=float64"]  # which an IPU lacks
    one = train(shop, *settings, *exact, target="box")
    other = train(shop, *settings, *exact, *engine, "trainer.microbatch_size=32", target="box")
    for name, weights in saved(one.dir).items():
        if name.startswith("model/"):
            np.testing.assert_allclose(saved(other.dir)[name], weights, atol=1e-8 if exact else 1e-4, err_msg=name)


def test_a_loss_of_ones_own_trains_as_the_built_in_one(train, shop, project):
    (project / "own.py").write_text(
        "from mlrun import nn\ndef loss(output, y):\n    return nn.cross_entropy(output, y)\n"
    )
    own = train(shop, *BOX, "dtype=float64", "loss._target_=own.loss", target="box")
    usual = train(shop, *BOX, "dtype=float64", target="box")
    losses = [[record["loss"] for record in history(run.dir, "train")] for run in (own, usual)]
    np.testing.assert_allclose(*losses, rtol=1e-9)


def test_it_learns_steps_in_a_skewed_column_despite_a_wild_value(train):
    generator = np.random.default_rng(0)
    hidden, other = generator.uniform(0, 4, 600), generator.normal(size=600)
    y = np.floor(hidden) % 2 + other / 2 + generator.normal(0, 0.05, 600)
    other[:5] = 1e13
    run = train({"skewed": 10**hidden, "other": other, "y": y}, "model.members=4", "trainer.epochs=40")
    rows = {"skewed": [3, 30, 300, 3000] * 2, "other": [-1] * 4 + [1] * 4}
    np.testing.assert_allclose(mlrun.load(run).predict(rows), [-0.5, 0.5] * 2 + [0.5, 1.5] * 2, atol=0.2)


def test_it_stops_on_noise_and_needs_no_validation(train):
    generator = np.random.default_rng(0)
    noise = {name: generator.normal(size=100) for name in "abcy"}
    run = train(
        noise,
        "model.members=2",
        "model.hidden=[16]",
        "trainer.early_stop_patience=5",
        "trainer.epochs=99",
        "engine.compile=false",
    )
    assert run.step == run.best["step"] + 5 * 2  # steps in an epoch
    assert train(noise, *SMALL, "data.val_fraction=0").step == 8


def test_a_column_of_many_categories_is_embedded(train):
    codes = np.random.default_rng(0).permutation(np.arange(1500) % 300)
    run = train({"kind": [f"k{each}" for each in codes], "y": codes % 7 + 0.5}, *SMALL, "data.categorical=kind")
    width = Preprocessor(json.loads((run.dir / "data.json").read_text())["preprocessing"]).width
    assert saved(run.dir)["model/inputs.categories.0.weight"].shape == (width, 8)
    assert run.metrics["val/r2"] > 0.5


def test_a_trend_goes_on_past_the_training_rows_of_a_table_in_time_order(project):
    days = np.arange(300)
    orders = 100 + days + np.random.default_rng(0).normal(0, 5, 300)
    rows = [f"{np.datetime64('2020-01-01') + day},{each:.1f}" for day, each in zip(days, orders, strict=True)]
    (project / "past.csv").write_text("\n".join(["day,orders", *rows[:270]]))
    (project / "future.csv").write_text("\n".join(["day,orders", *rows[270:]]))
    run = mlrun.train(None, ["data=table", "data.path=past.csv", "data.target=orders", "data.time_by=day"])
    # Training ends at 315 orders, and these days have 385.
    assert mlrun.load(run).predict("future.csv").mean() == pytest.approx(orders[270:].mean(), abs=25)
