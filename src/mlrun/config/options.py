"""The settings class behind each option of each group. An option also has a file under conf/<group>/."""

import importlib
from typing import Any

from mlrun.config.launching import Local, Slurm
from mlrun.optim.rules import RULES
from mlrun.optim.schedules import SCHEDULES
from mlrun.training.losses import LOSSES

# By name where importing the class would load more than a run that does not use it needs.
OPTIONS: dict[str, dict[str, Any]] = {
    "engine": {
        "numpy": "mlrun.engines.numpy.engine:NumpyEngine",
        "torch": "mlrun.engines.torch.engine:TorchEngine",
        "popxl": "mlrun.engines.popxl.engine:PopxlEngine",
    },
    "model": {
        "mlp": "mlrun.models.builtin:MLP",
        "cnn": "mlrun.models.builtin:CNN",
        "resnet": "mlrun.models.builtin:ResNet",
        "gpt": "mlrun.models.gpt:GPT",
        "poisson": "mlrun.models.programs:Poisson",
        "corridor": "mlrun.models.programs:Corridor",
        "variational": "mlrun.models.programs:Variational",
    },
    "data": {
        "digits": "mlrun.data.builtin:Digits",
        "fashion_mnist": "mlrun.data.builtin:FashionMNIST",
        "mnist": "mlrun.data.builtin:MNIST",
        "arrays": "mlrun.data.arrays:ArraysFile",
        "table": "mlrun.data.table.settings:Table",
        "images": "mlrun.data.images.settings:ImageFolder",
        "text": "mlrun.data.text:Text",
        "rollouts": "mlrun.tasks.rollouts.settings:RolloutSettings",
    },
    "optimizer": RULES,
    "scheduler": SCHEDULES,
    "loss": LOSSES,
    "launcher": {"local": Local, "slurm": Slurm},
}


def option_class(group: str, name: str) -> Any:
    entry = OPTIONS[group][name]
    if not isinstance(entry, str):
        return entry
    module, _, attribute = entry.partition(":")
    return getattr(importlib.import_module(module), attribute)
