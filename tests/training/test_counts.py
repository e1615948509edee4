"""What a loss averages over (labels, class weights, sample weights), and rows that must stay apart, on each engine."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.nn import functional

import mlrun
from engines.torch.runs import stopped_at
from support import ENGINES, assert_same_run, command, history, saved

OWN = """
import numpy as np
from mlrun import nn
from mlrun.autograd import concat

class Zeros(nn.Linear):
    def __init__(self, outputs):
        super().__init__(4, outputs)
        self.weight.data[...] = self.bias.data[...] = 0

class Gated(nn.Module):
    '''`first` is used while the batch begins with a positive number, and `never` never.'''
    def __init__(self):
        self.always, self.first, self.never = (nn.Parameter(np.ones(2)) for _ in range(3))
    def forward(self, x):
        return x[:, :2] * self.always + (self.first if x.data[0, 0] > 0 else 0)

class Queue(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("queue", np.zeros(16, np.float32))
    def forward(self, x):
        if self.training:
            self.queue = concat([self.queue[len(x):], x[:, 0]])
        return super().forward(x)

class Probe(nn.Module):
    def __init__(self):
        self.norm, self.head = nn.BatchNorm1d(4, affine=False).eval(), nn.Linear(4, 3)
    def forward(self, x):
        return self.head(self.norm(x))

class Scale(nn.Module):
    def __init__(self):
        self.scale = nn.Parameter(np.full(1, 10.0))
    def forward(self, x):
        return x * self.scale

def contrastive(output, y):
    return nn.cross_entropy(output @ output.T / 10, np.arange(len(y)), reduction="none")

def masked(output, y):
    return ((output[:, 0] - y).square() * (y > 0)).sum() / (y > 0).to(output.dtype).sum().clip(min=1e-9)

def paired(output, y):
    return (output - y).square().mean()

def weighted_errors(predictions, y, sample_weight):
    return sample_weight[predictions.argmax(1) != y].sum()

"""
EACH_STEP = ["trainer.log_every_steps=1", "trainer.shuffle=false", "trainer.keep_checkpoints=99", "scheduler=constant"]
RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(37, 4)).astype(np.float32), RNG.integers(3, size=37), RNG.random(37) * 3
engines = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture(autouse=True)
def own(project):
    (project / "own.py").write_text(OWN)


def settings(engine="numpy", val=slice(None), **arrays):
    np.savez("d.npz", **{f"{k}_train": v for k, v in arrays.items()}, **{f"{k}_val": v[val] for k, v in arrays.items()})
    return ["data=arrays", "data.path=d.npz", *ENGINES[engine], *EACH_STEP]


def linear(run, which):
    state = saved(run.dir, which)
    return [torch.tensor(state[f"model/head.0.{name}"], requires_grad=True) for name in ("weight", "bias")]


@engines
def test_class_weights_divide_by_their_total(engine):
    data = settings(engine, x=X[:4], y=np.array([0, 0, 0, 1]))
    model = ["model={_target_:own.Zeros,outputs:2}", "optimizer={name:sgd,lr:1}", "trainer.epochs=1"]
    run = mlrun.train(None, [*data, *model, "loss.class_weights=[1,9]", "trainer.microbatch_size=1"])
    assert run.metrics["train/loss"] == pytest.approx(math.log(2))
    assert saved(run.dir)["model/bias"] == pytest.approx([-0.25, 0.25])


def test_bce_and_cross_entropy_weigh_classes_alike():
    data = settings(x=X[:4], y=np.array([0, 0, 0, 1]))
    run = mlrun.train(None, [*data, "model={_target_:own.Zeros,outputs:1}", "loss={name:bce,class_weights:[1,9]}"])
    assert history(run.dir)[0]["loss"] == pytest.approx(math.log(2))


@engines
@pytest.mark.parametrize("ignored", [-100, 0])
def test_ignored_labels_and_both_kinds_of_weight(engine, ignored):
    y = np.where((np.arange(37) % 5 == 0) | (np.arange(37) // 3 == 1), ignored, Y)
    loss = ["loss.class_weights=[1,2,5]", f"loss.ignore_index={ignored}", "metrics=[accuracy,f1,perplexity]"]
    sizes = ["trainer.batch_size=16", "trainer.microbatch_size=3", "trainer.epochs=1", "model.hidden=[]"]
    run = mlrun.train(None, [*settings(engine, x=X, y=y, w=W), *loss, *sizes, "optimizer={name:sgd,lr:0.5}"])
    parameters, kept = linear(run, "step-000000000"), y != ignored

    def mean(rows):
        x, labels, w = (torch.tensor(each[rows][kept[rows]]) for each in (X, y, W))
        weights = torch.tensor([1, 2, 5])[labels] * w
        each = functional.cross_entropy(functional.linear(x, *parameters), labels, reduction="none")
        return (each * weights).sum() / weights.sum()

    optimizer = torch.optim.SGD(parameters, 0.5)
    for record, start in zip(history(run.dir, "train"), (0, 16, 32), strict=True):
        optimizer.zero_grad()
        (value := mean(slice(start, start + 16))).backward()
        optimizer.step()
        assert record["loss"] == pytest.approx(value.item(), rel=1e-5)
    torch.testing.assert_close(linear(run, "last"), parameters)
    scores = functional.linear(torch.tensor(X[kept]), *parameters).detach().double().softmax(1).numpy()
    expected = {
        "loss": mean(slice(None)).item(),
        "accuracy": metrics.accuracy_score(y[kept], scores.argmax(1), sample_weight=W[kept]),
        "f1": metrics.f1_score(y[kept], scores.argmax(1), average="macro", sample_weight=W[kept]),
        "perplexity": math.exp(metrics.log_loss(y[kept], scores, sample_weight=W[kept], labels=[0, 1, 2])),
    }
    assert {name: run.metrics[f"val/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_an_ignored_label_is_no_class_also_in_eval():
    run = mlrun.train(None, [*settings(x=X[:4], y=np.array([0, 1, -100, -100])), "trainer.epochs=2"])
    assert mlrun.load(run).classes == (0, 1)
    np.savez("new.npz", x=X[:4], y=[0, 1, -100, -100])
    done = command("eval", run.dir, "new.npz", "--json")
    assert f'"test/loss": {run.best["metrics"]["val/loss"]:.4f}'[:-1] in done.stdout, done.stderr


def test_a_quantity_of_minus_100_is_not_ignored():
    y = np.arange(37) * 10 - 100
    run = mlrun.train(None, [*settings(x=X, y=y), "loss=mse", "model={_target_:own.Zeros,outputs:1}", "optimizer.lr=0"])
    assert run.metrics["val/loss"] == pytest.approx((y**2).mean())


def test_weighted_regression_and_ranking_metrics():
    run = mlrun.train(None, [*settings(x=X, y=X[:, 0] ** 2, w=W), "trainer.epochs=1"])
    found, y = mlrun.load(run).predict(X), X[:, 0] ** 2
    for name, score in {"mae": metrics.mean_absolute_error, "rmse": metrics.root_mean_squared_error}.items():
        assert run.metrics[f"val/{name}"] == pytest.approx(score(y, found, sample_weight=W), rel=1e-5)
    assert run.metrics["val/r2"] == pytest.approx(metrics.r2_score(y, found, sample_weight=W), rel=1e-4)
    own = "metrics=[auroc,{_target_:own.weighted_errors}]"
    run = mlrun.train(None, [*settings(x=X, y=Y % 2, w=W), "trainer.epochs=1", own])
    scores = mlrun.load(run).predict_proba(X)[:, 1]
    assert run.metrics["val/auroc"] == pytest.approx(metrics.roc_auc_score(Y % 2, scores, sample_weight=W))
    assert run.metrics["val/weighted_errors"] == pytest.approx(W[(scores > 0.5) != Y % 2].sum())


def test_sample_weights_cannot_act_on_one_mean():
    with pytest.raises(mlrun.InputError, match="sample weights, which cannot act on one mean"):
        mlrun.train(None, [*settings(x=X, y=Y, w=W), "loss._target_=mlrun.nn.CrossEntropyLoss"])


@pytest.mark.parametrize(("loss", "outputs"), [("cross_entropy", 2), ("bce", 1)])
def test_f1_is_about_the_rarer_class(loss, outputs):
    data = settings(x=X[:20] * 0, y=np.array(["bad"] + ["good"] * 19))
    run = [*data, f"model={{_target_:own.Zeros,outputs:{outputs}}}", f"loss={loss}", "metrics=[f1]", "trainer.epochs=2"]
    done = command("train", *run, "--json")
    assert '"val/f1": 0.0' in done.stdout and "of the class 'bad'" in done.stderr
    assert mlrun.train(None, [*run, "data.positive=good"]).metrics["val/f1"] == pytest.approx(38 / 39)


@pytest.mark.parametrize("trace", ["true", "false"])
def test_a_masked_mean_is_over_its_mask(trace):
    own = ["model={_target_:own.Zeros,outputs:1}", "loss._target_=own.masked", "optimizer.lr=0", "trainer.epochs=1"]
    run = mlrun.train(None, [*settings(x=X, y=X[:, 0]), *own, "trainer.microbatch_size=5", f"engine.trace={trace}"])
    assert run.metrics["val/loss"] == pytest.approx((X[X[:, 0] > 0, 0] ** 2).mean(), rel=1e-5)


def test_a_mean_over_every_pair_of_rows_is_refused():
    with pytest.raises(mlrun.InputError, match=r"pairs every row's output.*output\[:, 0\]"):
        mlrun.train(None, [*settings(x=X, y=X[:, 0]), "loss._target_=own.paired"])


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_untraced_parameters_are_left_alone_in_steps_that_do_not_reach_them(optimizer):
    x = -np.abs(X[:32])
    x[0, 0] = x[20, 0] = 1
    overrides = [*settings(x=x, y=Y[:32] % 2), "model._target_=own.Gated", "engine.trace=false", "dtype=float64"]
    overrides += [f"optimizer={{name:{optimizer},lr:0.1}}", "trainer.batch_size=2", "trainer.epochs=1"]
    run = mlrun.train(None, overrides)
    always, first = parameters = [torch.ones(2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    reference = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[optimizer](parameters, 0.1)
    for inputs, labels in zip(torch.tensor(x).split(2), torch.tensor(Y[:32] % 2).split(2), strict=True):
        reference.zero_grad()
        functional.cross_entropy(inputs[:, :2] * always + (first if inputs[0, 0] > 0 else 0), labels).backward()
        reference.step()
    state = saved(run.dir)
    np.testing.assert_allclose([state["model/always"], state["model/first"]], torch.stack(parameters).detach(), 1e-9)
    assert (state["model/never"] == 1).all()
    assert_same_run(mlrun.resume(stopped_at(5, None, overrides)).dir, run.dir)


@engines
def test_a_queue_gets_every_microbatchs_entries(engine):
    sizes = ["trainer.batch_size=16", "trainer.microbatch_size=4", "trainer.epochs=1"]
    run = mlrun.train(None, [*settings(engine, x=X[:16], y=Y[:16]), "model._target_=own.Queue", *sizes])
    np.testing.assert_array_equal(saved(run.dir)["model/queue"], X[:16, 0])


def test_a_part_that_was_built_in_eval_mode_stays_there():
    run = mlrun.train(None, [*settings(x=X, y=Y), "model._target_=own.Probe", "trainer.epochs=1"])
    assert (saved(run.dir)["model/norm.running_mean"] == 0).all()


@engines
def test_an_in_batch_loss_meets_no_filler(engine):
    x = np.eye(8, dtype=np.float32)[np.arange(32) % 8]
    own = ["model._target_=own.Scale", "loss._target_=own.contrastive", "optimizer.lr=0", "trainer.epochs=1"]
    run = mlrun.train(None, [*settings(engine, slice(8), x=x, y=np.arange(32) % 2), *own, "trainer.batch_size=32"])
    assert run.metrics["val/loss"] == pytest.approx(math.log(1 + 7 * math.exp(-10)), abs=2e-6)


@engines
@pytest.mark.parametrize("rows", [33, 34])
def test_batch_norm_sees_only_the_rows_of_a_short_last_batch(engine, rows):
    model = ["model.hidden=[3]", "model.batch_norm=true", "optimizer={name:sgd,lr:0.1}", "trainer.epochs=1"]
    run = mlrun.train(None, [*settings(engine, x=X[:rows], y=Y[:rows]), *model, "trainer.batch_size=32"])
    layers = torch.nn.Linear(4, 3, bias=False), torch.nn.BatchNorm1d(3), torch.nn.ReLU(), torch.nn.Linear(3, 3)
    reference = torch.nn.Sequential(*layers)

    def weights(which):
        return {name.removeprefix("model/head."): torch.tensor(a) for name, a in saved(run.dir, which).items()}

    reference.load_state_dict(weights("step-000000000"), strict=False)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for x, y in zip(torch.tensor(X[:rows]).split(32), torch.tensor(Y[:rows]).split(32), strict=True):
        optimizer.zero_grad()
        functional.cross_entropy(reference.train(len(x) > 1)(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(weights("last"), {name: reference.state_dict()[name] for name in weights("last")})


@pytest.mark.parametrize("engine", ["numpy", "torch"])
def test_stacked_trials_are_weighted_as_single_runs_are(engine):
    overrides = [*settings(engine, x=X, y=np.where(W < 0.5, -100, Y), w=W), "dtype=float64", "trainer.epochs=2"]
    overrides += ["loss.class_weights=[1,2,5]", "trainer.batch_size=16", "trainer.microbatch_size=6"]
    done = command("sweep", *overrides, "seed=0,1,2,3", "run_id=stack", "launcher.workers=1")
    assert done.returncode == 0, done.stderr
    assert '"stack"' in Path("runs/stack/t0003/run.json").read_text()
    single = mlrun.train(None, [*overrides, "seed=3"])
    assert history("runs/stack/t0003") == [pytest.approx(each, abs=1e-8) for each in history(single.dir)]
