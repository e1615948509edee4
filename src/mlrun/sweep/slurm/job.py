"""What runs inside a job: one run or trial, and then a requeue if it was told to make way."""

import contextlib
import dataclasses
import logging
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mlrun.errors import MlrunError
from mlrun.experiment.signals import StopRequest, catching_signals
from mlrun.runs import slurm
from mlrun.runs.run import Run, read_or_unstarted, set_status
from mlrun.runs.tickets import read_ticket, write_ticket
from mlrun.sweep.plan import read_plan, trial_name
from mlrun.sweep.slurm.backlog import Backlog

if TYPE_CHECKING:
    from submitit.helpers import DelayedSubmission

    from mlrun.config.schema import Config


@dataclass(frozen=True)
class Job:
    folder: Path  # of the run or trial
    directory: str  # to work in
    threads: int
    max_requeues: int

    def __call__(self) -> None:
        # submitit's handlers would requeue without saving, and they ignore the TERM that pre-emption sends.
        with catching_signals() as stop:
            from mlrun.experiment.ranks import on_every_rank

            signal.signal(signal.SIGCONT, signal.SIG_DFL)
            logging.basicConfig(format="%(message)s")
            logging.getLogger("mlrun").setLevel(logging.INFO)
            logging.getLogger("submitit").setLevel(logging.WARNING)
            logging.getLogger("submitit").propagate = False
            os.chdir(self.directory)
            # Rank 0 alone reads the folder and decides, so the ranks cannot disagree on whether to train.
            run = on_every_rank(self.any_config, lambda: self._lead(stop))
            if os.environ.get("SLURM_PROCID", "0") != "0":
                return
            if run.status == "interrupted":
                self._make_way(run.record.signal or stop.number)
            with contextlib.suppress(OSError, MlrunError):  # `mlrun resume` writes the same
                self.conclude(run)
        if run.error:
            print(f"Error: {run.error}", flush=True)
            raise SystemExit(1)

    def any_config(self) -> "Config":
        """One that has the run's number of ranks."""
        raise NotImplementedError

    def train(self, stop: StopRequest) -> Run:
        raise NotImplementedError

    def conclude(self, run: Run) -> None:
        pass

    def requeues(self) -> int:
        """How often this run has gone back to the queue."""
        return _restarts()

    def checkpoint(self) -> "DelayedSubmission":
        """For a signal that comes before `__call__`, when there is nothing to save: submitit requeues."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def _lead(self, stop: StopRequest) -> Run:
        return read_or_unstarted(self.folder) if self._is_cancelled() else self.train(stop)

    def _is_cancelled(self) -> bool:
        ticket = read_ticket(self.folder)
        return bool(ticket and ticket.cancelled)

    def _make_way(self, number: int | None) -> None:
        print(f"Saved at step {read_or_unstarted(self.folder).step:,} on signal {number}.", flush=True)
        job = slurm.own_job()
        if self._is_cancelled() or number == signal.SIGINT or not slurm.is_running(job):
            return
        if self.requeues() >= self.max_requeues:
            set_status(
                self.folder, "interrupted", f"The job has used its launcher.max_requeues of {self.max_requeues}."
            )
            return
        set_status(self.folder, "queued")
        print(f"Requeueing job {job}.", flush=True)
        if not slurm.requeue(job):
            set_status(self.folder, "interrupted", f"Slurm refused to requeue job {job}.")


@dataclass(frozen=True)
class TrialJob(Job):
    number: int
    earlier_restarts: int = 0  # those that the job spent on other trials

    def __call__(self) -> None:
        job = self
        if turn := Backlog(self.folder.parent).turn_of(slurm.own_job()):
            folder = self.folder.with_name(trial_name(turn["trial"]))
            job = dataclasses.replace(self, folder=folder, number=turn["trial"], earlier_restarts=turn["restarts"])
        Job.__call__(job)

    def requeues(self) -> int:
        return _restarts() - self.earlier_restarts

    def any_config(self) -> "Config":
        from mlrun.sweep.configs import config_at

        plan = read_plan(self.folder.parent)
        return config_at(plan, tuple(axis.extremes()[0] for axis in plan.axes), 0)

    def train(self, stop: StopRequest) -> Run:
        from mlrun.sweep.state import SweepState
        from mlrun.sweep.trial import Trials

        state = SweepState(self.folder.parent)
        if state.point(self.number // state.plan.repeats) is None:
            state.refresh()
        return Trials(state).run(self.number, self.threads, stop)

    def conclude(self, run: Run) -> None:
        """The last job to end writes the leaderboard, since no driver need be left."""
        from mlrun.runs.record import LIVE
        from mlrun.sweep.leaderboard import publish
        from mlrun.sweep.state import SweepState

        if run.status in ("completed", "pruned", "failed"):
            self._take_another()
        state = SweepState(self.folder.parent)
        # From the end, where a trial that has yet to run is soonest found.
        if not any(state.run(number).status in LIVE for number in reversed(range(state.plan.trials))):
            state.refresh()
            set_status(state.folder, state.outcome(), **publish(state))

    def _take_another(self) -> None:
        backlog, ticket = Backlog(self.folder.parent), read_ticket(self.folder)
        if not backlog.numbers() or not ticket or ticket.cancelled or not slurm.is_running(ticket.job):
            return
        if (number := backlog.assign(ticket, _restarts() + 1)) is None:
            return
        write_ticket(self.folder, ticket._replace(cancelled=True))  # the job is no longer this trial's
        print(f"Requeueing job {ticket.job} for {trial_name(number)}.", flush=True)
        if not slurm.requeue(ticket.job):
            backlog.add(number)


@dataclass(frozen=True)
class RunJob(Job):
    config: Path | None  # the config as it was submitted, or None to go on under the run's own
    roots: list[Path]
    overrides: list[str]
    was_completed: bool

    def any_config(self) -> "Config":
        from mlrun.config.schema import load_config

        return load_config(str(self.config or self.folder / "config.yaml"), self.overrides)[0]

    def train(self, stop: StopRequest) -> Run:
        from mlrun.experiment.resume import resume_run
        from mlrun.experiment.start import start_run
        from mlrun.sweep.attempt import JobObserver, attempt
        from mlrun.sweep.configs import with_threads

        def train() -> Run:
            observer = JobObserver(stop, aloud=True)
            if self.config is None:
                return resume_run(self.folder, self.overrides, observer)
            config = dataclasses.replace(self.any_config(), runs_dir=str(self.folder.parent), run_id=self.folder.name)
            begun = (self.folder / "run.json").exists()
            return start_run(config if begun else with_threads(config, self.threads), self.roots, observer)

        owner = read_or_unstarted(self.folder).record.owner
        run = attempt(self.folder, train, stop)
        first = "SLURM_RESTART_COUNT" not in os.environ
        if self.was_completed and first and run.record.owner == owner:
            return set_status(self.folder, "completed", run.error)  # a refused change leaves the run as it was
        return run

    def conclude(self, run: Run) -> None:
        from mlrun.sweep.leaderboard import republish

        republish(self.folder)


def _restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", "0"))
