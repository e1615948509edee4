import os
import signal

import pytorch_lightning as pl
import torch
from torch import nn


class Net(nn.Sequential):
    def __init__(self, dropout=0.2, norm=True, features=4):
        middle = nn.BatchNorm1d(8) if norm else nn.Identity()
        super().__init__(nn.Linear(features, 8, bias=not norm), middle, nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3))


class Lazy(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LazyLinear(8, bias=False), nn.LazyBatchNorm1d(), nn.LazyLinear(3))


class Weight(nn.Module):
    """Its loss has gradient 1."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, x, y):
        return (self.weight * x).mean()


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 2, padding_idx=0)

    def forward(self, words, labels=None):
        logits = self.embedding(words).sum(1)
        return logits if labels is None else {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Failing(Net):
    """While a file named `armed` exists, on one rank's seventh training batch."""

    def __init__(self, how, rank="0"):
        super().__init__()
        self.how, self.rank, self.calls = how, str(rank), 0

    def forward(self, x):
        self.calls += self.training
        if self.calls == 7 and os.path.exists("armed") and os.environ.get("RANK", "0") == self.rank:
            if self.how == "raises":
                raise ArithmeticError("planted")
            if self.how == "diverges":
                return super().forward(x) * torch.nan
            os.kill(os.getpid(), getattr(signal, self.how))
        return super().forward(x)


def shaped(output, y):
    each = nn.functional.cross_entropy(output, y, reduction="none")
    return {"loss": each + output.square().mean(1), "entropy": each}


class Counter(pl.Callback):
    def __init__(self, stop_after=None):
        self.counts, self.stop_after = {"steps": 0, "epochs": 0, "rows": 0}, stop_after

    def on_before_optimizer_step(self, trainer, module, optimizer):
        assert all(each.grad is not None for each in module.parameters())

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.counts["steps"] += 1
        assert trainer.global_step == self.counts["steps"] and outputs["loss"] > 0
        trainer.should_stop = trainer.global_step == self.stop_after

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.counts["rows"] += len(batch[0])

    def on_validation_epoch_end(self, trainer, module):
        self.log("twice", 2 * trainer.callback_metrics["val/loss"])

    def on_train_epoch_end(self, trainer, module):
        self.counts["epochs"] += 1
        self.log_dict(self.counts)

    def state_dict(self):
        return self.counts

    def load_state_dict(self, counts):
        self.counts = counts


class Pooling(pl.Callback):
    """Each of its values should equal one that mlrun logs, or a count of rows, on any number of ranks."""

    rows = 0

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.log("train/before", trainer.global_step, on_epoch=True)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        assert trainer.callback_metrics["train/before"] == trainer.global_step - 1

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.rows += len(batch[0])
        module.log("mean", outputs["loss"], sync_dist=True)
        module.log("total", len(batch[0]), reduce_fx=torch.sum)
        module.log_dict({"largest": len(batch[0])}, reduce_fx="max")

    def on_validation_epoch_end(self, trainer, module):
        assert trainer.callback_metrics["total"] == 5
        module.log("synced", self.rows, sync_dist=True, reduce_fx="sum")
        module.log("gathered", module.all_gather(self.rows).sum())
        module.log("reduced", trainer.strategy.reduce(torch.tensor(self.rows)) * trainer.world_size)
        last = trainer.world_size - 1
        assert trainer.strategy.broadcast(trainer.global_rank, src=last) == last
        assert trainer.strategy.reduce_boolean_decision(trainer.global_rank == last, all=False)
        self.rows = 0


class Waiting(pl.Callback):
    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        trainer.strategy.barrier()
