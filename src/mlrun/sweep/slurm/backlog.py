"""The trials that the user's limit on submitted jobs has left without a job.

A job whose trial has ended takes the next of them and requeues itself, which Slurm does not count as a submission.
Each is an empty file, and whoever removes that file has the trial.
"""

import contextlib
import json
import time
from pathlib import Path

from typing_extensions import TypedDict

from mlrun.files import read_regular, write_json
from mlrun.runs.record import has_record
from mlrun.runs.run import set_status
from mlrun.runs.tickets import Ticket, ticket_path, write_ticket
from mlrun.settings import Index, conforms
from mlrun.sweep.plan import trial_name, trial_number


class Turn(TypedDict):
    """What a requeued job is to run."""

    trial: Index
    restarts: Index  # the job's count as it begins that trial


class Backlog:
    def __init__(self, sweep: Path) -> None:
        self._sweep, self._folder = sweep, sweep / ".slurm" / "backlog"

    def numbers(self) -> list[int]:
        return sorted(trial_number(path.name) for path in self._folder.glob("t[0-9][0-9][0-9][0-9]"))

    def add(self, number: int) -> None:
        trial = self._sweep / trial_name(number)
        ticket_path(trial).unlink(missing_ok=True)
        if has_record(trial):
            set_status(trial, "queued")
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / trial.name).touch()

    def take(self, number: int) -> bool:
        """False if it was not waiting, or another process was first."""
        try:
            (self._folder / trial_name(number)).unlink()
        except FileNotFoundError:
            return False
        return True

    def assign(self, ticket: Ticket, restarts: int) -> int | None:
        """Gives the next trial to the job of this ticket."""
        number = next(filter(self.take, self.numbers()), None)
        if number is not None:
            write_json(self._turn_file(ticket.job), Turn(trial=number, restarts=restarts))
            write_ticket(self._sweep / trial_name(number), ticket._replace(submitted=time.time()))
        return number

    def turn_of(self, job: str) -> Turn | None:
        """None while the job is at the trial that it was submitted for."""
        with contextlib.suppress(FileNotFoundError):
            turn = json.loads(read_regular(self._turn_file(job)))
            return turn if conforms(turn, Turn) else None
        return None

    def _turn_file(self, job: str) -> Path:
        return self._folder / f"job-{job}.json"
