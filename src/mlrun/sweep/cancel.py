"""Stopping a run or a sweep, wherever it runs, with its checkpoints saved."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from mlrun.errors import InputError, RunError
from mlrun.runs import slurm
from mlrun.runs.record import LIVE
from mlrun.runs.run import Run, read_or_unstarted, set_status
from mlrun.runs.tickets import Queue, Ticket, read_ticket, write_ticket
from mlrun.runs.writer import ask_to_stop
from mlrun.sweep.leaderboard import publish
from mlrun.sweep.plan import trial_name
from mlrun.sweep.slurm.backlog import Backlog
from mlrun.sweep.state import SweepState


def cancel(run: Run, seconds: float) -> bool:
    """Returns once all has stopped, with whether anything was queued or running."""
    deadline = time.monotonic() + seconds
    try:
        if not run.record.is_sweep:
            return _withdraw(run.dir.parent, run.id) or _stop([run.dir], deadline)
        driven = _stop([run.dir], deadline)  # a local driver stops its own workers
        withdrawn = _withdraw(run.dir)  # first, so that no job takes another trial
        state = SweepState(run.dir).refresh()
        trials = [state.trial_folder(n) for n in state.unfinished() if not state.trials[n].error]
        if not _stop(trials, deadline) and not withdrawn:
            return driven
        set_status(run.dir, state.refresh().outcome(), **publish(state))
    except OSError as error:
        raise InputError(f"Cannot write to {run.dir}: {error.strerror}. Only its owner can cancel it.") from error
    return True


def _withdraw(sweep: Path, only: str | None = None) -> bool:
    """Whether any trial was waiting for a job."""
    backlog = Backlog(sweep)
    taken = [number for number in backlog.numbers() if only in (None, trial_name(number)) and backlog.take(number)]
    for number in taken:
        set_status(sweep / trial_name(number), "interrupted")
    return bool(taken)


def _stop(folders: Sequence[Path], deadline: float) -> bool:
    queue = Queue()
    live = [run for run in map(queue.observed, map(read_or_unstarted, folders)) if run.status in LIVE]
    tickets = {run.dir: ticket for run in live if (ticket := read_ticket(run.dir))}
    live = [run for run in live if run.status == "running" or run.dir in tickets]
    # A job reads this before it starts or requeues, so that cancelling works even where Slurm cannot be asked.
    for folder, ticket in tickets.items():
        write_ticket(folder, ticket._replace(cancelled=True))
    held = [ticket for ticket in tickets.values() if queue.holds(ticket) and _is_ours(ticket)]
    _scancel(held, "--state=PENDING")
    # Those that run are asked through their folders, since scancel would kill a slow save.
    _await_saves([run.dir for run in live], deadline)
    _scancel(held)
    while any(map(Queue().holds, held)) and time.monotonic() < deadline:
        time.sleep(0.5)
    for folder in tickets:
        if read_or_unstarted(folder).status in ("queued", "lost"):
            set_status(folder, "interrupted")
    return bool(live)


def _is_ours(ticket: Ticket) -> bool:
    """A ticket that names no cluster may be of another, where the same id is another job."""
    if ticket.cluster:
        return True
    return os.path.dirname(ticket.log) in (slurm.call("scontrol", "show", "job", ticket.job) or "")


def _await_saves(folders: Sequence[Path], deadline: float) -> None:
    asked = set()
    while running := [run for run in map(read_or_unstarted, folders) if run.status == "running"]:
        for run in running:
            if run.record.owner not in asked:
                asked.add(run.record.owner)
                ask_to_stop(run)
        if time.monotonic() > deadline:
            late = running[0]
            raise RunError(
                f"{late.id} has been asked to stop, but process {late.record.pid} on {late.record.host} is "
                "still in its step. It will save and stop after that; `mlrun show` tells when."
            )
        folders = [run.dir for run in running]
        time.sleep(0.1)


def _scancel(tickets: Sequence[Ticket], *options: str) -> None:
    for start in range(0, len(tickets), 500):
        slurm.call("scancel", "--quiet", *options, *(ticket.job for ticket in tickets[start : start + 500]))
