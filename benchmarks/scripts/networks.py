"""A task's model and data, in torch."""

import numpy as np
import torch
from tasks import Task
from torch import nn


def tensors(task: Task, folder: str, split: str) -> list[torch.Tensor]:
    return [torch.from_numpy(np.load(f"{folder}/{task.data}_{split}_{key}.npy")) for key in "xy"]


def network(task: Task) -> nn.Module:
    if task.hidden:
        return nn.Sequential(nn.Flatten(), nn.Linear(task.side**2, task.hidden), nn.ReLU(), nn.Linear(task.hidden, 10))
    layers, depth, side = [], 1, task.side
    for channels in task.channels:
        layers += [nn.Conv2d(depth, channels, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
        depth, side = channels, side // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(depth * side**2, 10))
