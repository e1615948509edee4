import os
import signal

import numpy as np
import torch


def rows():
    x = np.sin(np.arange(96.0) ** 2).reshape(32, 3)
    y = (x[:, 0] > x[:, 1]).astype(int)
    return {"train": (x[:16], y[:16]), "val": (x[16:24], y[16:24]), "test": (x[24:], y[24:])}


class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        backbone = torch.zeros(2**14, 4)
        backbone[:3] = torch.arange(12).reshape(3, 4).cos()
        self.backbone, self.head = torch.nn.Parameter(backbone, requires_grad=False), torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.head((x @ self.backbone[:3]).tanh())


calls = 0


def stopper(predictions, y):
    global calls
    calls += 1
    if str(calls) == os.environ.get("STOP_AT"):
        os.kill(os.getpid(), signal.SIGTERM)
    return 0
