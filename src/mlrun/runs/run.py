"""Finding and reading run folders. Nothing here loads NumPy or executes anything from a folder."""

import logging
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlrun.errors import InputError, suggest
from mlrun.files import is_file, write_json
from mlrun.runs.record import LOST_AFTER_SECONDS, PENDING, RunRecord, has_record, pending_path, read_record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run as its folder stood when it was read."""

    dir: Path
    status: str
    record: RunRecord = field(repr=False)

    @property
    def id(self) -> str:
        return self.dir.name

    @property
    def step(self) -> int:
        return self.record.step

    @property
    def metrics(self) -> dict[str, float | None]:
        """The last value of each metric, by names such as "val/loss"."""
        return self.record.metrics

    @property
    def best(self) -> dict[str, Any] | None:
        """The `step` and `metrics` of the best checkpoint."""
        return None if self.record.best is None else dict(self.record.best)

    @property
    def error(self) -> str | None:
        return self.record.error

    @property
    def engine(self) -> str:
        return self.record.engine

    @property
    def simulated(self) -> bool:
        return self.record.simulated

    @property
    def tags(self) -> list[str]:
        return self.record.tags


def read_run(folder: Path, job_is_live: bool | None = None) -> Run:
    folder = Path(os.path.abspath(folder))
    record = read_record(folder)
    status = record.current_status(folder, job_is_live)
    if record.status == "running" and status != "running":  # it may have ended between the two looks
        record = read_record(folder)
        status = record.current_status(folder, job_is_live)
    return Run(folder, status, record)


def unstarted(folder: Path, status: str = "queued", error: str | None = None) -> Run:
    return Run(folder, status, RunRecord.new(status=status, error=error))


def read_or_unstarted(folder: Path) -> Run:
    return read_run(folder) if has_record(folder) else unstarted(folder)


def amended(run: Run, status: str | None = None, **facts: Any) -> Run:
    """The run with what is known besides its record. Nothing is written."""
    return Run(run.dir, status or run.status, run.record.updated(**facts))


def set_status(folder: Path, status: str, error: str | None = None, **facts: Any) -> Run:
    """Leaves a running run as it is. One without a folder gets a pending record, since only its start makes that."""
    run = read_or_unstarted(folder)
    if run.status == "running":
        return run
    path = folder / "run.json" if is_file(folder / "run.json") else pending_path(folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    record = run.record.updated(status=status, error=error, **facts)
    write_json(path, record.document())
    return Run(run.dir, status, record)


def summary(run: Run) -> dict[str, Any]:
    """What `--json` prints of a run."""
    shown = {key: getattr(run, key) for key in ("status", "engine", "simulated", "step", "metrics", "best")}
    optional = {key: value for key in ("baseline", "notes", "error") if (value := getattr(run.record, key))}
    return {"id": run.id, "dir": str(run.dir), **shown, **optional}


def list_runs(runs_dir: Path) -> tuple[list[Run], list[InputError]]:
    """The runs and sweeps from oldest to newest, and why each other folder is none."""
    runs, problems = [], []
    for name in _folder_names(runs_dir):
        try:
            runs.append(read_run(runs_dir / name))
        except InputError as problem:
            problems.append(problem)
    return sorted(runs, key=lambda run: (run.record.created, run.id)), problems


def find_run(reference: str, runs_dir: Path) -> Run:
    return require_begun(read_run(find_folder(reference, runs_dir)))


def require_begun(run: Run) -> Run:
    """Refuses a sweep, and a run that has not begun."""
    if run.record.is_sweep:
        trial = run.record.winner or "t0000"
        raise InputError(f"{run.id} is a sweep. Name one of its trials, such as {run.dir / trial}.")
    if not (run.dir / "run.json").exists():
        raise InputError(f"{run.id} has not begun: it is {run.status}. {run.error or ''}".strip())
    return run


def find_folder(reference: str, runs_dir: Path) -> Path:
    """By folder, id, a unique prefix of an id, or `latest`. A trial is SWEEP/TRIAL."""
    names = _folder_names(runs_dir)
    if has_record(Path(reference)):
        return Path(reference)
    if reference in names or (reference and has_record(runs_dir / reference)):
        return runs_dir / reference
    if reference == "latest" and (runs := list_runs(runs_dir)[0]):
        if runs[-1].record.created > time.time() + LOST_AFTER_SECONDS:
            log.warning("%s is the latest only by a clock that was ahead of this one. Check `mlrun ls`.", runs[-1].id)
        return runs[-1].dir
    sweep, _, trial = reference.partition("/")
    if sweep and trial and (sweep == "latest" or any(name.startswith(sweep) for name in names)):
        return find_folder(trial, find_folder(sweep, runs_dir))
    matches = [name for name in names if reference and name.startswith(reference)]
    if len(matches) == 1:
        return runs_dir / matches[0]
    if matches:
        raise InputError(f"'{reference}' starts {len(matches)} ids, such as {matches[-1]}. Give more of the id.")
    hint = suggest(reference, names, "runs") if names else "If runs are kept elsewhere, give the run's folder."
    if len(names) > 8 and not hint.endswith("?"):
        hint = "`mlrun ls` lists them."
    sweeps = [name for name in names if has_record(runs_dir / name / reference)] if reference[1:].isdecimal() else []
    if sweeps:
        newest = max(sweeps, key=lambda name: (runs_dir / name).stat().st_mtime)
        hint = f"A trial is named with its sweep. Did you mean '{newest}/{reference}'?"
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
