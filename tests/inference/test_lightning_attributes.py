"""predict and eval give a LightningModule back what it kept outside its state_dict."""

import numpy as np
import pytest
from sklearn.metrics import log_loss

import mlrun
from support import saved

MODULE = """import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

class Warming(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.head, self.seen, self.temperature = torch.nn.Linear(4, 2), 0, 1.0
        self.register_buffer("centre", torch.zeros(4), persistent=False)
    def forward(self, x):
        return self.head(x - self.centre) * self.seen / self.temperature
    def training_step(self, batch):
        self.seen += 1
        self.centre += 0.25
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
    def validation_step(self, batch):
        self.log("seen", float(self.seen))
    def test_step(self, batch):
        self.log("loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))
    def on_train_end(self):
        self.temperature = 4.0
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def train_dataloader(self):
        return DataLoader(list(zip(torch.eye(4), [0, 1, 1, 0])), 2)
    val_dataloader = test_dataloader = train_dataloader
"""
X, Y = np.eye(4, dtype=np.float32), [0, 1, 1, 0]


@pytest.mark.filterwarnings("ignore")
def test_each_checkpoint_has_the_attributes_of_its_step_and_those_set_at_the_end(project, cli):
    (project / "warming.py").write_text(MODULE)
    first_is_best = ["trainer.monitor=seen", "trainer.mode=min"]
    run = mlrun.train(None, ["model._target_=warming.Warming", "trainer.epochs=3", *first_is_best])
    for which, step in (("last", 6), ("best", 2)):
        weights = saved(run.dir, which)
        logits = ((X - 0.25 * step) @ weights["model/head.weight"].T + weights["model/head.bias"]) * step / 4
        np.testing.assert_allclose(mlrun.load(run, which).outputs(X), logits, rtol=1e-5)
        scores = cli("eval", run.id, "--checkpoint", which, "--json")["metrics"]
        assert scores["val/seen"] == step
        assert scores["test/loss"] == pytest.approx(
            log_loss(Y, 1 / (1 + np.exp(logits[:, 0] - logits[:, 1]))), rel=1e-5
        )
    assert scores["test/loss"] == run.metrics["test/loss"]
