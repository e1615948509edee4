"""The settings class behind each option of each group. An option also has a file under conf/<group>/."""

import importlib
from typing import Any

from mlrun.experiment.losses import LOSSES
from mlrun.optim.rules import RULES
from mlrun.optim.schedules import SCHEDULES

# By name where importing the class would load more than a run that does not use it needs.
OPTIONS: dict[str, dict[str, Any]] = {
    "engine": {
        "numpy": "mlrun.engines.numpy.engine:NumpyEngine",
    },
    "model": {
        "mlp": "mlrun.models.shipped:MLP",
        "cnn": "mlrun.models.shipped:CNN",
        "resnet": "mlrun.models.shipped:ResNet",
    },
    "data": {
        "digits": "mlrun.data.shipped:Digits",
        "fashion_mnist": "mlrun.data.shipped:FashionMNIST",
        "mnist": "mlrun.data.shipped:MNIST",
        "arrays": "mlrun.data.arrays:ArraysFile",
    },
    "optimizer": RULES,
    "scheduler": SCHEDULES,
    "loss": LOSSES,
}


def option_class(group: str, name: str) -> Any:
    entry = OPTIONS[group][name]
    if not isinstance(entry, str):
        return entry
    module, _, attribute = entry.partition(":")
    return getattr(importlib.import_module(module), attribute)
