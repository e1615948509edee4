"""What callbacks log and keep, in the tiers whose model is no LightningModule."""

import pytest
import pytorch_lightning as pl

import mlrun
from mlrun.config.user_code import importing_from
from support import assert_same_run, history
from torch_engine.runs import start, stopped_at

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
