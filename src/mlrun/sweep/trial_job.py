"""The jobs of a sweep. Slow imports wait until `Job.run` catches signals."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from mlrun.experiment.signals import StopRequest
from mlrun.launchers.job import Job
from mlrun.launchers.run_job import RunJob
from mlrun.runs.record import LIVE
from mlrun.runs.run import Run
from mlrun.sweep.leaderboard import conclude, republish
from mlrun.sweep.plan import read_plan, trial_number
from mlrun.sweep.state import SweepState

if TYPE_CHECKING:
    from mlrun.config.schema import Config


@dataclass(frozen=True, kw_only=True)
class TrialJob(Job):
    _in_sweep: ClassVar = True

    def _config(self) -> "Config":
        from mlrun.sweep.configs import config_at

        plan = read_plan(self.folder.parent)
        return config_at(plan, tuple(axis.extremes()[0] for axis in plan.axes), 0)

    def _train(self, stop: StopRequest) -> Run:
        from mlrun.sweep.trial import Trials

        state, number = SweepState(self.folder.parent), trial_number(self.folder.name)
        if state.point(number // state.plan.repeats) is None:
            state.refresh()
        return Trials(state).run(number, self.threads, stop)

    def _conclude(self) -> None:
        """The last job to end writes the leaderboard, since no driver need be left."""
        state = SweepState(self.folder.parent)
        # From the end, where a trial that has yet to run is soonest found.
        if not any(state.run(number).status in LIVE for number in reversed(range(state.plan.trials))):
            conclude(state.refresh())


class ResumedTrialJob(RunJob):
    """Of a trial that is resumed by its own folder."""

    def _conclude(self) -> None:
        republish(self.folder)
