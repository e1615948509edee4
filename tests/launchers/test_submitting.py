"""What is recorded when a launcher accepts only some of its jobs."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pytest

from mlrun.launchers import Job, Launcher, Resources
from mlrun.launchers.submissions import read_submission
from mlrun.launchers.submitting import submit
from mlrun.runs.run import read_run, set_status


@dataclass(frozen=True, kw_only=True)
class Faulty(Launcher):
    name: ClassVar = "faulty"
    second: Any

    def submit(self, jobs, parallel):
        yield "7"
        if isinstance(self.second, Exception):
            raise self.second
        yield from self.second


@pytest.mark.parametrize(
    ("second", "cause"), [(OSError("no route"), "no route"), (["--all"], "--all"), ([], "shorter")]
)
def test_a_launchers_fault_is_explained_and_leaves_the_other_runs_as_they_were(project, second, cause):
    folders = [set_status(project / name, "failed", "An earlier cause.").dir for name in "ab"]
    jobs = [Job(folder=each, log=project / "log", resources=Resources(), directory=".") for each in folders]
    ids, refusal = submit(Faulty(second=second), jobs)
    assert ids == ["7"]
    assert "The faulty launcher failed" in str(refusal) and cause in str(refusal)
    accepted, refused = map(read_run, folders)
    assert (accepted.status, read_submission(accepted.dir).launcher) == ("queued", "faulty")
    assert (refused.status, refused.error, read_submission(refused.dir)) == ("failed", "An earlier cause.", None)
