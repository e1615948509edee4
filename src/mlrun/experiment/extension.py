"""Resuming with another length. A run whose schedule ends in a decay goes back to before it, and so is as if it had
always been that long."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.runs.record import RunRecord
from mlrun.tasks.task import Task

log = logging.getLogger(__name__)


def before_decay(task: Task, record: RunRecord, checkpoints: Checkpoints, newest: Checkpoint) -> Checkpoint:
    """The checkpoint to go on from. `record` is of the run as it was."""
    settings = task.loop_settings
    if settings.total_steps == record.total_steps:
        return newest
    shared = newest.step  # of its steps, those that the new schedule gives the same rates
    if record.branch_step is not None and settings.branch_step is not None:
        shared = min(shared, record.branch_step, settings.branch_step)
    longer = settings.total_steps > (record.total_steps or 0)
    if longer and shared < newest.step and (found := checkpoints.newest_up_to(shared)):
        from mlrun.runs.trackers.wandb import forget_tracked_run

        log.warning("The run is now longer, so it goes back to step %d, before its rate began to decay.", found.step)
        if newest.step == record.total_steps:
            checkpoints.set_aside(newest.step)
        forget_tracked_run(checkpoints.folder.parent)
        return found
    if shared < newest.step or (task.optimization and task.optimization.schedule.follows_length):
        log.warning("The schedule now spans the new length, so the rate jumps at step %d.", newest.step + 1)
    return newest


def redated(changes: Iterable[Mapping[str, Any]], step: int) -> list[dict[str, Any]]:
    """The changes of a run that goes back to `step`: the later ones are in its config, and so hold from there."""
    return [{**change, "step": min(change["step"], step)} for change in changes]
