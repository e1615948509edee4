"""A stock Lightning Trainer over DataLoaders of tensors in memory.

Like mlrun it validates, logs to a file and saves a checkpoint each epoch. It draws no progress bar.
"""

import json
import time

import pytorch_lightning as pl
import torch
from networks import network, tensors
from tasks import LR, TASKS, Task, parse_arguments
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self, task: Task, lr: float) -> None:
        super().__init__()
        self.net, self.lr, self.ends = network(task), lr, []

    def training_step(self, batch):
        loss = cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.log("val_loss", cross_entropy(logits, batch[1]))
        self.log("val_accuracy", (logits.argmax(1) == batch[1]).float().mean())

    def on_train_epoch_end(self):  # which follows validation
        self.ends.append(time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def train(options, lr: float = LR, seed: int = 0) -> dict:
    torch.set_num_threads(options.threads)
    torch.manual_seed(seed)
    task = TASKS[options.task]
    loaders = [
        DataLoader(TensorDataset(*tensors(task, options.data, split)), task.batch_size, shuffle=split == "train")
        for split in ("train", "val")
    ]
    module = Classifier(task, lr)
    trainer = pl.Trainer(
        max_epochs=options.epochs,
        accelerator=options.device,
        devices=1,
        logger=pl.loggers.CSVLogger("."),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, *loaders)
    return {"ends": module.ends, "accuracy": trainer.callback_metrics["val_accuracy"].item()}


if __name__ == "__main__":
    print(json.dumps(train(parse_arguments())))
