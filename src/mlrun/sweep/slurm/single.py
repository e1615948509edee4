"""`train` and `resume` with launcher=slurm: one run in one job."""

import dataclasses
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mlrun.config.launching import Slurm
from mlrun.config.schema import Config, Target, load_config
from mlrun.errors import InputError
from mlrun.experiment.changes import allowed_changes
from mlrun.files import write_atomically
from mlrun.redaction import conceal
from mlrun.runs import notes
from mlrun.runs.record import LIVE, has_record, pending_path
from mlrun.runs.run import Run, read_or_unstarted, read_run, set_status
from mlrun.runs.tickets import Queue, home_of, read_ticket
from mlrun.runs.writer import new_id
from mlrun.sweep.configs import engine_keys, layout_of
from mlrun.sweep.preflight import preflight
from mlrun.sweep.slurm.job import RunJob
from mlrun.sweep.slurm.submit import require_cluster, submit
from mlrun.sweep.slurm.waiting import Tail, record_loss, wait_for
from mlrun.sweep.snapshot import snapshot
from mlrun.tasks.kinds import PORTABLE, kind_of


def submit_new(config: Config, roots: Sequence[Path]) -> Run:
    """With a `run_id` that exists, the job continues that run."""
    assert isinstance(config.launcher, Slurm)
    folder = Path(config.runs_dir, config.run_id or new_id())
    require_cluster(config.launcher, _layout(config), folder)
    require_idle(folder)
    home, begun = home_of(folder), (folder / "run.json").exists()
    files = {}
    if not begun:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"run_id: {folder} already exists and is no run. Choose another run_id.")
        with preflight(roots) as checks:
            checks.check(config)
            require_cluster(config.launcher, layout_of(config, kind_of(config)), folder)
            files = snapshot(checks.code(), config.tree()["launcher"], folder.parent)
        if weights := checks.weights.get(config.trainer.init_from or ""):
            config = dataclasses.replace(config, trainer=dataclasses.replace(config.trainer, init_from=weights))
        shutil.rmtree(home, ignore_errors=True)
    try:
        for name, content in {**files, "config.yaml": config.to_yaml().encode()}.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(home / name, content)
    except OSError as error:
        raise InputError(f"Cannot create a run in {folder.parent}: {error.strerror}. Set runs_dir.") from error
    if begun:
        return _submit(folder, config, home / "config.yaml", [], [])
    names = {
        key: str(tree.get("_target_") or tree["name"]) for key in ("model", "data") if (tree := config.tree()[key])
    }
    set_status(folder, "queued", engine=engine_keys(config)["name"], notes=notes.merged([], notes.collected()), **names)
    try:
        return _submit(folder, config, home / "config.yaml", [home / "code"] if files else list(roots), [])
    except InputError:
        pending_path(folder).unlink()
        shutil.rmtree(home)
        raise


def config_on_resume(run: Run, overrides: Sequence[str]) -> Config:
    folder = run.dir if (run.dir / "run.json").exists() else home_of(run.dir)
    if not (folder / "config.yaml").exists() and (run.dir.parent / "plan.json").exists():
        raise InputError(f"{run.id} never began. Resume its sweep: mlrun resume {run.dir.parent}")
    return load_config(str(folder / "config.yaml"), overrides)[0]


def roots_as_submitted(folder: Path) -> list[Path]:
    code = home_of(folder) / "code"
    return [code if code.is_dir() else Path.cwd()]


def submit_again(run: Run, config: Config, overrides: Sequence[str]) -> Run:
    assert isinstance(config.launcher, Slurm)
    folder = run.dir
    require_cluster(config.launcher, _layout(config), folder)
    if (folder / "run.json").exists():
        allowed_changes(load_config(str(folder / "config.yaml"))[0], config, folder)
        return _submit(folder, config, None, [], list(overrides))
    path = home_of(folder) / "config.yaml"
    write_atomically(path, config.to_yaml().encode())
    return _submit(folder, config, path, roots_as_submitted(folder), [])


def require_idle(folder: Path) -> None:
    if not has_record(folder):
        return
    run = Queue().observed(read_run(folder))
    if run.record.is_sweep:
        raise InputError(f"{folder} is a sweep already. Choose another run_id.")
    if run.status in LIVE:
        raise InputError(f"{run.id} is still {run.status}. Stop it first with `mlrun cancel {folder}`.")


def _layout(config: Config) -> dict[str, Any]:
    """Without importing the user's code."""
    return layout_of(config, None if isinstance(config.model, Target) else PORTABLE)


def _submit(folder: Path, config: Config, file: Path | None, roots: list[Path], overrides: list[str]) -> Run:
    launcher = config.launcher
    assert isinstance(launcher, Slurm)
    completed = read_or_unstarted(folder).status == "completed"
    overrides = list(map(conceal, overrides))  # the job is stored beside the run
    job = RunJob(folder, str(Path.cwd()), launcher.cpus, launcher.max_requeues, file, roots, overrides, completed)
    submit([job], launcher, _layout(config), home_of(folder) / "logs", folder.name)
    return read_run(folder)


def follow(folder: Path, say: Callable[[str], None]) -> Run:
    """Passes on the job's log until the run has ended."""
    ticket = read_ticket(folder)
    assert ticket
    tail = Tail(folder, ticket)

    def look(queue: Queue) -> list[str]:
        status = queue.observed(read_run(folder)).status
        for line in tail.read():
            say(line)
        return [status]

    run = wait_for(look).observed(read_run(folder))
    record_loss(run)
    return run
