"""A module in the manner of common Lightning templates. It draws no random numbers, so a stock Trainer agrees."""

import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset


def rows(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > x[:, 1]).long())


class Module(pl.LightningModule):
    def __init__(self, val_loaders=1, draws=False):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh())
        self.head = torch.nn.Linear(8, 2)
        for index, parameter in enumerate(self.parameters()):
            parameter.data = torch.arange(parameter.numel()).add(index).sin().reshape(parameter.shape)
        self.accuracy, self.auroc = torchmetrics.Accuracy("multiclass", num_classes=2), torchmetrics.AUROC("binary")
        self.lowest = torchmetrics.MinMetric()
        kinds = (torchmetrics.Precision, torchmetrics.Recall)
        self.shared = torchmetrics.MetricCollection(
            [kind("multiclass", num_classes=2, average="macro") for kind in kinds]
        )

    def forward(self, x):
        return self.head(self.backbone(x))

    def train_dataloader(self):
        return DataLoader(rows(38, 0), 8)

    def val_dataloader(self):
        return [DataLoader(rows(9, seed), 4) for seed in range(1, 1 + self.hparams.val_loaders)]

    def on_train_start(self):
        self.lowest.reset()

    def on_train_epoch_start(self):
        self.shared.reset()

    def on_train_epoch_end(self):
        self.log_dict(self.shared.compute())

    def training_step(self, batch, batch_idx):
        logits, y = self(batch[0]), batch[1]
        loss = torch.nn.functional.cross_entropy(logits, y)
        self.accuracy(logits, y)
        self.auroc.update(logits.softmax(1)[:, 1].detach(), y)
        self.log_dict({"mean": loss, "acc": self.accuracy, "auroc": self.auroc}, on_step=False, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.shared.update(logits, y)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        self.lowest.update(float(self.current_epoch))
        self.log("val_lowest", self.lowest.compute())
        if self.hparams.draws:
            self.logger.experiment.add_histogram("head", self.head.weight, self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.9, threshold=0.3)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "mean"}}


class Stepped(Module):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()["optimizer"]
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class Curriculum(Stepped):
    def train_dataloader(self):
        return DataLoader(rows(38 + 8 * self.current_epoch, self.current_epoch), 8)


class Accumulating(Stepped):
    def configure_callbacks(self):
        return pl.callbacks.GradientAccumulationScheduler({1: 3, 3: 1})
