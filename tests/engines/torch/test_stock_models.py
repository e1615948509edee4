"""Architectures from transformers and timm, against a plain torch loop over whole batches."""

import json
import math
import shutil

import pytest
import torch

import mlrun
from engines.torch.test_plain_torch import weights_of
from engines.torch.user_code import stock
from support import command, history

pytestmark = pytest.mark.usefixtures("user")

COMMON = [
    *("trainer.batch_size=8", "trainer.shuffle=false", "trainer.log_every_steps=1", "trainer.epochs=2"),
    *("trainer.keep_checkpoints=9", "scheduler=constant", "engine.accelerator=cpu"),
]
TEXT = [*COMMON, "data._target_=stock.texts", "model._target_=stock.text_model", "loss=model", "metrics=[perplexity]"]
SGD = "optimizer={name:sgd,lr:0.1,momentum:0.9,weight_decay:0.01}"


def plain_loop(model, optimizer, loss, batches, val):
    """The loss of each step, and then of the validation rows."""
    losses = []
    for batch in batches * 2:
        optimizer.zero_grad()
        value = loss(model.train(), batch)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    with torch.no_grad():
        return [*losses, loss(model.eval(), val).item()]


def text_losses(model, optimizer):
    train, val, pad = stock.texts().values()
    return plain_loop(
        model, optimizer, lambda model, batch: model(**batch).loss, [pad(train[:8]), pad(train[8:])], pad(val)
    )


def logged(folder):
    return [*(each["loss"] for each in history(folder, "train")), history(folder, "val")[-1]["loss"]]


def assert_same_weights(run, model, tolerance):
    ours = weights_of(run)
    torch.testing.assert_close(ours, {name: model.state_dict()[name] for name in ours}, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "microbatch", [pytest.param(1, marks=pytest.mark.long), 3, pytest.param(8, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("kind", stock.TEXT_MODELS)
def test_transformers(kind, microbatch):
    run = mlrun.train(None, [*TEXT, SGD, f"model.kind={kind}", f"trainer.microbatch_size={microbatch}"])
    model = stock.text_model(kind)
    model.load_state_dict(weights_of(run, "step-000000000"), strict=False)
    expected = text_losses(model, torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01))
    assert logged(run.dir) == pytest.approx(expected, abs=1e-5)
    assert run.metrics["val/perplexity"] == pytest.approx(math.exp(expected[-1]), rel=1e-5)
    assert_same_weights(run, model, 1e-5)


@pytest.mark.parametrize("kind", stock.IMAGE_MODELS)
def test_timm(kind):
    whole = kind in ("test_resnet", "test_efficientnet")  # their BatchNorm sees one microbatch
    overrides = [
        "data._target_=stock.images",
        "model._target_=stock.image_model",
        f"model.kind={kind}",
        "dtype=float64",
    ]
    loss = "loss={_target_:torch.nn.CrossEntropyLoss,weight:{_target_:torch.tensor,data:[1.0,2.0,7.0]}}"
    run = mlrun.train(None, [*COMMON, *overrides, SGD, loss, f"trainer.microbatch_size={8 if whole else 3}"])
    model, ((x, y), val) = stock.image_model(kind).double(), stock.images().values()
    model.load_state_dict(weights_of(run, "step-000000000"))
    criterion = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2, 7]).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01)
    batches = list(zip(x.split(8), y.split(8), strict=True))
    expected = plain_loop(
        model, optimizer, lambda model, batch: criterion(model(batch[0].double()), batch[1]), batches, val
    )
    assert logged(run.dir) == pytest.approx(expected, abs=1e-8)
    assert_same_weights(run, model, 1e-8)


@pytest.mark.long
def test_distilgpt2_through_the_command():
    model = stock.text_model("distilgpt2")
    expected = text_losses(model, torch.optim.AdamW(model.parameters(), 5e-5))
    overrides = [
        *TEXT,
        "model.kind=distilgpt2",
        "optimizer={name:adamw,lr:5e-5}",
        "trainer.keep_checkpoints=1",
        "--json",
    ]
    for cut in (*(f"trainer.microbatch_size={size}" for size in (1, 2, 8)), "engine.devices=2"):
        done = command("train", *overrides, cut, "run_id=tuned")
        assert done.returncode == 0, done.stderr
        found = logged(folder := json.loads(done.stdout)["dir"])
        print(cut, max(abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True)), found)
        assert found == pytest.approx(expected, abs=1e-4)
        shutil.rmtree(folder)
