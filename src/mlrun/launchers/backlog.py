"""The trials that the user's limit on submitted jobs has left without a job.

Each is an empty file, and whoever removes that file has the trial.
"""

from pathlib import Path

from mlrun.launchers.submitting import set_queued
from mlrun.runs.writer import JOBS


class Backlog:
    def __init__(self, sweep: Path) -> None:
        self._sweep, self.folder = sweep, sweep / JOBS / "backlog"

    def names(self) -> list[str]:
        return sorted(path.name for path in self.folder.glob("t[0-9][0-9][0-9][0-9]"))

    def add(self, name: str) -> None:
        set_queued(self._sweep / name)
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / name).touch()

    def take(self, name: str) -> bool:
        """False if it was not waiting, or another process was first."""
        try:
            (self.folder / name).unlink()
        except FileNotFoundError:
            return False
        return True
