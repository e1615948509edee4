"""The base class of every launcher."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mlrun.config.launching import LauncherSettings
from mlrun.errors import InputError
from mlrun.launchers.job import Job
from mlrun.launchers.submissions import Submission
from mlrun.settings import SettingError
from mlrun.tasks.resources import Resources
from mlrun.wording import plural


class JobStatus(NamedTuple):
    state: Literal["queued", "running", "ended"]
    reason: str = ""  # why it is held back, if the user should hear of that
    requeued: bool = False


class QueueFull(InputError):
    """A refusal that is only for the number of jobs. A sweep submits the rest later."""


@dataclass(frozen=True, kw_only=True)
class Launcher(LauncherSettings, ABC):
    """Starts jobs, and tells what became of them. A subclass's fields are the keys of the `launcher` section.

    `status` and `cancel` get no settings, since commands such as `mlrun ls` have only the Submission.
    """

    @abstractmethod
    def submit(self, jobs: Sequence[Job], parallel: int | None) -> Iterable[str]:
        """Has each `job.command` run with its output in `job.log`, and yields the jobs' ids in order.

        `parallel` is how many should run at once, for a search that learns from those that have ended.
        """

    @classmethod
    def status(cls, submission: Submission, cache: dict[Any, Any]) -> JobStatus | None:
        """None if that cannot be told. `cache` lasts for one look, so that one listing of a queue serves all jobs."""
        return None

    @classmethod
    def cancel(cls, submissions: Sequence[Submission]) -> None:
        """Removes jobs. Those that were training have saved, and one that starts all the same ends at once."""

    def check(self, resources: Resources, folder: Path) -> None:
        """Refuses what it cannot run, before anything is written."""
        if resources.nodes > 1:
            problem = f"is above 1, and the {self.name} launcher has one machine. Add launcher=slurm."
            raise SettingError("engine.num_nodes", problem)

    @classmethod
    def cluster(cls) -> str | None:
        """Where its ids hold. A job that was submitted elsewhere is not asked about."""
        return None

    @property
    def code_globs(self) -> Sequence[str] | None:
        """The user's files to copy for the jobs. Empty means all source files, and None only the imported modules."""
        return ()

    def log_of(self, job: Job, job_id: str) -> Path:
        return job.log

    def describe(self, ids: Sequence[str], parallel: int | None) -> str:
        """A sweep's submission, for the user."""
        return f"{self.name}, with {plural(len(ids), 'new job')}"
