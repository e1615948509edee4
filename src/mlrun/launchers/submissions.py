"""The record of which job was submitted for a run."""

import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from mlrun.files import read_regular, write_json
from mlrun.runs.writer import JOBS

JOB_ID = re.compile(r"[A-Za-z0-9][\w.:@-]*")


class Submission(NamedTuple):
    job: str  # the id that the launcher gave
    cluster: str | None  # None if the launcher did not say, and then any cluster is asked
    user: str
    log: str
    submitted: float
    cancelled: bool = False
    launcher: str = "slurm"


def job_home(folder: Path) -> Path:
    """Where a run's job keeps its files: beside the run, whose own folder appears only when it begins."""
    return folder.parent / JOBS / folder.name


def submission_path(folder: Path) -> Path:
    return folder.parent / JOBS / f"{folder.name}.ticket"


def read_submission(folder: Path) -> Submission | None:
    """None unless it is well formed: the folder may be someone else's, and its words reach a launcher's commands."""
    try:
        found = Submission(**json.loads(read_regular(submission_path(folder))))
        named = JOB_ID.fullmatch(found.job) and re.fullmatch(r"\d+", found.user) and JOB_ID.fullmatch(found.launcher)
    except (OSError, ValueError, TypeError):
        return None
    typed = isinstance(found.log, str) and found.log.isprintable() and isinstance(found.submitted, int | float)
    return found if named and typed else None


def write_submission(folder: Path, submission: Submission) -> None:
    submission_path(folder).parent.mkdir(exist_ok=True)
    write_json(submission_path(folder), submission._asdict())


def is_cancelled(folder: Path) -> bool:
    submission = read_submission(folder)
    return submission is not None and submission.cancelled


def others_submitted(folders: Collection[Path]) -> Iterator[tuple[Path, Submission]]:
    """The other runs beside these whose submission stands."""
    for parent in {folder.parent for folder in folders}:
        for path in (parent / JOBS).glob("*.ticket"):
            other = parent / path.stem
            if other not in folders and (submission := read_submission(other)) and not submission.cancelled:
                yield other, submission


def own_log(folder: Path, submission: Submission) -> Path | None:
    """The job's log, if it is a plain file beside the run. A stranger's record could name any file of the reader's."""
    path = Path(os.path.realpath(submission.log))
    return path if path.is_relative_to(folder.parent.resolve()) and path.is_file() else None
