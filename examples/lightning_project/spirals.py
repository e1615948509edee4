"""An ordinary Lightning project, which knows nothing of mlrun. `python spirals.py` trains it with a stock Trainer."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

ARMS = 3


class SpiralData(pl.LightningDataModule):
    def __init__(self, points=3000, batch_size=64):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        generator, count = torch.Generator().manual_seed(0), self.hparams.points
        arm, radius = torch.arange(count) % ARMS, 0.2 + 2 * torch.rand(count, generator=generator)
        angle = 2 * torch.pi * arm / ARMS + 2 * radius + 0.2 * torch.randn(count, generator=generator)
        points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
        self.train, self.val, self.test = random_split(TensorDataset(points, arm), [0.8, 0.1, 0.1], generator)

    def train_dataloader(self):
        return DataLoader(self.train, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, self.hparams.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test, self.hparams.batch_size)


class SpiralClassifier(pl.LightningModule):
    def __init__(self, width=64, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        hidden = (nn.Linear(2, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width), nn.ReLU())
        self.net = nn.Sequential(*hidden, nn.Linear(width, ARMS))
        self.val_acc, self.test_acc = MulticlassAccuracy(ARMS), MulticlassAccuracy(ARMS)

    def forward(self, points):
        return self.net(points)

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.val_acc(logits, batch[1])
        self.log_dict({"val_loss": nn.functional.cross_entropy(logits, batch[1]), "val_acc": self.val_acc})

    def test_step(self, batch, batch_idx):
        self.test_acc(self(batch[0]), batch[1])
        self.log("test_acc", self.test_acc)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)]


if __name__ == "__main__":
    pl.Trainer(max_epochs=5).fit(SpiralClassifier(), SpiralData())
