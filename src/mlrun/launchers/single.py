"""Starting or resuming one run: in this process, or as a job of its launcher."""

import dataclasses
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from mlrun.config.overrides import parse_overrides
from mlrun.config.schema import Config, load_config
from mlrun.errors import InputError
from mlrun.experiment.execute import Observer
from mlrun.experiment.resume import resume_run, saved_config
from mlrun.experiment.start import start_run
from mlrun.launchers.attempt import JobObserver, attempt
from mlrun.launchers.base import Launcher
from mlrun.launchers.job import Job
from mlrun.launchers.queue import Queue
from mlrun.launchers.snapshot import snapshot
from mlrun.launchers.submissions import job_home, read_submission, submission_path
from mlrun.launchers.submitting import submit
from mlrun.redaction import redact
from mlrun.runs import notes
from mlrun.runs.record import LIVE, has_record, pending_path
from mlrun.runs.run import Run, read_or_unstarted, read_run, set_status
from mlrun.runs.signals import StopRequest
from mlrun.runs.writer import new_id, require_vacant, write_files
from mlrun.tasks.changes import allowed_changes
from mlrun.tasks.needs import record_names, resources_of, with_threads
from mlrun.tasks.preflight import Preflight

log = logging.getLogger(__name__)

Submitted = Callable[[Run], Run]  # given a run whose job is queued, it may wait for the job


@dataclass(frozen=True, kw_only=True)
class RunJob(Job):
    config: str | None  # the file as it was submitted, or None to go on under the run's own
    roots: list[str]  # that the user's code is imported from
    overrides: list[str]
    completed_by: str | None  # the owner in the record of a run that had completed

    def _config(self) -> Config:
        return load_config(self.config or str(self.folder / "config.yaml"), self.overrides)[0]

    def _train(self, stop: StopRequest) -> Run:
        def train() -> Run:
            observer = JobObserver(self.folder, stop, verbose=True)
            if self.config is None:
                return resume_run(self.folder, self.overrides, observer)
            config = dataclasses.replace(self._config(), runs_dir=str(self.folder.parent), run_id=self.folder.name)
            if not (self.folder / "run.json").exists():
                config = with_threads(config, self.threads)
            return start_run(config, list(map(Path, self.roots)), observer)

        run = attempt(self.folder, train, stop)
        if run.record.owner == self.completed_by:  # a refused change leaves the run as it was
            return set_status(self.folder, "completed", run.error)
        return run


def for_one_run(config: Config, overrides: Sequence[str]) -> Config:
    """Refuses what was typed for a sweep, and drops what the file has for one."""
    for key in (each.key for each in parse_overrides(overrides)):
        if key.partition(".")[0] == "sweep" or key in ("launcher.workers", "launcher.max_parallel"):
            raise InputError(f"{key} does nothing for one run. Remove it, or use `mlrun sweep`.")
    if config.sweep.params or config.sweep.cases:
        log.warning("this trains one run, and leaves the config's sweep section to `mlrun sweep`.")
    return dataclasses.replace(config, sweep=type(config.sweep)())


def start(config: Config, roots: Sequence[Path], detach: bool, observer: Observer, submitted: Submitted) -> Run:
    """With a `run_id` that exists, this continues that run."""
    if config.launcher.has_queue or detach:
        return submitted(_submit_new(config, roots))
    if config.run_id:
        forget_job(Path(config.runs_dir, config.run_id))
    return start_run(config, roots, observer)


