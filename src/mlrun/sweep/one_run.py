"""Starting or resuming one run where its launcher says: in this process, or as a Slurm job."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from mlrun.config.schema import Config
from mlrun.errors import InputError
from mlrun.experiment.execute import Observer
from mlrun.experiment.resume import resume_run
from mlrun.experiment.start import start_run
from mlrun.runs.record import has_record
from mlrun.runs.run import Run, read_run
from mlrun.runs.tickets import Queue, read_ticket, ticket_path
from mlrun.sweep.leaderboard import republish

log = logging.getLogger(__name__)

Submitted = Callable[[Run], Run]  # given a run whose job is queued, it may wait for the job


def for_one_run(config: Config, overrides: Sequence[str], detach: bool) -> Config:
    """Refuses what was typed for a sweep, and drops what the file has for one."""
    for key in (each.lstrip("+").partition("=")[0] for each in overrides):
        if key.partition(".")[0] == "sweep" or key in ("launcher.workers", "launcher.max_parallel"):
            raise InputError(f"{key} does nothing for one run. Remove it, or use `mlrun sweep`.")
    if detach and config.launcher.name != "slurm":
        raise InputError("--detach is for launcher=slurm. On this machine, use nohup or tmux.")
    if config.sweep.params or config.sweep.cases:
        log.warning("this trains one run, and leaves the config's sweep section to `mlrun sweep`.")
    return dataclasses.replace(config, sweep=type(config.sweep)())


def start(config: Config, roots: Sequence[Path], observer: Observer, submitted: Submitted) -> Run:
    if config.launcher.name == "slurm":
        from mlrun.sweep.slurm.single import submit_new

        return submitted(submit_new(config, roots))
    if config.run_id:
        _refuse_queued(Path(config.runs_dir, config.run_id))
    return start_run(config, roots, observer)


def resume(
    run: Run, overrides: Sequence[str], current_code: bool, detach: bool, observer: Observer, submitted: Submitted
) -> Run:
    from mlrun.sweep.slurm import single

    config = for_one_run(single.config_on_resume(run, overrides), overrides, detach)
    if config.launcher.name == "slurm" and (run.status != "completed" or overrides):
        if current_code:
            raise InputError("A job runs the code as it was submitted. Add launcher=local, or train a new run.")
        ticket = read_ticket(run.dir)
        if not overrides and ticket and not ticket.cancelled and Queue().holds(ticket):
            return submitted(run)
        single.require_idle(run.dir)
        return submitted(single.submit_again(run, config, overrides))
    _refuse_queued(run.dir)
    if (run.dir / "run.json").exists():
        resumed = resume_run(run.dir, overrides, observer, current_code)
        if not resumed.record.followed:
            republish(run.dir)
        return resumed
    config = dataclasses.replace(config, runs_dir=str(run.dir.parent), run_id=run.id)
    return start_run(config, single.roots_as_submitted(run.dir), observer)


def _refuse_queued(folder: Path) -> None:
    if has_record(folder) and read_ticket(folder):
        if Queue().observed(read_run(folder)).status == "queued":
            raise InputError(f"{folder.name} has a job in the queue. Stop it first with `mlrun cancel {folder}`.")
        if read_run(folder).status != "running":
            ticket_path(folder).unlink()  # or a later death would be laid at that job's door
