"""mlrun: one config, interchangeable engines, and runs that resume to the same bytes."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlrun.api import fork, resume, train
    from mlrun.errors import InputError, MlrunError, RunError
    from mlrun.inference.model import load
    from mlrun.tasks.command.api import log

__version__ = "0.1.0"
__all__ = ["InputError", "MlrunError", "RunError", "fork", "load", "log", "resume", "train"]

_HOMES = {
    "InputError": "mlrun.errors",
    "MlrunError": "mlrun.errors",
    "RunError": "mlrun.errors",
    "fork": "mlrun.api",
    "load": "mlrun.inference.model",
    "log": "mlrun.tasks.command.api",
    "resume": "mlrun.api",
    "train": "mlrun.api",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `mlrun --help` and `mlrun ls` start quickly."""
    if name in ("autograd", "nn", "optim", "stochastic"):
        return importlib.import_module(f"mlrun.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'mlrun' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)
