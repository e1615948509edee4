"""The peer: a stock Lightning Trainer over a DataLoader of Fashion-MNIST tensors, with its progress bar off.

Like mlrun it validates, logs to a file and saves a checkpoint each epoch. Prints what torch_loop.py prints.
"""

import json
import sys
import tempfile
import time

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from torch_loop import network, tensors

from mlrun.data.dataset import Wanted
from mlrun.data.shipped import FashionMNIST


class Classifier(pl.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.net, self.ends = network(name), []

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        logits = self.net(batch[0])
        self.log("val_loss", torch.nn.functional.cross_entropy(logits, batch[1]))
        self.log("val_accuracy", (logits.argmax(1) == batch[1]).float().mean())

    def on_train_epoch_end(self):
        self.ends.append(time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def main(name: str, epochs: int, threads: int) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    splits = FashionMNIST().load(Wanted("float32")).splits
    loaders = [DataLoader(TensorDataset(*tensors(splits[each])), 128, each == "train") for each in ("train", "val")]
    module = Classifier(name)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(max_epochs=epochs, accelerator="cpu", logger=pl.loggers.CSVLogger(folder), **quiet)
        trainer.fit(module, *loaders)
    print(json.dumps({"ends": module.ends, "accuracy": trainer.callback_metrics["val_accuracy"].item()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
