"""Optimizers and schedulers for hand-written loops. The names in `__all__` are public; the submodules are not."""

from mlrun.optim.optimizers import LAMB, SGD, Adam, AdamW, RMSprop, clip_grad_norm_, clip_grad_value_
from mlrun.optim.schedulers import CosineAnnealingLR, ExponentialLR, MultiStepLR, OneCycleLR, ReduceLROnPlateau, StepLR

__all__ = [
    "LAMB",
    "SGD",
    "Adam",
    "AdamW",
    "CosineAnnealingLR",
    "ExponentialLR",
    "MultiStepLR",
    "OneCycleLR",
    "RMSprop",
    "ReduceLROnPlateau",
    "StepLR",
    "clip_grad_norm_",
    "clip_grad_value_",
]
