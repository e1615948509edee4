"""`mlrun.train`, `mlrun.resume` and `mlrun.fork`."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path

from mlrun.config.schema import load_config
from mlrun.config.user_code import roots_for
from mlrun.errors import InputError, RunError
from mlrun.experiment.execute import Observer
from mlrun.experiment.fork import fork_run
from mlrun.experiment.resume import resume_run
from mlrun.experiment.start import start_run
from mlrun.runs import notes
from mlrun.runs.run import Run, find_run


def train(conf: str | os.PathLike[str] | None, overrides: Sequence[str] = ()) -> Run:
    """Trains as `mlrun train conf=... key=value ...` does, and returns the finished run.

    Raises InputError for a bad config or data, and RunError for a run that fails.
    """
    with notes.collecting():
        config, folder = load_config(None if conf is None else os.fspath(conf), _listed(overrides))
        if config.launcher.has_queue:
            raise InputError("mlrun.train runs in this process. Use the mlrun command, or add launcher=local.")
        return _finished(start_run(config, roots_for(folder), Observer()))


def resume(run: Run | str | os.PathLike[str], overrides: Sequence[str] = ()) -> Run:
    """Continues a run as `mlrun resume` does, and returns it finished."""
    folder = run.dir if isinstance(run, Run) else find_run(os.fspath(run), Path("runs")).dir
    return _finished(resume_run(folder, _listed(overrides), Observer()))


def fork(run: Run | str | os.PathLike[str], overrides: Sequence[str] = (), step: int | None = None) -> Run:
    """Trains a new run from a checkpoint as `mlrun fork` does, and returns it finished."""
    source = find_run(os.fspath(run.dir if isinstance(run, Run) else run), Path("runs"))
    forked = fork_run(source, step, _listed(overrides), lambda new, changes: resume_run(new.dir, changes, Observer()))
    return _finished(forked)


def _listed(overrides: Sequence[str]) -> list[str]:
    if isinstance(overrides, str | dict):
        raise TypeError('overrides must be a list such as ["seed=1", "optimizer.lr=1e-3"]')
    return list(overrides)


def _finished(run: Run) -> Run:
    if run.status == "failed":
        raise RunError(f"{run.dir} failed. {run.error}")
    if run.status == "interrupted" and (received := run.record.signal):
        signal.raise_signal(received)  # the checkpoint is saved; now it does what it would have done
    return run
