import json
import signal

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import mlrun
from engines.torch.runs import line_of, start, stopped_at
from mlrun.config.schema import load_config
from mlrun.config.user_code import importing_from
from mlrun.experiment.execute import Observer
from mlrun.experiment.start import dry_run
from mlrun.tasks.lightning.logger import filed_as
from support import assert_same_run, history, saved

pytestmark = pytest.mark.usefixtures("user")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("overrides", "module", "trainer"),
    [
        (["trainer.clip_norm=0.3"], {}, {"gradient_clip_val": 0.3}),
        (["model.plateau=true"], {"plateau": True}, {}),
        (["engine.trainer_args.accumulate_grad_batches=2"], {}, {"accumulate_grad_batches": 2}),
    ],
)
def test_a_resumed_run_ends_where_a_stock_trainer_does(user, overrides, module, trainer):
    settings = [*overrides, "data.random=false", "model.dropout=0", "trainer.keep_checkpoints=9"]
    run = mlrun.resume(stopped_at(7, "lightning.yaml", settings))
    with importing_from([user]):
        import lit

        model, initial = lit.Classifier(dropout=0, **module), saved(run.dir, "step-000000000")
        model.load_state_dict({name: torch.tensor(initial[f"model/{name}"]) for name in model.state_dict()})
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        stock = pl.Trainer(max_epochs=3, **quiet, **trainer)
        stock.fit(model, lit.Data(random=False))
    for name, tensor in model.state_dict().items():
        np.testing.assert_array_equal(saved(run.dir)[f"model/{name}"], tensor)
    assert (run.step, run.metrics["val/loss"]) == (stock.global_step, stock.callback_metrics["val_loss"])
    assert json.loads((run.dir / "run.json").read_text())["tier"] == "lightning"


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["data.num_workers=1", "trainer.track_grad_norm=2"],
        ["model.plateau=true", "trainer.validate_every_steps=2"],
        ["trainer.validate_every_epochs=2", "trainer.max_steps=13", "engine.precision=bf16-mixed"],
        ["data=digits", "model.features=64", "data.val_fraction=0.95", "trainer.batch_size=16", "dtype=float64"],
    ],
)
@pytest.mark.parametrize("stops", [(12,), pytest.param((3, 5), marks=pytest.mark.long)])
def test_shuffling_augmentation_and_dropout_resume_to_the_same_bytes(user, overrides, stops):
    (user / "nets.py").write_text((user / "nets.py").read_text().replace("nn.Linear(8, 3)", "nn.Linear(8, 10)"))
    overrides = [*overrides, "trainer.max_val_batches=2"]
    whole = mlrun.train("lightning.yaml", overrides)
    assert history(whole.dir, "val")[-1]["step"] == whole.step
    for step in stops:
        assert_same_run(mlrun.resume(stopped_at(step, "lightning.yaml", overrides)).dir, whole.dir)


def test_the_other_lightning_package_works_and_mixing_them_is_refused(user):
    source = (user / "lit.py").read_text()
    (user / "other.py").write_text(source.replace("import pytorch_lightning as pl", "import lightning.pytorch as pl"))
    other = ["model._target_=other.classifier", "data._target_=other.Data"]
    resumed = mlrun.resume(stopped_at(4, "lightning.yaml", other))
    assert history(resumed.dir) == history(mlrun.train("lightning.yaml").dir)
    with pytest.raises(mlrun.InputError, match="Import them from the same package"):
        mlrun.train("lightning.yaml", other[:1])


@pytest.mark.parametrize(
    ("monitor", "mode", "step"),
    [("quiet/epoch", "min", 5), ("val/quiet/epoch", "max", 15), ("train_loss", "null", None)],
)
def test_any_logged_name_can_be_monitored(monitor, mode, step):
    run = mlrun.train("lightning.yaml", [f"trainer.monitor={monitor}", f"trainer.mode={mode}"])
    at_validations = [each for each in history(run.dir, "train") if each["step"] % 5 == 0]
    assert run.best["step"] == (step or min(at_validations, key=lambda each: each["loss"])["step"])


def test_the_test_split_is_scored_by_the_best_checkpoint():
    first_is_best = ["trainer.monitor=quiet/epoch", "trainer.mode=min", "model.plateau=true"]
    short = mlrun.train("lightning.yaml", [*first_is_best, "trainer.epochs=1"])
    patient = mlrun.train("lightning.yaml", [*first_is_best, "trainer.epochs=9", "trainer.early_stop_patience=2"])
    assert patient.step == 15 and patient.metrics["test/loss"] == short.metrics["test/loss"]
    assert_same_run(mlrun.resume(short, ["trainer.epochs=3"]).dir, patient.dir)


