"""A module with a complex buffer and bfloat16 weights, on a DataModule whose loaders have settings of their own."""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, default_collate


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.samples = [(torch.tensor([row / 8, row % 2]), int(row % 4 == 0)) for row in range(14)]

    def train_dataloader(self):
        return DataLoader(self.samples, 4, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.samples, 4, collate_fn=lambda samples: [each * 0 for each in default_collate(samples)])


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turn", torch.polar(torch.ones(2), torch.tensor([0.5, 1.0])))
        self.half_layer, self.head = torch.nn.Linear(2, 2).bfloat16(), torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.half_layer((x * self.turn).real.to(self.half_layer.weight.dtype)).float())
