"""A torch module gets the losses and weights of a plain torch loop over whole batches, however they are cut."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mlrun
from engines.torch.runs import stopped_at
from engines.torch.user_code import plain
from mlrun.engines.torch.arrays import to_torch
from mlrun.runs.checkpoint import read_checkpoint
from support import assert_same_run, history

pytestmark = pytest.mark.usefixtures("user")

BATCH, STEPS = 8, 9
COMMON = [
    *("data._target_=plain.data", "model._target_=plain.Tagger", "dtype=float64", "scheduler=constant"),
    *(f"trainer.batch_size={BATCH}", "trainer.epochs=3", "trainer.shuffle=false", "trainer.log_every_steps=1"),
    *("trainer.keep_checkpoints=9", "engine.accelerator=cpu"),
]
# mlrun's settings, and the loss of a whole batch.
LOSSES = {
    "built-in": (["loss=cross_entropy"], plain.mean),
    "built-in weighted": ([f"loss.class_weights={plain.WEIGHTS}", "loss.label_smoothing=0.1"], plain.weighted),
    "per token": (["loss._target_=plain.per_token"], plain.mean),
    "stated": (["loss._target_=plain.stated"], lambda logits, y: plain.stated(logits, y)["loss"]),
    **{name: ([f"loss._target_=plain.{name}"], getattr(plain, name)) for name in ("clamped", "reciprocal", "not_nan")},
    **{
        f"{name} {where}": (overrides, getattr(plain, name))
        for name in ("weighted", "shifted", "masked", "selected")
        for where, overrides in {
            "apart": [f"loss._target_=plain.{name}"],
            "within": ["loss=model", f"model.loss={name}"],
        }.items()
    },
}
OPTIMIZERS = {
    "{name:adam,lr:0.03}": lambda each: torch.optim.Adam(each, 0.03),
    "{name:adamw,lr:0.03,weight_decay:0.5}": lambda each: torch.optim.AdamW(each, 0.03, weight_decay=0.5),
    "{name:sgd,lr:0.03,momentum:0.9,dampening:0.4}": lambda each: torch.optim.SGD(each, 0.03, 0.9, 0.4),
    "{name:rmsprop,lr:0.01,weight_decay:0.1}": lambda each: torch.optim.RMSprop(each, 0.01, weight_decay=0.1),
    "{_target_:torch.optim.NAdam,lr:0.03,weight_decay:0.1}": lambda each: torch.optim.NAdam(
        each, 0.03, weight_decay=0.1
    ),
}


def weights_of(run, which="last"):
    arrays = read_checkpoint(run.dir / "checkpoints" / f"{which}.safetensors").arrays
    return {name.removeprefix("model/"): to_torch(each) for name, each in arrays.items() if name.startswith("model/")}


def assert_as_plain_loop(run, model, loss, make_optimizer, clip=None):
    model.load_state_dict(weights_of(run, "step-000000000"), assign=True)
    optimizer, losses = make_optimizer([each for each in model.parameters() if each.requires_grad]), []
    (x, y), (val_x, val_y) = plain.data().values()
    for inputs, labels in itertools.islice(itertools.cycle(zip(x.split(BATCH), y.split(BATCH), strict=True)), STEPS):
        optimizer.zero_grad()
        losses.append(loss(model(inputs), labels))
        losses[-1].backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    assert [each["loss"] for each in history(run.dir, "train")] == pytest.approx([each.item() for each in losses], 1e-9)
    torch.testing.assert_close(weights_of(run), dict(model.state_dict()), rtol=0, atol=1e-8)
    assert run.metrics["val/loss"] == pytest.approx(loss(model.eval()(val_x), val_y).item(), rel=1e-9)


def check(blocks, loss, optimizer, microbatch, clip, more=()):
    overrides = [f"model.blocks=[{','.join(blocks)}]", f"optimizer={optimizer}", f"trainer.clip_norm={clip or 'null'}"]
    run = mlrun.train(None, [*COMMON, *overrides, *LOSSES[loss][0], f"trainer.microbatch_size={microbatch}", *more])
    assert_as_plain_loop(run, plain.Tagger(blocks), LOSSES[loss][1], OPTIMIZERS[optimizer], clip)


CASES = {
    "blocks": st.lists(st.sampled_from(list(plain.BLOCKS)), max_size=4),
    "loss": st.sampled_from(list(LOSSES)),
    "optimizer": st.sampled_from(list(OPTIMIZERS)),
    "microbatch": st.integers(1, BATCH),
    "clip": st.sampled_from([None, 0.3]),
}


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(**CASES)
def test_generated_models(blocks, loss, optimizer, microbatch, clip):
    check(blocks, loss, optimizer, microbatch, clip)


@pytest.mark.long
@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(**CASES)
def test_many_generated_models(blocks, loss, optimizer, microbatch, clip):
    check(blocks, loss, optimizer, microbatch, clip)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_in_microbatches_of_which_one_has_no_label(loss):
    check(["Recurrent"], loss, "{name:adam,lr:0.03}", 2, None)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_parameters_that_some_steps_leave_unused(optimizer):
    check(["Experts", "Rotary", "Frozen"], "built-in", optimizer, 3, None)
    check(["Experts"], "built-in", optimizer, 8, None)


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_parameter_that_only_a_microbatch_with_no_label_uses_has_a_gradient_of_zero(devices):
    """Row 7 has no odd label, and is its batch's only row for the first expert. With no gradient, it is not decayed."""
    check(["Experts"], "stated", "{name:adamw,lr:0.03,weight_decay:0.5}", 1, None, [f"engine.devices={devices}"])


