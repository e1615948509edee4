"""Lightning's own callbacks and Trainer arguments: a run, broken or not, ends where a stock Trainer does."""

import os

import numpy as np
import pytest
import pytorch_lightning as pl
import yaml

import mlrun
from engines.torch.runs import stopped_at
from mlrun.config.user_code import importing_from
from support import assert_same_run, history, saved

pytestmark = [pytest.mark.usefixtures("user"), pytest.mark.filterwarnings("ignore")]

CASES = {
    "plain": ("Module", {}, {}),
    "averaging": ("Stepped", {"EMAWeightAveraging": {"decay": 0.9}}, {}),
    "accumulation": ("Accumulating", {}, {}),
    "finetuning": ("Stepped", {"BackboneFinetuning": {"unfreeze_backbone_at_epoch": 1}}, {}),
    "early": ("Stepped", {"EarlyStopping": {"monitor": "val_lowest", "patience": 2}}, {}),
    "limited": ("Module", {}, {"limit_train_batches": 4, "accumulate_grad_batches": 3}),
    "overfit": ("Module", {}, {"overfit_batches": 3}),
    "reloaded": ("Curriculum", {}, {"reload_dataloaders_every_n_epochs": 1}),
    "seldom_reloaded": ("Curriculum", {}, {"reload_dataloaders_every_n_epochs": 2}),
}
QUICK = [("plain", (5,)), ("accumulation", (3,)), ("seldom_reloaded", (7,))]


@pytest.mark.parametrize(
    ("case", "stops"), [*QUICK, *(pytest.param(case, (3, 5, 7), marks=pytest.mark.long) for case in CASES)]
)
def test_a_run_ends_where_a_stock_trainer_does(user, case, stops):
    kind, callbacks, arguments = CASES[case]
    named = {name: {"_target_": f"pytorch_lightning.callbacks.{name}", **keys} for name, keys in callbacks.items()}
    config = {"model": {"_target_": f"habits.{kind}"}, "trainer": {"epochs": 4, "log_every_steps": 1}}
    (user / "c.yaml").write_text(yaml.dump(config | {"engine": {"callbacks": named, "trainer_args": arguments}}))
    with importing_from([user]):
        import habits

        model, made = getattr(habits, kind)(), [getattr(pl.callbacks, name)(**callbacks[name]) for name in callbacks]
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        stock = pl.Trainer(max_epochs=4, callbacks=made, **quiet, **arguments)
        stock.fit(model)
    whole = mlrun.train("c.yaml")
    for run in (whole, *(mlrun.resume(stopped_at(step, "c.yaml")) for step in stops)):
        assert (run.status, run.step) == ("completed", stock.global_step)
        for name, tensor in model.state_dict().items():
            np.testing.assert_array_equal(saved(run.dir)[f"model/{name}"], tensor, err_msg=name)
        assert_same_run(run.dir, whole.dir)


def test_a_run_with_a_model_checkpoint_can_be_moved_and_ends_in_the_same_bytes(user):
    keeper = {
        "_target_": "pytorch_lightning.callbacks.ModelCheckpoint",
        "dirpath": "${run:dir}/mine",
        "monitor": "mean",
    }
    config = {"model": {"_target_": "habits.Module"}, "trainer": {"epochs": 3, "log_every_steps": 1}}
    (user / "c.yaml").write_text(yaml.dump(config | {"engine": {"callbacks": [keeper]}}))
    whole, moved = mlrun.train("c.yaml"), stopped_at(7, "c.yaml").dir.rename(user / "runs/moved")
    assert_same_run(mlrun.resume(moved).dir, whole.dir)
    assert os.listdir(moved / "mine") == os.listdir(whole.dir / "mine") == ["epoch=2-step=15.ckpt"]


def test_a_callback_whose_weights_would_be_lost_is_refused(user):
    (user / "c.yaml").write_text("model: {_target_: habits.Stepped}")
    callback = "{_target_: pytorch_lightning.callbacks.StochasticWeightAveraging, swa_lrs: 0.1}"
    with pytest.raises(mlrun.InputError, match=r"^StochasticWeightAveraging.*Use Lightning's WeightAveraging"):
        mlrun.train("c.yaml", [f"engine.callbacks=[{callback}]"])


def test_tensorboard_is_needed_only_by_a_module_that_writes_to_it(user):
    (user / "c.yaml").write_text("model: {_target_: habits.Module}\ntrainer: {epochs: 1}")
    assert not list(mlrun.train("c.yaml").dir.rglob("events.*"))
    assert list(mlrun.train("c.yaml", ["model.draws=true"]).dir.glob("lightning/events.*"))


def test_several_validation_loaders(user):
    (user / "c.yaml").write_text("model: {_target_: habits.Module, val_loaders: 2}\ntrainer: {epochs: 2}")
    run = mlrun.train("c.yaml", ["trainer.monitor=val_loss/dataloader_idx_1"])
    assert run.best["metrics"]["val/loss/dataloader_idx_1"] == min(
        each["loss/dataloader_idx_1"] for each in history(run.dir, "val")
    )
