"""The registry: the settings class behind each option, whether it is built in or another package's entry point.

Classes are given by name, so that a run imports only those that it uses. Entry points are read only for a name that
is not built in, since that opens a file in every installed package.
"""

import functools
import pkgutil
from typing import Any

from mlrun.errors import InputError, explain, suggest
from mlrun.settings import field_types


def _in_module(module: str, **classes: str) -> dict[str, str]:
    return {option: f"mlrun.{module}:{name}" for option, name in classes.items()}


# Each of these also has a file, conf/<group>/<option>.yaml.
OPTIONS = {
    "engine": {
        "numpy": "mlrun.engines.numpy.engine:NumpyEngine",
        "torch": "mlrun.engines.torch.engine:TorchEngine",
        "popxl": "mlrun.engines.popxl.engine:PopxlEngine",
    },
    "model": {
        **_in_module("models.builtin", mlp="MLP", cnn="CNN", resnet="ResNet"),
        **_in_module("models.programs", poisson="Poisson", corridor="Corridor", variational="Variational"),
        "tabular": "mlrun.models.tabular.settings:Tabular",
        "gpt": "mlrun.models.gpt:GPT",
    },
    "data": {
        **_in_module("data.builtin", digits="Digits", fashion_mnist="FashionMNIST", mnist="MNIST"),
        "arrays": "mlrun.data.arrays:ArraysFile",
        "table": "mlrun.data.table.settings:Table",
        "images": "mlrun.data.images.settings:ImageFolder",
        "text": "mlrun.data.text:Text",
        "rollouts": "mlrun.tasks.rollouts.settings:RolloutSettings",
    },
    "optimizer": {
        **_in_module("optim.rules", sgd="SGD", adam="Adam", adamw="AdamW", rmsprop="RMSprop", lamb="LAMB"),
        **_in_module("optim.rules", adagrad="Adagrad", lion="Lion"),
        "adafactor": "mlrun.optim.adafactor:Adafactor",
        "muon": "mlrun.optim.muon:Muon",
        "schedule_free": "mlrun.optim.schedule_free:ScheduleFree",
    },
    "scheduler": {
        **_in_module("optim.schedules", constant="Constant", step="Step", multistep="MultiStep", plateau="Plateau"),
        **_in_module("optim.schedules", exponential="Exponential", cosine="Cosine", onecycle="OneCycle"),
        **_in_module("optim.schedules", linear="Linear", polynomial="Polynomial", cosine_restarts="CosineRestarts"),
        "wsd": "mlrun.optim.schedules:WarmupStableDecay",
    },
    "loss": {
        **_in_module("training.losses", cross_entropy="CrossEntropy", bce="BinaryCrossEntropy", auto="Auto"),
        **_in_module("training.losses", mse="SquaredError", mae="AbsoluteError", huber="Huber", model="FromModel"),
        "quantile": "mlrun.training.losses:Quantile",
    },
    "launcher": {"local": "mlrun.launchers.local:Local", "slurm": "mlrun.launchers.slurm.launcher:Slurm"},
}
TRACKERS = {
    "tensorboard": "mlrun.runs.trackers.tensorboard:TensorBoard",
    "aim": "mlrun.runs.trackers.aim:Aim",
    "wandb": "mlrun.runs.trackers.wandb:WeightsAndBiases",
}
_BUILT_IN = OPTIONS | {"tracker": TRACKERS}

# For each group that a plugin can add to: its entry-point group, and the class that an entry must extend.
PLUGIN_GROUPS = {
    "engine": ("mlrun.engines", "mlrun.training.engine:Engine"),
    "model": ("mlrun.models", "mlrun.models.builtin:ModelSettings"),
    "data": ("mlrun.data", "mlrun.data.holdout:DataSettings"),
    "optimizer": ("mlrun.optimizers", "mlrun.optim.rules:Rule"),
    "scheduler": ("mlrun.schedulers", "mlrun.optim.schedules:Schedule"),
    "launcher": ("mlrun.launchers", "mlrun.launchers:Launcher"),
    "tracker": ("mlrun.trackers", "mlrun.runs.trackers:Tracker"),
}


def option_names(group: str) -> list[str]:
    return sorted({*_BUILT_IN.get(group, ()), *(entry.name for entry in entry_points(group))})


def is_option(group: str, name: object) -> bool:
    return isinstance(name, str) and (name in _BUILT_IN.get(group, ()) or name in option_names(group))


@functools.cache
def option_class(group: str, name: str) -> Any:
    if name in _BUILT_IN[group]:
        return pkgutil.resolve_name(_BUILT_IN[group][name])
    for entry in entry_points(group):
        if entry.name == name:
            return load_plugin(group, entry)
    raise InputError(f"{group} has no option '{name}'. {suggest(name, option_names(group), 'options')}")


@functools.cache
def entry_points(group: str) -> tuple[Any, ...]:
    """What installed packages add to a group."""
    import importlib.metadata

    return tuple(importlib.metadata.entry_points(group=PLUGIN_GROUPS[group][0])) if group in PLUGIN_GROUPS else ()


def load_plugin(group: str, entry: Any) -> Any:
    """The class that an entry point names, or an InputError that says why it cannot be used."""
    plugin = f"The {group} '{entry.name}' of the package {entry.dist.name}"
    owners = [other.dist.name for other in entry_points(group) if other.name == entry.name and other is not entry]
    if entry.name in _BUILT_IN[group] or (group, entry.name) == ("engine", "auto"):
        raise InputError(f"{plugin} is never used, since mlrun has one of that name. Rename the entry point.")
    if owners:
        raise InputError(f"{plugin} has the name of one in {' and '.join(owners)}. Uninstall all but one.")
    base = pkgutil.resolve_name(PLUGIN_GROUPS[group][1])
    try:
        found = entry.load()
        if not (isinstance(found, type) and issubclass(found, base) and getattr(found, "name", None) == entry.name):
            raise InputError(f"{entry.value} must extend mlrun.plugins.{base.__name__}, with name = '{entry.name}'.")
        field_types(found)  # an annotation may name something that is not imported
    except (Exception, SystemExit) as error:
        raise InputError(f"{plugin} cannot be loaded. Repair or uninstall it. {explain(error)}") from error
    return found