def test_a_microbatch_with_no_label_puts_no_nan_in_a_sparse_gradient():
    overrides = ["optimizer={_target_:torch.optim.Adagrad,lr:0.1}", "loss._target_=plain.masked", "model.sparse=true"]
    run = mlrun.train(None, [*COMMON, *overrides, "trainer.microbatch_size=2"])
    assert_as_plain_loop(run, plain.Tagger(sparse=True), plain.masked, lambda each: torch.optim.Adagrad(each, 0.1))


@pytest.mark.long
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_two_ranks(optimizer):
    check(list(plain.BLOCKS), "shifted within", optimizer, 2, 0.3, ["engine.devices=2"])


def test_a_compiled_model_is_counted_too(monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **options: real(model, backend="eager", **options))
    torch.compiler.reset()
    check([], "weighted within", "{name:adam,lr:0.03}", 3, None, ["engine.compile=true"])


@pytest.mark.parametrize("devices", [1, pytest.param(3, marks=pytest.mark.long)])
def test_sparse_gradients_reach_an_optimizer_that_needs_them(devices):
    overrides = ["optimizer={_target_:torch.optim.Adagrad,lr:0.1}", f"engine.devices={devices}"]
    run = mlrun.train(None, [*COMMON, "model.sparse=true", *overrides, "trainer.microbatch_size=2"])
    assert_as_plain_loop(run, plain.Tagger(sparse=True), plain.mean, lambda each: torch.optim.Adagrad(each, 0.1))


@pytest.mark.parametrize("overrides", [[], ["trainer.clip_norm=1", "trainer.ema_decay=0.5"]])
def test_unused_and_complex_parameters_resume_to_the_same_bytes(overrides):
    overrides = [*COMMON, "model.blocks=[Experts,Rotary,Frozen]", "optimizer=adamw", "dtype=float32", *overrides]
    whole = mlrun.train(None, overrides)
    assert_same_run(mlrun.resume(stopped_at(4, None, overrides)).dir, whole.dir)
    weights = weights_of(whole)
    assert (weights["blocks.1.turns"].dtype, weights["blocks.2.table.weight"].dtype) == (
        torch.complex64,
        torch.bfloat16,
    )


def test_predictions_are_the_models_own():
    run = mlrun.train(None, [*COMMON, "model.blocks=[Rotary,Frozen]", "dtype=float32", "trainer.monitor=train/loss"])
    model, x = plain.Tagger(["Rotary", "Frozen"]).eval(), plain.data()["val"][0]
    model.load_state_dict(weights_of(run, "best"))
    np.testing.assert_allclose(mlrun.load(run.dir).outputs(x.numpy()), model(x).detach(), atol=1e-6)


