"""Whole runs against a hand-written torch loop that is given the same weights and batches."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.optim import lr_scheduler, swa_utils

import mlrun
from support import history, saved

STEPS = 24  # 6 epochs of 16, 16, 16 and 2 rows


def train(blobs, *overrides):
    """The run, and a torch model with the weights that it began with."""
    every_step = ["trainer.log_every_steps=1", "trainer.keep_checkpoints=99", "trainer.shuffle=false"]
    run = mlrun.train(None, [*blobs, *every_step, "dtype=float64", "optimizer.lr=0.02", *overrides])
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)).double()
    model.load_state_dict(weights(saved(run.dir, "step-000000000")))
    return run, model


def weights(state, prefix="model/head."):
    return {name.removeprefix(prefix): torch.tensor(a) for name, a in state.items() if name.startswith(prefix)}


def split(name):
    with np.load("blobs.npz") as stored:
        return torch.tensor(stored[f"x_{name}"]), torch.tensor(stored[f"y_{name}"])


def fit(model, optimizer, before_step=None, after_step=None, **loss):
    x, y = split("train")
    rows = []
    for step in range(STEPS):
        batch = slice(step % 4 * 16, step % 4 * 16 + 16)
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(model(x[batch]), y[batch], **loss)
        value.backward()
        rows.append({"loss": value.item(), "lr": optimizer.param_groups[0]["lr"]})
        rows[-1] |= (before_step and before_step()) or {}
        optimizer.step()
        if after_step:
            after_step(step + 1)
    return rows


def assert_matches(run, model, rows):
    torch.testing.assert_close(weights(saved(run.dir)), dict(model.state_dict()), rtol=0, atol=1e-10)
    for ours, theirs in zip(history(run.dir, "train"), rows, strict=True):
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"weight_decay": 0.3}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
    ],
)
@pytest.mark.parametrize("microbatch", [16, 5])
def test_optimizers(blobs, name, options, microbatch):
    settings = [f"optimizer={name.lower()}", *(f"optimizer.{key}={value}" for key, value in options.items())]
    run, model = train(blobs, *settings, "scheduler=constant", f"trainer.microbatch_size={microbatch}")
    assert_matches(run, model, fit(model, getattr(torch.optim, name)(model.parameters(), lr=0.02, **options)))


@pytest.mark.parametrize(
    ("settings", "make", "period"),
    [
        ("{name: step, step_size: 2}", lambda o: lr_scheduler.StepLR(o, 2), 4),
        ("{name: multistep, milestones: [3, 7], interval: step}", lambda o: lr_scheduler.MultiStepLR(o, [3, 7]), 1),
        ("{name: exponential, gamma: 0.7}", lambda o: lr_scheduler.ExponentialLR(o, 0.7), 4),
        ("cosine", lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS), 1),
        ("{name: cosine, interval: epoch}", lambda o: lr_scheduler.CosineAnnealingLR(o, 6), 4),
        ("onecycle", lambda o: lr_scheduler.OneCycleLR(o, 0.02, STEPS), 1),
    ],
)
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_schedules(blobs, name, settings, make, period):
    run, model = train(blobs, f"optimizer={name.lower()}", f"scheduler={settings}")
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.02)
    scheduler = make(optimizer)
    assert_matches(run, model, fit(model, optimizer, after_step=lambda step: step % period or scheduler.step()))


def test_groups_clipping_norms_and_a_weighted_loss(blobs):
    groups = "[{ndim: 1, weight_decay: 0}, {match: 'head.2.*', lr_scale: 0.5}, {match: head.0.bias, frozen: true}]"
    run, model = train(
        blobs,
        *("optimizer=adamw", "optimizer.weight_decay=0.5", f"optimizer.groups={groups}", "scheduler=constant"),
        *("trainer.clip_norm=0.5", "trainer.clip_value=0.1", "trainer.track_grad_norm=1"),
        *("loss.class_weights=[1,2,0.5]", "loss.label_smoothing=0.1"),
    )
    model[0].bias.requires_grad = False
    last = [{"params": model[2].weight, "lr": 0.01}, {"params": model[2].bias, "lr": 0.01, "weight_decay": 0}]
    optimizer = torch.optim.AdamW([{"params": model[0].weight}, *last], lr=0.02, weight_decay=0.5)

    def clip():
        grads = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
        norms = {f"grad_norm/head.{name}": grad.abs().sum().item() for name, grad in grads.items()}
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        return {**norms, "grad_norm": sum(norms.values())}

    weight = torch.tensor([1, 2, 0.5], dtype=torch.float64)
    assert_matches(run, model, fit(model, optimizer, clip, weight=weight, label_smoothing=0.1))


def test_averaged_weights_are_torchs_and_are_what_validation_scores(blobs):
    run, model = train(blobs, "scheduler=constant", "trainer.ema_decay=0.8")
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    assert_matches(run, model, fit(model, optimizer, after_step=lambda step: average.update_parameters(model)))
    torch.testing.assert_close(weights(saved(run.dir), "optimizer/ema/head."), dict(average.module.state_dict()))
    x, y = split("val")
    assert run.metrics["val/loss"] == pytest.approx(torch.nn.functional.cross_entropy(average(x), y).item(), rel=1e-9)


def test_the_test_split_is_scored_once_whole_with_the_best_checkpoint(blobs):
    run, model = train(blobs, "optimizer.lr=0.5", "trainer.microbatch_size=4", "metrics=[accuracy,f1,auroc]")
    assert run.best["step"] < run.step
    assert run.best["metrics"]["val/loss"] == min(each["loss"] for each in history(run.dir, "val"))
    model.load_state_dict(weights(saved(run.dir, "best")))
    x, y = split("test")
    logits = model(x).detach()
    expected = {
        "loss": torch.nn.functional.cross_entropy(logits, y).item(),
        "accuracy": metrics.accuracy_score(y, logits.argmax(1)),
        "f1": metrics.f1_score(y, logits.argmax(1), average="macro"),
        "auroc": metrics.roc_auc_score(y, logits.softmax(1), multi_class="ovr"),
    }
    assert history(run.dir, "test") == [pytest.approx({"step": STEPS, "epoch": 6, "split": "test", **expected})]
