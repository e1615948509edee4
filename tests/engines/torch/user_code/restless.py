"""Lightning projects that keep state in every place that Lightning's checkpoint leaves out."""

import contextlib
import copy
import itertools
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader, Dataset


def passing(place):
    """Once the file `signal` names this place, sends this process a signal, and lists the places that follow."""
    trigger, later = Path("signal"), Path("later")
    with contextlib.suppress(FileNotFoundError):
        if trigger.read_text() == place:
            trigger.unlink()
            later.touch()
            os.kill(os.getpid(), signal.SIGUSR2)
            return
    if later.exists():
        with later.open("a") as file:
            print(place, file=file)


class Rows(Dataset):
    def __init__(self, count, name):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
        self.noise, self.spread, self.name = np.random.default_rng(0), 0.1, name

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        passing(f"{self.name} row {self.spread:.3f}")
        noise = self.spread * (self.noise.normal() + random.random())
        return self.x[index] + noise, (self.x[index, 0] > 0).long()


class Data(pl.LightningDataModule):
    def __init__(self, workers=0):
        super().__init__()
        self.workers, self.made = {"num_workers": workers, "persistent_workers": bool(workers)}, 0

    def setup(self, stage):
        self.rows = Rows(16, "train")

    def train_dataloader(self):
        self.made += 1
        order = torch.Generator().manual_seed(self.made + random.randrange(99))
        return DataLoader(self.rows, 4 // self.trainer.world_size, shuffle=True, generator=order, **self.workers)

    def val_dataloader(self):
        return DataLoader(Rows(6 + random.randrange(2), "val"), 2)

    def test_dataloader(self):
        return DataLoader(Rows(6, "test"), 2)


class Averaging(pl.Callback):
    """Validates an average of the weights, and has no state_dict."""

    def on_fit_start(self, trainer, module):
        self.average, self.losses = copy.deepcopy(module.head), []

    def on_train_epoch_start(self, trainer, module):
        trainer.datamodule.rows.spread *= 1.5
        self.losses.clear()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.average.weight.data.lerp_(module.head.weight.data, 0.5)
        self.losses.append(outputs["loss"].item())
        self.log("index", float(batch_idx), on_step=True, on_epoch=True, sync_dist=True)

    def on_train_epoch_end(self, trainer, module):
        self.log("summed", sum(self.losses), sync_dist=True)

    def on_validation_start(self, trainer, module):
        module.head.weight.data, self.average.weight.data = self.average.weight.data, module.head.weight.data

    on_validation_end = on_validation_start


class Annealing(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 2)
        self.register_buffer("centre", torch.zeros(4), persistent=False)
        self.seen, self.checked, self.noise = 0, [], torch.Generator().manual_seed(3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.criterion, self.file = torch.nn.CrossEntropyLoss(), None

    def forward(self, x):
        return self.head(self.body(x - self.centre).tanh()) * min(1, (1 + self.seen) / 16)

    def on_train_start(self):
        torch.nn.init.normal_(self.head.bias)
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)
        self.file = open(os.devnull, "w")  # noqa: SIM115

    def on_train_epoch_start(self):
        self.jitter = random.random()
        optimizer = self.trainer.optimizers[0]
        optimizer.param_groups[0]["lr"] *= 0.9
        if self.current_epoch == 1:
            optimizer.add_param_group({"params": self.body.requires_grad_().parameters(), "lr": 0.01})
            self.criterion = torch.nn.MultiMarginLoss()

    def loss(self, batch, batch_idx):
        self.seen += 1
        self.centre.lerp_(batch[0].mean(0), 0.1)
        logits = self(batch[0] + self.jitter * torch.rand(4, generator=self.noise))
        loss = self.criterion(logits, batch[1]) + (logits - self.teacher(batch[0])).square().mean()
        print(self.seen, file=self.file)
        self.accuracy(logits, batch[1])
        self.log_dict({"acc": self.accuracy, "mean": loss}, on_step=False, on_epoch=True, sync_dist=True)
        if batch_idx == 0:
            self.log("first", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        passing(f"val {self.seen} {batch_idx} {self.global_rank}")
        self.checked.append(random.random())
        self.log("val_loss", self.criterion(self(batch[0]), batch[1]) + self.checked[-1] / len(self.checked))

    def test_step(self, batch, batch_idx):
        passing(f"test {batch_idx} {self.global_rank}")
        self.log_dict({"loss": self.criterion(self(batch[0]), batch[1]), "seen": float(self.seen)})

    def on_train_end(self):
        self.file.close()

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), 0.05)


