"""What callbacks log and keep, in the tiers whose model is no LightningModule."""

import pytest
import pytorch_lightning as pl
import torch

import mlrun
from engines.torch.runs import start, stopped_at
from mlrun.config.user_code import importing_from
from support import assert_same_run, history

pytestmark = [pytest.mark.usefixtures("user"), pytest.mark.filterwarnings("ignore")]

NAMES = {"started", "stepped", "mean", "both_step", "both_epoch", "most", "hidden", "shown", "twice"}
NAMES |= {"rows", "rows_step", "rows_epoch"}
BOTH = "engine.callbacks=[{_target_:restless.Logging},{_target_:restless.Swapping}]"


def series(records):
    return {name: [record[name] for record in records if name in record] for name in NAMES}


class Collecting(pl.loggers.Logger):
    name, version = "", ""

    def __init__(self):
        super().__init__()
        self.records = []

    def log_metrics(self, metrics, step=None):
        self.records.append(dict(metrics))

    def log_hyperparams(self, *arguments):
        pass


@pytest.mark.parametrize("tier", ["portable", "torch"])
def test_a_callback_logs_what_it_does_under_a_stock_trainer(user, tier):
    with importing_from([user]):
        import lit
        import restless

        data, logger = lit.Data(), Collecting()
        data.setup("fit")
        validation = restless.DataLoader(data.val_dataloader().dataset, 16)
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        options = {"max_steps": 13, "log_every_n_steps": 1, "num_sanity_val_steps": 0, "accelerator": "cpu"}
        stock = pl.Trainer(logger=logger, callbacks=[restless.Logging()], **quiet, **options)
        stock.fit(lit.Classifier(), data.train_dataloader(), validation)
    overrides = ["engine.callbacks=[{_target_:restless.Logging}]", "trainer.max_steps=13"]
    ours, theirs = series(history(mlrun.resume(stopped_at(7, f"{tier}.yaml", overrides)).dir)), series(logger.records)
    assert theirs["both_epoch"] == [2, 2, 1]
    for name in ("rows_step", "rows_epoch"):  # mlrun also validates a run's last step
        ours[name].pop()
    assert ours == {name: pytest.approx(values) for name, values in theirs.items()}


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.long)])
def test_callbacks_resume_from_a_step_an_epoch_and_a_cut_validation(user, devices):
    overrides = [BOTH, "trainer.microbatch_size=2", "model.norm=false", f"engine.devices={devices}"]
    whole = mlrun.train("torch.yaml", overrides)
    assert whole.step == 10
    for step in (5, 7):
        assert_same_run(mlrun.resume(stopped_at(step, "torch.yaml", overrides)).dir, whole.dir)
    for step in (5, 10):
        (user / "signal").write_text(f"val {step} 0 0")
        cut = start("torch.yaml", overrides)
        assert (cut.status, cut.step) == ("interrupted", step)
        assert step not in [record["step"] for record in history(cut.dir, "val")]
        assert_same_run(mlrun.resume(cut).dir, whole.dir)


class Listing(pl.Callback):
    """Lists the hooks that it gets, with what the Trainer says in each."""

    calls = []  # noqa: RUF012
    HOOKS = ("setup", "teardown", "on_fit_", "on_train_", "on_validation_", "on_after_backward", "on_before_optimizer")

    def __getattribute__(self, name):
        if not name.startswith(Listing.HOOKS):
            return super().__getattribute__(name)

        def note(trainer, module, *arguments, **options):
            index = arguments[-1] if "batch" in name else None
            Listing.calls.append((name, trainer.global_step, trainer.current_epoch, trainer.validating, index))

        return note


def test_callbacks_get_the_hooks_of_a_stock_trainer_in_its_order(user):
    with importing_from([user]):
        import lit

        data = lit.Data()
        data.setup("fit")
        validation = torch.utils.data.DataLoader(data.val_dataloader().dataset, 16)
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
        stock = pl.Trainer(callbacks=[Listing()], max_epochs=2, num_sanity_val_steps=0, accelerator="cpu", **quiet)
        stock.fit(lit.Classifier(), data.train_dataloader(), validation)
    theirs, Listing.calls = Listing.calls, []
    mlrun.train("torch.yaml", [f"engine.callbacks=[{{_target_:{__name__}.Listing}}]", "trainer.epochs=2"])
    assert Listing.calls == theirs and len(theirs) > 50


def test_a_stop_that_waits_for_a_validation_outlasts_a_resume():
    overrides = ["engine.callbacks=[{_target_:nets.Counter,stop_after:7}]"]
    assert_same_run(mlrun.resume(stopped_at(7, "torch.yaml", overrides)).dir, mlrun.train("torch.yaml", overrides).dir)


@pytest.mark.parametrize("profiler", ["SimpleProfiler", pytest.param("PyTorchProfiler", marks=pytest.mark.long)])
def test_a_profiler_sees_the_steps(profiler):
    made = f"{{_target_:pytorch_lightning.profilers.{profiler},filename:report}}"
    run = mlrun.train("torch.yaml", [f"engine.trainer_args={{profiler:{made},enable_model_summary:true}}"])
    assert "training_step" in (run.dir / "lightning/fit-report.txt").read_text()


def test_anomaly_detection_names_the_backward_pass(user):
    (user / "armed").touch()
    faults = ["model._target_=nets.Failing", "model.how=diverges"]
    run = start("torch.yaml", [*faults, "engine.trainer_args={detect_anomaly:true,deterministic:true}"])
    assert "returned nan values" in run.error
    assert not torch.is_anomaly_enabled() and not torch.are_deterministic_algorithms_enabled()


def test_a_resume_within_an_epoch_goes_on_with_the_batch_index():
    run = stopped_at(7, "torch.yaml", [f"engine.callbacks=[{{_target_:{__name__}.Listing}}]", "trainer.epochs=2"])
    Listing.calls = []
    mlrun.resume(run)
    assert [call[1:] for call in Listing.calls if call[0] == "on_train_batch_start"] == [
        (step, 1, False, step - 5) for step in (7, 8, 9)
    ]
