"""Beginning a run, or only checking that one could begin."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlrun.config.schema import Config
from mlrun.config.user_code import imported_files, importing_from
from mlrun.data.holdout import RowSettings
from mlrun.errors import InputError, users_code
from mlrun.experiment.data_facts import data_facts
from mlrun.experiment.execute import Observer, execute
from mlrun.experiment.external import begin_external, dry_run_external
from mlrun.experiment.ranks import on_every_rank, require_launcher
from mlrun.experiment.resume import continue_run, launch_facts, saved_config
from mlrun.experiment.signals import catching_signals
from mlrun.experiment.source_checksum import source_checksum
from mlrun.files import to_json
from mlrun.runs import notes
from mlrun.runs.provenance import git_state
from mlrun.runs.record import code_record
from mlrun.runs.run import Run, read_or_unstarted, read_run
from mlrun.runs.writer import RunWriter, new_id, require_vacant
from mlrun.tasks.assemble import assemble, external_task
from mlrun.tasks.init_from import weights_checksum
from mlrun.tasks.task import Task
from mlrun.training.loop import NullLogger


def start_run(config: Config, roots: Sequence[Path], observer: Observer) -> Run:
    """`roots` are the folders that the user's code is imported from."""
    return on_every_rank(lambda: config, lambda: _start_run(config, roots, observer))


@notes.collecting()
def _start_run(config: Config, roots: Sequence[Path], observer: Observer) -> Run:
    folder = Path(config.runs_dir, config.run_id or new_id())
    if os.path.exists(folder / "run.json"):
        return continue_run(folder, _under_stored_rules(config, folder), observer)
    require_vacant(folder, "run")
    return begin(config, folder, roots, observer, lambda: assemble(config, folder))


def begin(config: Config, folder: Path, roots: Sequence[Path], observer: Observer, build: Callable[[], Task]) -> Run:
    """Trains in a new folder. `build` assembles the Task, once the user's code can be imported."""
    if external := external_task(config):
        return begin_external(external, folder, roots, observer)
    with importing_from(roots if config.uses_user_code else []):
        return begin_run(build(), folder, roots, observer)


def _under_stored_rules(config: Config, folder: Path) -> Config:
    """A run keeps the rules for reading and splitting data that it began with, which the command does not spell out."""
    if not isinstance(config.data, RowSettings) or read_run(folder).record.is_sweep:
        return config
    stored = saved_config(folder).data
    if not isinstance(stored, RowSettings):
        return config
    return dataclasses.replace(config, data=dataclasses.replace(config.data, rules=stored.rules))


def begin_run(task: Task, folder: Path, roots: Sequence[Path], observer: Observer) -> Run:
    require_launcher(task)
    facts = {"git": git_state(roots[0])}
    with catching_signals() as stop, contextlib.closing(create_run(task, folder, roots, facts)) as writer:
        writer.claim()
        observer.announce({"run": str(writer.folder), **task.describe()})
        return execute(task, writer, None, observer, stop)


def create_run(task: Task, folder: Path, roots: Sequence[Path], facts: Mapping[str, Any]) -> RunWriter:
    roots = roots if task.config.uses_user_code else []
    code = imported_files(roots)
    files = {
        "config.yaml": task.config_file(),
        "data.json": to_json(task.data.document(), indent=2).encode(),
        **{f"code/{name}": path.read_bytes() for name, path in code.items()},
    }
    record = {
        **launch_facts(task),
        **data_facts(task),
        **facts,
        "code": code_record(roots, code),
        "changes": [],
        "init_fingerprint": weights_checksum(task.config.trainer.init_from),
        "source": source_checksum(task.config.data),
        "notes": notes.merged(_notes_at_submission(folder), notes.collected()),
    }
    return RunWriter.create(folder, task.config.run_id is not None, record, files)


def _notes_at_submission(folder: Path) -> list[str]:
    """Those in the record that stood for the run while its job was queued."""
    with contextlib.suppress(InputError):
        return read_or_unstarted(folder).record.notes
    return []


def dry_run(config: Config, roots: Sequence[Path], observer: Observer) -> dict[str, Any]:
    """Assembles the experiment, then takes one step and validates briefly."""
    if external := external_task(config):
        return dry_run_external(external, observer)
    with importing_from(roots if config.uses_user_code else []), tempfile.TemporaryDirectory() as scratch:
        task = assemble(config, Path(scratch))
        observer.announce(task.describe())
        loop = task.for_dry_run().start_loop(NullLogger())
        loop.total_steps = 1
        with users_code("The first step failed"), task.open(task.state) as session:
            session.fit(loop)
        if loop.failure:
            raise loop.failure
    facts, metrics = launch_facts(task), {"train/loss": None, **loop.progress.metrics}
    return {"dry_run": True, **{key: facts[key] for key in ("engine", "simulated")}, "metrics": metrics}
