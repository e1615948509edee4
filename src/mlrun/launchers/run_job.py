"""The job of a single run."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mlrun.experiment.signals import StopRequest
from mlrun.launchers.job import Job
from mlrun.runs.run import Run, set_status

if TYPE_CHECKING:
    from mlrun.config.schema import Config


@dataclass(frozen=True, kw_only=True)
class RunJob(Job):
    """Its imports wait until `Job.run` catches signals."""

    config: str | None  # the file as it was submitted, or None to go on under the run's own
    roots: list[str]  # that the user's code is imported from
    overrides: list[str]
    completed_by: str | None  # the owner in the record of a run that had completed

    def _config(self) -> "Config":
        from mlrun.config.schema import load_config

        return load_config(self.config or str(self.folder / "config.yaml"), self.overrides)[0]

    def _train(self, stop: StopRequest) -> Run:
        from mlrun.experiment.resume import resume_run
        from mlrun.experiment.start import start_run
        from mlrun.launchers.attempt import JobObserver, attempt
        from mlrun.launchers.resources import with_threads

        def train() -> Run:
            observer = JobObserver(self.folder, stop, verbose=True)
            if self.config is None:
                return resume_run(self.folder, self.overrides, observer)
            config = dataclasses.replace(self._config(), runs_dir=str(self.folder.parent), run_id=self.folder.name)
            if not (self.folder / "run.json").exists():
                config = with_threads(config, self.threads)
            return start_run(config, list(map(Path, self.roots)), observer)

        run = attempt(self.folder, train, stop)
        if run.record.owner == self.completed_by:  # a refused change leaves the run as it was
            return set_status(self.folder, "completed", run.error)
        return run