def test_metrics_leave_out_the_padding():
    run = mlrun.train(None, [*COMMON, "metrics=[accuracy,perplexity,f1]", "trainer.microbatch_size=3"])
    model, (x, y) = plain.Tagger(), plain.data()["val"]
    model.load_state_dict(weights_of(run), assign=True)
    assert run.metrics["val/accuracy"] == pytest.approx((model(x).argmax(-1) == y)[y >= 0].double().mean().item())
    assert run.metrics["val/perplexity"] == pytest.approx(np.exp(run.metrics["val/loss"]))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("two_means", "different things"),
        ("hidden_count", "loss_count"),
        ("two_heads", "different things"),
    ],
)
def test_a_loss_that_cannot_be_cut_is_refused_only_where_it_would_be(loss, message):
    overrides = [*COMMON, f"loss._target_=plain.{loss}"]
    with pytest.raises(mlrun.InputError, match=message):
        mlrun.train(None, [*overrides, "trainer.microbatch_size=4"])
    assert mlrun.train(None, overrides).status == "completed"


def test_means_whose_counts_part_ways_later_stop_the_run():
    with pytest.raises(mlrun.RunError, match="adds up means over different things"):
        mlrun.train(None, [*COMMON, "loss._target_=plain.rarely_two", "trainer.microbatch_size=4"])


def test_a_loss_that_looks_across_its_batch_is_said_to(caplog):
    mlrun.train(None, [*COMMON, "loss._target_=plain.root", "trainer.microbatch_size=4"])
    assert "computed on 4 rows at a time" in caplog.text


def test_a_mean_over_tokens_is_not_taken_for_a_sum_where_one_row_adds_little(caplog):
    """The mean of two such rows is near the sum of their own means."""
    Path("uneven.py").write_text(
        "import torch\n"
        "def data():\n"
        "    x, y = torch.tensor([[[3.0, 0]] * 9, [[0, 3.0]] * 9] * 4), torch.zeros(8, 9, dtype=int)\n"
        "    x[:4], y[:4] = x[:4].flip(2), 1\n"
        "    y[::2, 1:] = -100\n"
        "    return {'train': (x, y)}\n"
        "def loss(output, y):\n"
        "    return torch.nn.functional.cross_entropy(output.flatten(0, 1), y.flatten())\n"
    )
    settings = ["data._target_=uneven.data", "loss._target_=uneven.loss", "model._target_=torch.nn.PReLU"]
    mlrun.train(None, [*settings, "trainer.epochs=1", "trainer.batch_size=8", "trainer.microbatch_size=4"])
    assert "The loss" not in caplog.text


def test_freezing_and_unfreezing_as_the_model_runs():
    check(["Thawing"], "built-in", "{name:adam,lr:0.03}", BATCH, None)
    overrides = [*COMMON, "model.blocks=[Thawing]"]
    assert_same_run(mlrun.resume(stopped_at(2, None, overrides)).dir, mlrun.train(None, overrides).dir)
    with pytest.raises(mlrun.RunError, match=r"blocks\.0\.weight has been unfrozen"):
        mlrun.train(None, [*COMMON, "model.blocks=[BuiltFrozen]"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("scheduler={_target_:torch.optim.lr_scheduler.CyclicLR,base_lr:0.1,max_lr:1}", "cycle_momentum acts only"),
        ("optimizer._target_=transformers.Adafactor", r"optimizer\.lr is needed"),
    ],
)
def test_what_mlruns_schedule_cannot_steer_is_refused(override, message):
    with pytest.raises(mlrun.InputError, match=message):
        mlrun.train(None, [*COMMON, override])


def test_an_in_batch_loss_sees_one_microbatch():
    def halves(logits, y):
        parts = zip(logits.split(4), y.split(4), strict=True)
        return sum(plain.contrastive(*part) * len(part[1]) for part in parts) / len(y)

    overrides = ["loss._target_=plain.contrastive", "trainer.microbatch_size=4", "optimizer={name:adam,lr:0.03}"]
    assert_as_plain_loop(
        mlrun.train(None, [*COMMON, *overrides]), plain.Tagger(), halves, OPTIMIZERS["{name:adam,lr:0.03}"]
    )
