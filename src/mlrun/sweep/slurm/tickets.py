"""Which job was submitted for a run, and what Slurm's queue adds to what the run's folder says."""

import dataclasses
import json
import time
from pathlib import Path
from typing import NamedTuple

from mlrun.files import write_json
from mlrun.runs.marks import read_or_unstarted
from mlrun.runs.run import Run
from mlrun.sweep.slurm import commands


class Ticket(NamedTuple):
    job: str
    cluster: str | None
    user: str
    log: str
    submitted: float
    cancelled: bool = False


def home_of(folder: Path) -> Path:
    """Where a run's job keeps its files: beside the run, whose own folder appears only when it begins."""
    return folder.parent / ".slurm" / folder.name


def ticket_path(folder: Path) -> Path:
    return folder.parent / ".slurm" / f"{folder.name}.ticket"


def read_ticket(folder: Path) -> Ticket | None:
    try:
        return Ticket(**json.loads(ticket_path(folder).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def write_ticket(folder: Path, ticket: Ticket) -> None:
    ticket_path(folder).parent.mkdir(exist_ok=True)
    write_json(ticket_path(folder), ticket._asdict())


class Queue:
    """One look at the queue, taken when it is first needed. Where Slurm cannot be asked, the folder's word stands."""

    def __init__(self) -> None:
        self.taken = time.time()
        self._states: dict[str, dict[str, str] | None] = {}

    def holds(self, ticket: Ticket) -> bool | None:
        """Whether the job is still waiting or running. None if that cannot be told from here."""
        if ticket.cluster != commands.cluster_name():
            return None
        if ticket.user not in self._states:
            self._states[ticket.user] = commands.job_states(ticket.user)
        states = self._states[ticket.user]
        return None if states is None else ticket.job in states or ticket.submitted > self.taken

    def observed(self, run: Run) -> Run:
        if run.status not in ("queued", "interrupted", "lost") or not (ticket := read_ticket(run.dir)):
            return run
        held = self.holds(ticket)
        if held and not ticket.cancelled:  # between two attempts of a requeued job
            return dataclasses.replace(run, status="queued")
        if held is False and run.status != "interrupted":
            run = read_or_unstarted(run.dir)  # the job may have ended well since the first look
            if run.status in ("queued", "lost"):
                return Run(run.dir, "lost", {**run._record, "error": run.error or _cause(ticket)})
        return run


def _cause(ticket: Ticket) -> str:
    try:
        with open(ticket.log, "rb") as file:
            file.seek(max(0, file.seek(0, 2) - 2000))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except OSError:
        return f"Job {ticket.job} left the queue without a log. It was cancelled, or its node cannot see this folder."
    return f"Job {ticket.job} ended without saving. Its log, {ticket.log}, ends: {''.join(lines[-1:])}"
