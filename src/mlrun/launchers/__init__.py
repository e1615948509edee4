"""Where runs are carried out. A package adds a launcher by subclassing `Launcher`."""

from mlrun.launchers.base import JobStatus, Launcher
from mlrun.launchers.job import Job
from mlrun.launchers.submissions import Submission
from mlrun.tasks.resources import Resources

__all__ = ["Job", "JobStatus", "Launcher", "Resources", "Submission"]
