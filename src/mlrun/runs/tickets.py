"""Which job was submitted for a run, and what Slurm's queue adds to what the run's folder says."""

import contextlib
import functools
import json
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from mlrun.files import read_regular, write_json
from mlrun.runs import slurm
from mlrun.runs.run import Run, amended, read_or_unstarted

# srun has the last word in a log, but of its lines only an error other than an exit code explains anything.
_SRUNS_CHATTER = re.compile(r"srun: (?!error)|srun: .*Exited with exit code")


class Ticket(NamedTuple):
    job: str
    cluster: str | None  # None if Slurm did not say, and then any cluster is asked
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
    """None unless it is well formed: the folder may be someone else's, and its words reach Slurm's commands."""
    try:
        ticket = Ticket(**json.loads(read_regular(ticket_path(folder))))
        named = re.fullmatch(r"\d+(_\d+)?", ticket.job) and re.fullmatch(r"\d+", ticket.user)
    except (OSError, ValueError, TypeError):
        return None
    typed = isinstance(ticket.log, str) and ticket.log.isprintable() and isinstance(ticket.submitted, int | float)
    return ticket if named and typed else None


def write_ticket(folder: Path, ticket: Ticket) -> None:
    ticket_path(folder).parent.mkdir(exist_ok=True)
    write_json(ticket_path(folder), ticket._asdict())


class Queue:
    """One look at the queue, taken when it is first needed. Where Slurm cannot be asked, the folder's word stands."""

    def __init__(self) -> None:
        self.taken = time.time()
        self.pending: dict[Path, tuple[Run, slurm.Listed]] = {}  # of the runs that have been observed
        self.unseen: dict[Path, Ticket] = {}  # of the queued runs whose jobs Slurm has said nothing about
        self._jobs: dict[str, dict[str, slurm.Listed] | None] = {}

    def holds(self, ticket: Ticket) -> bool | None:
        """Whether the job is still waiting or running. None if that cannot be told from here."""
        if ticket.cluster and ticket.cluster != self._cluster:
            return None
        if ticket.user not in self._jobs:
            self._jobs[ticket.user] = slurm.jobs_of(ticket.user)
        jobs = self._jobs[ticket.user]
        return None if jobs is None else ticket.job in jobs or ticket.submitted > self.taken

    def observed(self, run: Run) -> Run:
        if run.status not in ("queued", "interrupted", "lost") or not (ticket := read_ticket(run.dir)):
            return run
        held = self.holds(ticket)
        if held is None and run.status == "queued":
            self.unseen[run.dir] = ticket
        if held and not ticket.cancelled:  # between two attempts of a requeued job
            job = (self._jobs[ticket.user] or {}).get(ticket.job)
            if job and job.state == "PENDING":
                self.pending[run.dir] = run, job
            return amended(run, "queued")
        if held is False and run.status != "interrupted":
            run = read_or_unstarted(run.dir)  # the job may have ended well since the first look
            if run.status in ("queued", "lost"):
                return amended(run, "lost", error=run.error or _cause(run.dir, ticket))
        return run

    @functools.cached_property
    def _cluster(self) -> str | None:
        return slurm.cluster_name()


def own_log(folder: Path, ticket: Ticket) -> Path | None:
    """The job's log, if it is a plain file beside the run. A ticket could name any file of the reader's."""
    path = Path(os.path.realpath(ticket.log))
    return path if path.is_relative_to(folder.parent.resolve()) and path.is_file() else None


def _cause(folder: Path, ticket: Ticket) -> str:
    if log := own_log(folder, ticket):
        with contextlib.suppress(OSError), log.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 2000))
            lines = file.read().decode(errors="replace").strip().splitlines()
            telling = [line for line in lines if not _SRUNS_CHATTER.match(line)] or lines
            return f"Job {ticket.job} ended without saving. Its log, {ticket.log}, ends: {''.join(telling[-1:])}"
    return f"Job {ticket.job} left the queue without a log. It was cancelled, or its node cannot see this folder."
