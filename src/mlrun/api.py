"""`mlrun.train`, `mlrun.resume` and `mlrun.fork`."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path

from mlrun.config.schema import Config, load_config
from mlrun.config.user_code import roots_for
from mlrun.errors import InputError, RunError
from mlrun.experiment.execute import Observer
from mlrun.experiment.fork import fork_run
from mlrun.experiment.resume import resume_run, saved_config
from mlrun.experiment.start import start_run
from mlrun.launchers.single import for_one_run, forget_job
from mlrun.runs import notes
from mlrun.runs.record import is_trial
from mlrun.runs.run import Run, find_run


def train(conf: str | os.PathLike[str] | None, overrides: Sequence[str] = ()) -> Run:
    """Trains as `mlrun train conf=... key=value ...` does, and returns the finished run.

    Raises InputError for a bad config or data, and RunError for a run that fails.
    """
    with notes.collecting():
        overrides = _listed(overrides)
        config, folder = load_config(None if conf is None else os.fspath(conf), overrides)
        _refuse_a_queue(config)
        config = for_one_run(config, overrides)
        if config.run_id:
            forget_job(Path(config.runs_dir, config.run_id))
        return _finished(start_run(config, roots_for(folder), Observer()))


def resume(run: Run | str | os.PathLike[str], overrides: Sequence[str] = ()) -> Run:
    """Continues a run as `mlrun resume` does, and returns it finished."""
    return _finished(_go_on(_found(run), _listed(overrides)))


def fork(run: Run | str | os.PathLike[str], overrides: Sequence[str] = (), step: int | None = None) -> Run:
    """Trains a new run from a checkpoint as `mlrun fork` does, and returns it finished."""
    return _finished(fork_run(_found(run), step, _listed(overrides), _go_on))


def _go_on(run: Run, overrides: Sequence[str]) -> Run:
    """In this process, even if the run has been a job so far."""
    if overrides:
        config = for_one_run(saved_config(run.dir, overrides), overrides)
        if any(each.lstrip("+").startswith("launcher") for each in overrides):
            _refuse_a_queue(config)
    forget_job(run.dir)
    resumed = resume_run(run.dir, overrides, Observer())
    if is_trial(run.dir) and not resumed.record.on_worker_rank:
        from mlrun.sweep.leaderboard import republish

        republish(run.dir)
    return resumed


def _refuse_a_queue(config: Config) -> None:
    if config.launcher.has_queue:
        raise InputError("From Python, a run trains in this process. Use the mlrun command, or give launcher=local.")


def _found(run: Run | str | os.PathLike[str]) -> Run:
    return find_run(os.fspath(run.dir if isinstance(run, Run) else run), Path("runs"))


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
