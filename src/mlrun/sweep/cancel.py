"""Stopping a run or a sweep, wherever it runs, with its checkpoints saved."""

import time
from pathlib import Path

from mlrun.errors import InputError
from mlrun.launchers.backlog import Backlog
from mlrun.launchers.stopping import stop_runs
from mlrun.runs.run import Run, set_status
from mlrun.sweep.leaderboard import conclude
from mlrun.sweep.state import SweepState


def cancel(run: Run, seconds: float) -> bool:
    """Returns once all has stopped, with whether anything was queued or running."""
    deadline = time.monotonic() + seconds
    try:
        if not run.record.is_sweep:
            return _withdraw(run.dir.parent, run.id) or stop_runs([run.dir], deadline)
        driven = stop_runs([run.dir], deadline)  # a local driver stops its own workers
        withdrawn = _withdraw(run.dir)  # first, so that no job takes another trial
        state = SweepState(run.dir).refresh()
        trials = [state.trial_folder(n) for n in state.unfinished() if not state.trials[n].error]
        if not stop_runs(trials, deadline) and not withdrawn:
            return driven
        conclude(state.refresh())
    except OSError as error:
        raise InputError(f"Cannot write to {run.dir}: {error.strerror}. Only its owner can cancel it.") from error
    return True


def _withdraw(sweep: Path, only: str | None = None) -> bool:
    """Whether any trial was waiting for a job."""
    backlog = Backlog(sweep)
    taken = [name for name in backlog.names() if only in (None, name) and backlog.take(name)]
    for name in taken:
        set_status(sweep / name, "interrupted")
    return bool(taken)
