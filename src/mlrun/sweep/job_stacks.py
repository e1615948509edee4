"""Stacks in jobs: which trials share one, and what that job does with them."""

import os
from collections.abc import Sequence
from pathlib import Path

from mlrun.checks.progress import quietly
from mlrun.engines.numpy.payoff import step_seconds
from mlrun.errors import MlrunError
from mlrun.runs.signals import StopRequest
from mlrun.sweep.local.channel import JobChannel
from mlrun.sweep.local.scheduling import Scheduler, in_parts
from mlrun.sweep.local.stacker import run_assignment
from mlrun.sweep.relocation import data_paths
from mlrun.sweep.state import SweepState
from mlrun.sweep.trial import Trials
from mlrun.sweep.unstacked import keep_reason
from mlrun.tasks.assemble import assemble
from mlrun.tasks.needs import is_built_in_on_numpy
from mlrun.training.stackable import MIN_TRIALS

# Scheduling and starting a job takes about this long, so shorter trials share one, and longer ones run side by side.
_JOB_SECONDS = 120
_PROBED_BYTES = 2**26  # of data, which is all that is read on the machine that submits


def share_out(state: SweepState, numbers: Sequence[int]) -> list[Sequence[int]]:
    """The trials of each job. A stack that has begun stays together."""
    if not state.plan.stack:
        return [[number] for number in numbers]
    scheduler, jobs = Scheduler(state, numbers, workers=1), list[Sequence[int]]()
    while scheduler:
        trials, stack = scheduler.pop()
        size = len(trials) if stack or len(trials) == 1 else _trials_in_a_job(state, trials[0])
        jobs += in_parts(trials, size)
    return sorted(jobs, key=min)


def _trials_in_a_job(state: SweepState, number: int) -> int:
    def alone(reason: str) -> int:
        keep_reason(state.folder, reason)
        return 1

    if state.plan.sampler == "tpe":
        return alone("TPE gives each trial a job of its own")
    config = Trials(state).config(number, 1)
    if not is_built_in_on_numpy(config):
        return alone("only mlrun's own models on NumPy are built before their jobs, to see whether they can share one")
    if any(not os.path.isfile(path) or os.path.getsize(path) > _PROBED_BYTES for path in data_paths(config).values()):
        return alone("the data is too large to read before the jobs, to see whether trials can share one")
    try:
        with quietly():
            task = assemble(config, Path(config.runs_dir))
    except MlrunError:  # each job meets the same trouble, and reports it
        return 1
    if not task.stack_key() or task.stack_limit() == 1:
        return alone("the model is too large to gain from it")
    short = int(_JOB_SECONDS / (task.loop_settings.total_steps * step_seconds(task.stack_program())))
    return min(short, task.stack_limit()) if short >= 2 * MIN_TRIALS else alone("each trial is long enough for a job")


def train_in_job(state: SweepState, numbers: Sequence[int], threads: int, stop: StopRequest) -> None:
    """As a local worker would, until all have ended or a signal comes."""
    trials, scheduler = Trials(state), Scheduler(state, numbers, workers=1)
    while scheduler and not stop.number:
        run_assignment(trials, scheduler.pop(), threads, stop, JobChannel(scheduler.add))
        state.refresh(numbers)
