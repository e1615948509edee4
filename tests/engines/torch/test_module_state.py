"""What a torch module keeps besides its parameters, and what its loaders and scheduler ask for."""

from pathlib import Path

import numpy as np
import pytest
import torch

import mlrun
from engines.torch.runs import start, stopped_at
from support import assert_same_run, history, saved

pytestmark = pytest.mark.usefixtures("user")

COUNTING = ["data._target_=stateful.counting", "trainer.shuffle=false", "engine.accelerator=cpu"]
RANKS = pytest.param(["engine.devices=2"], id="ranks", marks=pytest.mark.long)


def train(model, *overrides):
    return mlrun.train(None, [*COUNTING, f"model._target_=stateful.{model}", "trainer.epochs=1", *overrides])


def test_a_queue_gets_every_microbatchs_entries():
    state = saved(train("Queue", "trainer.batch_size=16", "trainer.microbatch_size=4").dir)
    assert (state["model/queue"].tolist(), state["model/pointer"]) == (list(range(16)), 0)


def test_a_queue_cannot_be_kept_across_ranks(user):
    with pytest.raises(mlrun.InputError, match=r"changes queue as it runs.*engine.devices=1"):
        train("Queue", "engine.devices=2")
    assert not (user / "runs").exists()


@pytest.mark.parametrize(("where", "batches"), [("frozen", 0), ("trainable", 1), ("whole", 1)])
def test_only_a_frozen_part_stays_in_eval_mode(where, batches):
    assert saved(train("Dropping", f"model.where={where}").dir)["model/body.1.num_batches_tracked"] == batches


def test_a_last_row_trains_on_batch_norms_running_statistics():
    run = train("Normed", "data.rows=17", "trainer.batch_size=16", "trainer.checkpoint_every_steps=1")
    before, after = saved(run.dir, "step-000000001"), saved(run.dir)
    np.testing.assert_allclose(after["model/0.running_mean"], 0.75)
    assert (after["model/0.weight"] != before["model/0.weight"]).all()


@pytest.mark.parametrize("more", [[], RANKS])
def test_plain_attributes_resume(more):
    overrides = [*COUNTING, "model._target_=stateful.Annealed", "trainer.batch_size=3", "trainer.epochs=3", *more]
    overrides.append("trainer.log_every_steps=1")
    assert_same_run(mlrun.resume(stopped_at(10, None, overrides)).dir, mlrun.train(None, overrides).dir)


def test_the_rehearsal_leaves_no_trace_in_attributes_and_predictions_use_them():
    run = train("Annealed", "optimizer.lr=0", "trainer.batch_size=16")
    state, x = saved(run.dir), np.ones((1, 4), np.float32)
    expected = (x / 16 @ state["model/weight"].T + state["model/bias"]) * 0.16 + np.arange(3) * 2 / 100
    np.testing.assert_allclose(mlrun.load(run).outputs(x), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("signal_at", "more"),
    [
        (2, []),
        (10, ["trainer.validate_every_epochs=2"]),
        (10, ["optimizer._target_=torch.optim.Adam"]),
        (2, ["optimizer._target_=torch.optim.Adam", "trainer.validate_every_steps=3"]),
        (2, ["engine.callbacks=[{_target_:nets.Counter}]"]),
        pytest.param(2, ["engine.devices=2"], marks=pytest.mark.long),
    ],
)
def test_a_signal_ends_a_validation_or_the_test_within_a_batch(signal_at, more):
    overrides = [*COUNTING, f"model={{_target_:stateful.Annealed,signal_at:{signal_at}}}", "trainer.batch_size=2"]
    overrides += ["trainer.epochs=2", *more]
    Path("armed").touch()
    run = start(None, overrides)
    assert run.status == "interrupted", run.error
    assert len(Path("scored").read_text()) == signal_at * (1 + ("engine.devices=2" in more))
    assert_same_run(mlrun.resume(run).dir, mlrun.train(None, overrides).dir)


def test_a_datamodules_order_short_batch_and_collate_functions_are_honoured():
    overrides = ["data._target_=stateful.Ordered", "model._target_=stateful.Queue", "trainer.epochs=1"]
    run = mlrun.train(None, overrides)
    state = saved(run.dir)
    assert (run.step, state["model/queue"].tolist()) == (3, [*range(12), -1, -1, -1, -1])
    assert run.metrics["val/loss"] == pytest.approx(-torch.tensor(state["model/bias"]).log_softmax(0)[0].item())
    shuffled = saved(mlrun.train(None, [*overrides, "trainer.shuffle=true", "trainer.drop_last=false"]).dir)
    assert sorted(shuffled["model/queue"][:14]) == list(range(14)) != shuffled["model/queue"][:14].tolist()
    drawn = saved(mlrun.train(None, [*overrides, "data.replacement=true"]).dir)["model/queue"][:12].tolist()
    assert len(set(drawn)) < len(drawn)


def test_the_same_command_continues_a_run_with_its_loaders_settings():
    overrides = ["data._target_=stateful.Ordered", "model._target_=stateful.Normed", "trainer.log_every_steps=1"]
    stopped_at(4, None, [*overrides, "run_id=mine"])
    assert_same_run(mlrun.train(None, [*overrides, "run_id=mine"]).dir, mlrun.train(None, overrides).dir)


def test_a_transformers_schedule_counts_steps():
    wsd = "{_target_:transformers.get_wsd_schedule,num_warmup_steps:4,num_decay_steps:2,num_training_steps:8}"
    run = train("Normed", f"scheduler={wsd}", "optimizer.lr=1", "trainer.batch_size=2", "trainer.log_every_steps=1")
    assert [each["lr"] for each in history(run.dir, "train")] == pytest.approx([0, 0.25, 0.5, 0.75, 1, 1, 1, 0.5])


@pytest.mark.parametrize(
    "scheduler",
    [
        "CosineAnnealingLR,T_max:8",
        "MultiStepLR,milestones:[4,6]",
        "LambdaLR,lr_lambda:{_target_:math.sqrt,_partial_:true}",
    ],
)
def test_a_scheduler_that_may_count_either_is_asked(scheduler):
    scheduler = f"scheduler={{_target_:torch.optim.lr_scheduler.{scheduler}}}"
    with pytest.raises(mlrun.InputError, match=r"scheduler\.interval must say"):
        train("Normed", scheduler)
    assert train("Normed", scheduler, "scheduler.interval=step").status == "completed"
