"""Loaders and streams as people write them, and small models for them."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

X = torch.randn(150, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long() + (X[:, 1] > 0.5)
ROWS = data.TensorDataset(X, Y)


def seeded():
    return torch.Generator().manual_seed(7)


def note_reading():
    """Counts a row in the file `read` if there is one, and sends TERM at the count in the file `stop_at`."""
    if Path("read").exists():
        with open("read", "a") as file:
            file.write(".")
        if Path("stop_at").exists() and Path("read").stat().st_size == int(Path("stop_at").read_text()):
            os.kill(os.getpid(), signal.SIGTERM)


def own_rows(rows):
    worker = data.get_worker_info()
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return rows[rank::ranks][worker.id :: worker.num_workers] if worker else rows[rank::ranks]


class Shuffled(data.IterableDataset):
    """A shuffle buffer that draws from the global generator, or from its own, which moves on from pass to pass."""

    def __init__(self, rows=150, own_generator=False):
        self.rows, self.generator = rows, random.Random(3) if own_generator else None

    def __iter__(self):
        buffer, generator = [], self.generator or random
        for row in own_rows(range(self.rows)):
            buffer.append(row)
            if len(buffer) > 10:
                yield ROWS[buffer.pop(generator.randrange(len(buffer)))]
        yield from (ROWS[row] for row in buffer)


class Counted(data.IterableDataset):
    """Saves how far it has read, but not its `buffer`. With `sticky`, a loaded state also moves later passes."""

    def __init__(self, buffer=0, sticky=False):
        self.buffer, self.sticky, self.start, self.count = buffer, sticky, 0, 0

    def __iter__(self):
        self.count, held = self.start, []
        self.start *= self.sticky
        for row in own_rows(range(450))[self.count :]:
            note_reading()
            self.count += 1
            held.append((X[row % 150] + np.random.normal(0, 0.1), Y[row % 150]))
            if len(held) > self.buffer:
                yield held.pop(random.randrange(len(held)))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.start = state["count"]


class Keeping(Counted):
    """Keeps the state that it was given, and would start every later pass from it."""

    def __init__(self):
        super().__init__()
        self.loaded = None

    def __iter__(self):
        self.start = self.loaded["count"] if self.loaded else 0
        return super().__iter__()

    def load_state_dict(self, state):
        self.loaded = state


class Once(data.IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


class Unshared(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Unseeded(data.IterableDataset):
    def __iter__(self):
        return (ROWS[row] for row in np.random.default_rng().integers(150, size=150))


class Buckets(data.Sampler):
    """Batches of unequal size, in an order for each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 6

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(150)
        return (part.tolist() for part in np.split(order, [9, 40, 47, 90, 149]))


def pack(samples):
    """Gives fewer rows than samples, and as many as their values decide."""
    x, y = data.default_collate(samples)
    kept = x[:, 2] >= x[:, 2].mean()
    return x[kept], y[kept]


def graphs(samples):
    x, y = data.default_collate(samples)
    return {"x": x.repeat(2, 1), "edges": torch.arange(len(y) + 1)}, y


def jitter():
    generator = np.random.default_rng(0)

    def collate(samples):
        x, y = data.default_collate(samples)
        return x + generator.normal(0, 0.1), y

    return collate


def stateful(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def weighted(generator=None):
    return data.WeightedRandomSampler((Y == 2) * 4.0 + 1, 100, generator=generator)


TRAIN = {
    "weighted": lambda **more: data.DataLoader(ROWS, 16, sampler=weighted(seeded()), **more),
    "globally_weighted": lambda **more: data.DataLoader(ROWS, 16, sampler=weighted(), **more),
    "buckets": lambda **more: data.DataLoader(ROWS, batch_sampler=Buckets(), **more),
    "packed": lambda **more: data.DataLoader(ROWS, 24, True, collate_fn=pack, generator=seeded(), **more),
    "graphs": lambda **more: data.DataLoader(ROWS, 16, collate_fn=graphs, **more),
    "closure": lambda **more: data.DataLoader(ROWS, 32, collate_fn=jitter(), **more),
    "shuffled": lambda **more: data.DataLoader(Shuffled(), 16, **more),
    "own_generator": lambda **more: data.DataLoader(Shuffled(own_generator=True), 16, **more),
    "lasting": lambda **more: data.DataLoader(Shuffled(own_generator=True), 16, persistent_workers=True, **more),
    "whole_state": lambda **more: stateful(Counted(), 2, **more),
    "own_state": lambda **more: data.DataLoader(Counted(), 2, **more),
    "lossy_state": lambda **more: stateful(Counted(buffer=10), 2, **more),
    "sticky_state": lambda **more: stateful(Counted(sticky=True), 2, **more),
    "kept_state": lambda **more: stateful(Keeping(), 2, **more),
    "stateful_rows": lambda **more: stateful(ROWS, 1, True, **more),
    "once": lambda **more: data.DataLoader(Once(list(ROWS)), 16, **more),
    "unshared": lambda **more: data.DataLoader(Unshared(), 16, **more),
    "unseeded": lambda **more: data.DataLoader(Unseeded(), 16, **more),
}


def loaders(kind, workers=0):
    collate = graphs if kind == "graphs" else None
    val = data.DataLoader(ROWS, 20, sampler=range(100, 150), collate_fn=collate)
    return {"train": TRAIN[kind](num_workers=workers), "val": val}


def stream():
    return {"train": Shuffled(), "val": Shuffled(50), "test": (X[:30], Y[:30])}


def sorted_stream():
    return {"train": Once([(X[0], torch.tensor(row // 1000)) for row in range(3000)]), "val": (X, Y.clip(max=1))}


def rows():
    return {"train": ROWS, "val": data.Subset(ROWS, range(50)), "test": data.Subset(ROWS, range(50, 70))}


def module(kind):
    import pytorch_lightning as pl

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return TRAIN[kind]()

    return Data()


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)
        with torch.no_grad():
            self.layer.weight.copy_(X[:3])
            self.layer.bias.zero_()

    def forward(self, x, edges=None):
        return self.layer(x if edges is None else x[: len(edges) - 1])


def lightning():
    import pytorch_lightning as pl

    class Lit(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = Net().layer

        def training_step(self, batch, index):
            return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("val_loss", self.training_step(batch, index))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Lit()


def annealed(output, y, step, total):
    return ((output[:, 0] - y) ** 2) * (1 + step / total)


class OwnLoss(Net):
    def forward(self, x, y, step):
        output = self.layer(x) * (1 + step)
        return output, ((output[:, 0] - y) ** 2).mean() / (1 + step) ** 2