def test_stock_callbacks_work(user):
    (user / "c.yaml").write_text(
        (user / "lightning.yaml").read_text()
        + """
engine:
  callbacks:
    stop: {_target_: pytorch_lightning.callbacks.EarlyStopping, monitor: quiet/epoch, patience: 2}
    rate: {_target_: pytorch_lightning.callbacks.LearningRateMonitor}
    keep: {_target_: pytorch_lightning.callbacks.ModelCheckpoint, dirpath: "${run:dir}/mine"}
"""
    )
    run = mlrun.resume(stopped_at(12, "c.yaml", ["trainer.epochs=9"]))
    assert (run.status, run.step) == ("completed", 15) and "train/lr-Adam" in run.metrics
    assert [torch.load(path)["global_step"] for path in (run.dir / "mine").iterdir()] == [15]


def test_manual_optimization_over_an_endless_loader(user):
    (user / "c.yaml").write_text("model: {_target_: lit.TwoOptimizers}\ntrainer: {log_every_steps: 1}")
    with pytest.raises(mlrun.InputError, match=r"trainer\.max_steps is needed"):
        mlrun.train("c.yaml")
    run = mlrun.resume(stopped_at(9, "c.yaml", ["trainer.max_steps=40"]))
    assert [each["step"] for each in history(run.dir)] == list(range(1, 41)) and run.metrics["train/second"] < 0.05


def test_sigterm_saves_and_is_not_success(user):
    (user / "armed").touch()
    run = start("lightning.yaml", ["model.fault=term", "data.num_workers=2"])
    assert (run.status, run.step, run.record.signal) == ("interrupted", 8, signal.SIGTERM)


def test_faults_are_explained_and_leave_a_finite_checkpoint(user):
    (user / "armed").touch()
    for fault, message in (("diverges", "not finite at step 8"), ("raises", line_of("lit.py", "planted"))):
        run = start("lightning.yaml", [f"model.fault={fault}"])
        assert (run.status, run.step) == ("failed", 5) and message in run.error
        assert all(np.isfinite(array).all() for array in saved(run.dir).values())


def test_init_from_and_a_dry_run(user):
    first = mlrun.train("lightning.yaml")
    second = mlrun.train("lightning.yaml", [f"trainer.init_from={first.dir}", "model.lr=0"])
    np.testing.assert_array_equal(
        saved(second.dir)["model/net.0.weight"], saved(first.dir, "best")["model/net.0.weight"]
    )
    report = dry_run(load_config("lightning.yaml")[0], [user], Observer())
    assert report["metrics"]["train/loss"] == history(first.dir)[0]["loss"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=0.1", "configure_optimizers"),
        ("scheduler=constant", "configure_optimizers"),
        ("loss=mse", "training_step"),
        ("metrics=[f1]", "validation_step"),
        ("trainer.batch_size=4", "your own loaders"),
        ("trainer.microbatch_size=4", "accumulate_grad_batches"),
        ("trainer.ema_decay=0.9", "WeightAveraging"),
        ("trainer.monitor=val_los", "Did you mean 'val_loss'"),
        ("trainer.monitor=hits", "trainer.mode must say"),
        ("engine.trainer_args.limit_trian_batches=1", "Did you mean 'limit_train_batches'"),
        ("engine=numpy", "Use engine=torch"),
        ("model.features=5", r"(?s)first step.*lit\.py, line"),
    ],
)
def test_settings_that_the_module_would_override_are_refused(user, override, message):
    with pytest.raises(mlrun.InputError, match=message):
        mlrun.train("lightning.yaml", [override])
    assert not (user / "runs").exists()


@pytest.mark.parametrize(
    ("name", "stage", "filed"),
    [
        ("val_loss", "val", "val/loss"),
        ("validation/acc", "val", "val/acc"),
        ("loss", "train", "train/loss"),
        ("value", "val", "val/value"),
        ("test_acc", "val", "val/test_acc"),
        ("time", "train", "train/time_logged"),
    ],
)
def test_logged_names_are_filed_by_split(name, stage, filed):
    assert "/".join(filed_as(name, stage)) == filed


def test_a_file_cannot_set_an_optimizer_either_unless_it_is_a_printed_config(user):
    text = (user / "lightning.yaml").read_text()
    (user / "c.yaml").write_text(text + "optimizer: {name: adam, lr: 1e-3}")
    with pytest.raises(mlrun.InputError, match="optimizer is set, but a LightningModule"):
        mlrun.train("c.yaml")
    (user / "c.yaml").write_text(load_config("lightning.yaml", ["trainer.max_steps=1"])[0].to_yaml())
    assert mlrun.train("c.yaml").status == "completed"


def test_a_shuffle_that_the_users_loaders_ignore_is_announced(user, caplog):
    mlrun.train("lightning.yaml", ["trainer.max_steps=1"])
    assert "trainer.shuffle" not in caplog.text
    mlrun.train("lightning.yaml", ["trainer.max_steps=1", "trainer.shuffle=true"])
    assert "trainer.shuffle does nothing" in caplog.text
