"""Beginning a run, or only checking that one could begin."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mlrun.config.schema import Config
from mlrun.config.user_code import importing_from
from mlrun.data.holdout import RowSettings
from mlrun.errors import InputError
from mlrun.experiment.execute import Observer, execute
from mlrun.experiment.ranks import on_every_rank
from mlrun.experiment.resume import continue_run, saved_config
from mlrun.experiment.task_runner import TaskRunner
from mlrun.runs import notes
from mlrun.runs.provenance import git_state
from mlrun.runs.run import Run, read_or_unstarted, read_run
from mlrun.runs.signals import catching_signals
from mlrun.runs.writer import RunWriter, new_id, require_vacant
from mlrun.tasks.assemble import assemble, own_runner
from mlrun.tasks.runner import Runner
from mlrun.tasks.task import Task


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
    with _prepared(config, roots, build) as runner:
        return begin_run(runner, folder, roots, observer)


def begin_run(runner: Runner, folder: Path, roots: Sequence[Path], observer: Observer) -> Run:
    with catching_signals() as stop, contextlib.closing(create_run(runner, folder, roots)) as writer:
        writer.claim()
        observer.announce({"run": str(writer.folder), **runner.describe(writer.folder)})
        return execute(runner, writer, observer, stop)


def create_run(runner: Runner, folder: Path, roots: Sequence[Path], **given: Any) -> RunWriter:
    """`given` is more for run.json."""
    facts, files = runner.contents(roots)
    noted = notes.merged(_notes_at_submission(folder), notes.collected())
    record = {**runner.facts(), **facts, **given, "changes": [], "notes": noted}
    if "git" not in record:
        record["git"] = git_state(roots[0])
    files = {"config.yaml": runner.config_file(), **files}
    return RunWriter.create(folder, runner.config.run_id is not None, record, files)


def dry_run(config: Config, roots: Sequence[Path], observer: Observer) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        _prepared(config, roots, lambda: assemble(config, Path(scratch))) as runner,
    ):
        observer.announce(runner.describe(Path("RUN_DIR")))
        metrics, facts = runner.rehearse(), runner.facts()
    return {"dry_run": True, **{key: facts[key] for key in ("engine", "simulated")}, "metrics": metrics}


@contextlib.contextmanager
def _prepared(config: Config, roots: Sequence[Path], build: Callable[[], Task]) -> Iterator[Runner]:
    with importing_from(roots if config.uses_user_code else []):
        yield own(config) if (own := own_runner(config)) else TaskRunner(build())


def _under_stored_rules(config: Config, folder: Path) -> Config:
    """A run keeps the rules for reading and splitting data that it began with, which the command does not spell out."""
    if not isinstance(config.data, RowSettings) or read_run(folder).record.is_sweep:
        return config
    stored = saved_config(folder).data
    if not isinstance(stored, RowSettings):
        return config
    return dataclasses.replace(config, data=dataclasses.replace(config.data, rules=stored.rules))


def _notes_at_submission(folder: Path) -> list[str]:
    """Those in the record that stood for the run while its job was queued."""
    with contextlib.suppress(InputError):
        return read_or_unstarted(folder).record.notes
    return []
