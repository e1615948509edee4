"""The classes that a plugin extends or uses. docs/plugins.md says how a package declares one."""

from mlrun.data.dataset import ArraySplit, Dataset
from mlrun.data.holdout import DataSettings
from mlrun.engines.numpy.engine import NumpyEngine
from mlrun.launchers import JobStatus, Launcher
from mlrun.models.builtin import ModelSettings
from mlrun.optim.rules import Rule
from mlrun.optim.schedules import Schedule
from mlrun.runs.trackers import Tracker
from mlrun.settings import FilePath, Range, SettingError
from mlrun.training.engine import Engine

__all__ = [
    "ArraySplit",
    "DataSettings",
    "Dataset",
    "Engine",
    "FilePath",
    "JobStatus",
    "Launcher",
    "ModelSettings",
    "NumpyEngine",
    "Range",
    "Rule",
    "Schedule",
    "SettingError",
    "Tracker",
]
