"""The bases of a run's own rule or schedule, and optimizers and schedulers for hand-written loops.

The names in `__all__` are public; the submodules are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mlrun.optim.rules import Rule
from mlrun.optim.schedules import Schedule

if TYPE_CHECKING:
    from mlrun.optim.optimizers import (
        LAMB,
        SGD,
        Adafactor,
        Adagrad,
        Adam,
        AdamW,
        Lion,
        Muon,
        RMSprop,
        clip_grad_norm_,
        clip_grad_value_,
    )
    from mlrun.optim.schedulers import (
        CosineAnnealingLR,
        CosineAnnealingWarmRestarts,
        ExponentialLR,
        LinearLR,
        MultiStepLR,
        OneCycleLR,
        PolynomialLR,
        ReduceLROnPlateau,
        StepLR,
    )

__all__ = [
    "LAMB",
    "SGD",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LinearLR",
    "Lion",
    "MultiStepLR",
    "Muon",
    "OneCycleLR",
    "PolynomialLR",
    "RMSprop",
    "ReduceLROnPlateau",
    "Rule",
    "Schedule",
    "StepLR",
    "clip_grad_norm_",
    "clip_grad_value_",
]


def __getattr__(name: str) -> Any:
    """Only hand-written loops use the rest, so a run starts without importing them."""
    if name not in __all__:
        raise AttributeError(f"module 'mlrun.optim' has no attribute '{name}'")
    schedulers = importlib.import_module("mlrun.optim.schedulers")
    return getattr(schedulers, name, None) or getattr(importlib.import_module("mlrun.optim.optimizers"), name)
