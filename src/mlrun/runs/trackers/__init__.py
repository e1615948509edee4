"""Internal: copies of the metric log for other tools to show. metrics.jsonl stays the record."""

from mlrun.runs.trackers.aim import Aim
from mlrun.runs.trackers.tensorboard import TensorBoard
from mlrun.runs.trackers.tracker import Tracker, tracking
from mlrun.runs.trackers.wandb import WeightsAndBiases

TRACKERS: dict[str, type[Tracker]] = {tracker.name: tracker for tracker in (TensorBoard, Aim, WeightsAndBiases)}

__all__ = ["TRACKERS", "Tracker", "tracking"]
