"""Internal: copies of the metric log for other tools to show. metrics.jsonl stays the record."""

from mlrun.runs.trackers.tracker import Tracker, tracking

__all__ = ["Tracker", "tracking"]
