"""Reading run folders. Nothing here loads NumPy or executes anything from a folder."""

import contextlib
import json
import logging
import os
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlrun.errors import InputError, suggest
from mlrun.files import is_file, read_regular
from mlrun.runs.lock import is_locked
from mlrun.runs.validation import require_sound

log = logging.getLogger(__name__)

FORMAT = 1
HEARTBEAT_SECONDS = 10
LOST_AFTER_SECONDS = 60
PENDING = ".pending"  # beside the runs: a record for each one that has no folder yet


@dataclass(frozen=True)
class Run:
    """A run as its folder stood when it was read."""

    dir: Path
    status: str
    _record: dict[str, Any] = field(repr=False)

    @property
    def id(self) -> str:
        return self.dir.name

    @property
    def step(self) -> int:
        return self._record["step"]

    @property
    def metrics(self) -> dict[str, float | None]:
        """The last value of each metric, by names such as "val/loss"."""
        return self._record["metrics"]

    @property
    def best(self) -> dict[str, Any] | None:
        """The `step` and `metrics` of the best checkpoint."""
        return self._record["best"]

    @property
    def error(self) -> str | None:
        return self._record.get("error")

    @property
    def engine(self) -> str:
        return self._record["engine"]

    @property
    def simulated(self) -> bool:
        return self._record["simulated"]

    @property
    def tags(self) -> list[str]:
        return self._record.get("tags", [])


def read_run(folder: Path) -> Run:
    folder = Path(os.path.abspath(folder))
    record = read_record(folder)
    if record["status"] == "running" and not is_alive(folder, record):
        record = read_record(folder)  # it may have ended between the two looks
        return Run(folder, "lost" if record["status"] == "running" else record["status"], record)
    return Run(folder, record["status"], record)


def pending_path(folder: Path) -> Path:
    return folder.parent / PENDING / f"{folder.name}.json"


def has_record(folder: Path) -> bool:
    # The pending record goes only once run.json has come, so in this order one of them is seen.
    return is_file(pending_path(folder)) or is_file(folder / "run.json")


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    try:
        record = json.loads(_record_bytes(folder))
    except OSError as error:
        raise InputError(f"{folder} is not a run folder: cannot read its run.json ({error.strerror}).") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not JSON. Restore it from a copy.") from error
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise InputError(f"{path} was not written by mlrun: it has no format number.")
    if record["format"] > FORMAT:
        raise InputError(f"{folder} has format {record['format']}, and this mlrun reads up to {FORMAT}. Upgrade mlrun.")
    require_sound(record, path)
    return record


def _record_bytes(folder: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return read_regular(folder / "run.json")
    with contextlib.suppress(FileNotFoundError):
        return read_regular(pending_path(folder))
    return read_regular(folder / "run.json")  # it may have come between the two looks


def is_alive(folder: Path, record: dict[str, Any]) -> bool:
    """Whether the process that marked the run as running still is."""
    locked = is_locked(folder) if record["host"] == socket.gethostname() else None
    return has_pulse(record) if locked is None else locked


def has_pulse(record: dict[str, Any]) -> bool:
    # One from the future proves no more than an old one, and would keep a dead run running until the clock got there.
    return abs(time.time() - record["heartbeat"]) < LOST_AFTER_SECONDS


def engine_label(name: str, simulated: bool) -> str:
    return name + " (simulated)" * simulated


def summary(run: Run) -> dict[str, Any]:
    """What `--json` prints of a run."""
    shown = {key: run._record[key] for key in ("engine", "simulated", "step", "metrics", "best")}
    shown |= {key: run._record[key] for key in ("baseline", "notes") if run._record.get(key)}
    return {"id": run.id, "dir": str(run.dir), "status": run.status, **shown} | (
        {"error": run.error} if run.error else {}
    )


def list_runs(runs_dir: Path) -> tuple[list[Run], list[InputError]]:
    """The runs and sweeps from oldest to newest, and why each other folder is none."""
    runs, problems = [], []
    for name in _folder_names(runs_dir):
        try:
            runs.append(read_run(runs_dir / name))
        except InputError as problem:
            problems.append(problem)
    return sorted(runs, key=lambda run: (run._record["created"], run.id)), problems


def find_run(reference: str, runs_dir: Path) -> Run:
    """A single run that has begun."""
    run = find_run_or_sweep(reference, runs_dir)
    if run._record.get("kind") == "sweep":
        trial = run._record.get("winner") or "t0000"
        raise InputError(f"{run.id} is a sweep. Name one of its trials, such as {run.dir / trial}.")
    if not (run.dir / "run.json").exists():
        raise InputError(f"{run.id} has not begun: it is {run.status}. {run.error or ''}".strip())
    return run


def find_run_or_sweep(reference: str, runs_dir: Path) -> Run:
    """By folder, id, a unique prefix of an id, or `latest`. A trial is SWEEP/TRIAL."""
    from mlrun.runs.tickets import Queue  # which reads runs itself

    return Queue().observed(_find(reference, runs_dir))


def _find(reference: str, runs_dir: Path) -> Run:
    names = _folder_names(runs_dir)
    if has_record(Path(reference)):
        return read_run(Path(reference))
    if reference in names or (reference and has_record(runs_dir / reference)):
        return read_run(runs_dir / reference)
    if reference == "latest" and (runs := list_runs(runs_dir)[0]):
        if runs[-1]._record["created"] > time.time() + LOST_AFTER_SECONDS:
            log.warning("%s is the latest only by a clock that was ahead of this one. Check `mlrun ls`.", runs[-1].id)
        return runs[-1]
    sweep, _, trial = reference.partition("/")
    if sweep and trial and (sweep == "latest" or any(name.startswith(sweep) for name in names)):
        return _find(trial, _find(sweep, runs_dir).dir)
    matches = [name for name in names if reference and name.startswith(reference)]
    if len(matches) == 1:
        return read_run(runs_dir / matches[0])
    if matches:
        raise InputError(f"'{reference}' starts {len(matches)} ids, such as {matches[-1]}. Give more of the id.")
    hint = suggest(reference, names[-8:], "runs") if names else "If runs are kept elsewhere, give the run's folder."
    raise InputError(f"There is no run '{reference}' in {runs_dir}. {hint}")


def _folder_names(runs_dir: Path) -> list[str]:
    try:
        with os.scandir(runs_dir) as entries:
            names = {entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(".")}
        pending = {path.stem for path in (runs_dir / PENDING).glob("*.json")}
        # A sweep's folder also holds its code and logs.
        return sorted(pending | (names - {"code", "logs"} if (runs_dir / "plan.json").exists() else names))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot list the runs in {runs_dir}: {error.strerror}.") from error