def resume(
    run: Run,
    overrides: Sequence[str],
    current_code: bool,
    detach: bool,
    observer: Observer,
    submitted: Submitted,
    job_class: type[RunJob] = RunJob,
) -> Run:
    folder, begun = run.dir, (run.dir / "run.json").exists()
    config = for_one_run(saved_config(folder if begun else job_home(folder), overrides), overrides)
    unchanged, submission = not overrides and not current_code, read_submission(folder)
    if unchanged and run.status in LIVE and submission and not submission.cancelled and Queue().holds(submission):
        return submitted(run)
    code = job_home(folder) / "code"
    roots = [code if code.is_dir() else Path.cwd()]
    if not (config.launcher.has_queue or detach) or (run.status == "completed" and not overrides):
        forget_job(folder)
        if begun:
            return resume_run(folder, overrides, observer, current_code)
        return start_run(dataclasses.replace(config, runs_dir=str(folder.parent), run_id=run.id), roots, observer)
    if current_code:
        raise InputError("A job runs the code as it was submitted. Use launcher=local without --detach.")
    _require_submittable(config, folder)
    if begun:
        allowed_changes(saved_config(folder), config, folder)
        return submitted(_submit(folder, config, overrides=overrides, job_class=job_class))
    write_files(job_home(folder), {"config.yaml": config.to_yaml().encode()})
    return submitted(_submit(folder, config, roots))


def _submit_new(config: Config, roots: Sequence[Path]) -> Run:
    launcher, folder = cast(Launcher, config.launcher), Path(config.runs_dir, config.run_id or new_id())
    _require_submittable(config, folder)
    home, begun, files = job_home(folder), (folder / "run.json").exists(), {}
    if not begun:
        require_vacant(folder, "run")
        with Preflight(roots) as checks:
            checks.check(config)
            launcher.check(resources_of(config), folder)
            code = checks.code()
            if launcher.code_globs is not None:
                files = snapshot(code, launcher.code_globs, folder.parent)
        if weights := checks.weights.get(config.trainer.init_from or ""):
            config = config.with_trainer(init_from=weights)
        shutil.rmtree(home, ignore_errors=True)
    try:
        write_files(home, {**files, "config.yaml": config.to_yaml().encode()})
    except OSError as error:
        raise InputError(f"Cannot create a run in {folder.parent}: {error.strerror}. Set runs_dir.") from error
    if begun:
        return _submit(folder, config, [])
    set_status(folder, "queued", notes=notes.merged([], notes.collected()), **record_names(config))
    try:
        return _submit(folder, config, [home / "code"] if files else roots)
    except InputError:
        pending_path(folder).unlink()
        shutil.rmtree(home)
        raise


def _submit(
    folder: Path,
    config: Config,
    roots: Sequence[Path] | None = None,
    overrides: Sequence[str] = (),
    job_class: type[RunJob] = RunJob,
) -> Run:
    """Given `roots`, the job trains the config in its home. Otherwise it resumes the run with the `overrides`."""
    run, home = read_or_unstarted(folder), job_home(folder)
    job = job_class(
        folder=folder,
        log=home / "logs" / f"{new_id('j')}.log",
        resources=resources_of(config, may_import=False),
        directory=str(Path.cwd()),
        config=None if roots is None else str(home / "config.yaml"),
        roots=list(map(str, roots or ())),
        overrides=list(map(redact, overrides)),  # the job is stored beside the run
        completed_by=run.record.owner if run.status == "completed" else None,
    )
    if refusal := submit(cast(Launcher, config.launcher), [job])[1]:
        raise refusal
    return read_run(folder)


def _require_submittable(config: Config, folder: Path) -> None:
    cast(Launcher, config.launcher).check(resources_of(config, may_import=False), folder)
    if has_record(folder):
        run = Queue().observed(read_run(folder))
        if run.record.is_sweep:
            raise InputError(f"{folder} is a sweep already. Choose another run_id.")
        if run.status in LIVE:
            raise InputError(f"{run.id} is still {run.status}. Stop it first with `mlrun cancel {folder}`.")


def forget_job(folder: Path) -> None:
    """Before a run trains in this process, where its death must not be blamed on an earlier job."""
    if has_record(folder) and read_submission(folder):
        status = Queue().observed(read_run(folder)).status
        if status == "queued":
            raise InputError(f"{folder.name} has a job in the queue. Stop it first with `mlrun cancel {folder}`.")
        if status != "running":
            submission_path(folder).unlink()