class Manual(Annealing):
    """Steps at every third batch, so gradients are pending between its steps."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := self.loss(batch, batch_idx))
        if self.seen % 3 == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 1)

    def train_dataloader(self):
        return DataLoader(torch.arange(64.0).reshape(16, 4).sin(), 4)

    def training_step(self, batch):
        return self.head(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1)


class Pairs(Plain):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0] - next(dataloader_iter)[0])


class Counting(Plain):
    def __init__(self):
        super().__init__()
        self.ticks = itertools.count()

    def training_step(self, batch):
        if self.global_step == 5:
            self.squash = lambda x: x
        return super().training_step(batch * next(self.ticks))


class SelfTeaching(Plain):
    def train_dataloader(self):
        return DataLoader(super().train_dataloader().dataset + self.head.bias.detach(), 4)


class Finishing(Plain):
    def on_train_end(self):
        self.head.weight.data.round_(decimals=1)
        self.threshold = 7.0

    def test_dataloader(self):
        return self.train_dataloader()

    def test_step(self, batch):
        self.log("threshold", self.threshold)


class Mixed(Plain):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Linear(4, 4).bfloat16().requires_grad_(False)
        self.norm = torch.nn.BatchNorm1d(4).eval()
        self.gain = torch.nn.Parameter(torch.full([4], 1 + 1j))
        self.register_buffer("turn", torch.polar(torch.ones(4), torch.arange(4.0)))

    def training_step(self, batch):
        features = self.norm(self.backbone(batch.bfloat16()).to(batch.dtype))
        return super().training_step((features * self.turn * self.gain).imag)


class Pretrained(torch.nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(torch.nn.Linear(4, 4), torch.nn.Dropout()).eval()


class FineTuning(Plain):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = Pretrained.from_pretrained(), Pretrained.from_pretrained()

    def training_step(self, batch):
        self.log_dict({name: float(getattr(self, name)[1].training) for name in ("student", "teacher")})
        return super().training_step(self.student(batch) - self.teacher(batch).detach())

    def configure_optimizers(self):
        return torch.optim.SGD(self.student.parameters(), 0.1)


class Logging(pl.Callback):
    """Logs in every way, and the same values whatever the model."""

    def on_train_epoch_start(self, trainer, module):
        self.batches = 0
        self.log("started", 10.0 * trainer.current_epoch)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        index, self.batches = float(self.batches), self.batches + 1
        self.log("stepped", index)
        self.log("mean", index, on_step=False, on_epoch=True)
        self.log("both", index, on_epoch=True, batch_size=1)
        self.log("most", -index, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("hidden", index, on_step=False, on_epoch=True, reduce_fx="sum", logger=False)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        passing(f"val {trainer.global_step} {batch_idx} {trainer.global_rank}")
        self.log("rows", float(len(batch[0])), on_step=True)

    def on_train_epoch_end(self, trainer, module):
        self.log("shown", trainer.callback_metrics["hidden"] + trainer.callback_metrics["both"])
        self.log("twice", 1.0)
        self.log("twice", 2.0)


class Swapping(pl.Callback):
    """Validates an average of a plain module's weights, draws random numbers, and has no state_dict."""

    def on_train_start(self, trainer, module):
        self.average, self.drawn = copy.deepcopy(module.model), []

    def on_train_epoch_start(self, trainer, module):
        self.drawn.append(random.random())
        self.log("drawn", sum(self.drawn))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        for mean, weight in zip(self.average.parameters(), module.model.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.5)
        trainer.should_stop = trainer.global_step == 10

    def on_validation_start(self, trainer, module):
        for mean, weight in zip(self.average.parameters(), module.model.parameters(), strict=True):
            mean.data, weight.data = weight.data, mean.data

    on_validation_end = on_validation_start
