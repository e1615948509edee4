import multiprocessing
import os
import subprocess

import pytorch_lightning as pl
import torch
from nets import Net
from rows import Noisy
from torch.utils.data import DataLoader


class Data(pl.LightningDataModule):
    def __init__(self, batch_size=16, random=True, num_workers=0, rows=67):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.train = Noisy(self.hparams.rows, 0, 0.1 * self.hparams.random)

    def train_dataloader(self):
        options = self.hparams
        size = options.batch_size // (self.trainer.world_size if self.trainer else 1)
        return DataLoader(self.train, size, shuffle=options.random, num_workers=options.num_workers)

    def val_dataloader(self):
        return DataLoader(Noisy(5, 1, 0), 2)

    def test_dataloader(self):
        return DataLoader(Noisy(9, 2, 0), 4)


class Classifier(pl.LightningModule):
    def __init__(self, lr=0.01, dropout=0.2, norm=True, plateau=False, features=4, fault=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(dropout, norm, features)

    def forward(self, x):
        return self.net(x.flatten(1))

    def training_step(self, batch, batch_idx):
        loss = torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        if self.global_step == 7 and os.path.exists("armed"):
            if self.hparams.fault == "diverges":
                return loss * torch.nan
            if self.hparams.fault == "term":
                # As Slurm does it: from outside, and to every process.
                everyone = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
                subprocess.run(["sh", "-c", 'kill "$@"; sleep 0.5', "kill", *map(str, everyone)], check=True)
            else:
                raise ArithmeticError("planted")
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("val_loss", torch.nn.functional.cross_entropy(logits, batch[1]))
        self.log("hits", (logits.argmax(1) == batch[1]).double().mean())
        self.log("quiet/epoch", float(self.current_epoch), logger=False)

    def test_step(self, batch, batch_idx):
        self.log("test/loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        if self.hparams.plateau:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "quiet/epoch"}}
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def classifier(**arguments):
    return Classifier(**arguments)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(4), 0


class TwoOptimizers(pl.LightningModule):
    """Manual optimization, with a loader of its own that never ends."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.first, self.second = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)

    def train_dataloader(self):
        return DataLoader(Stream(), 4)

    def training_step(self, batch):
        for name, optimizer in zip(("first", "second"), self.optimizers(), strict=True):
            loss = getattr(self, name)(batch[0]).square().mean()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.log(name, loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(layer.parameters(), 0.05) for layer in (self.first, self.second)]
