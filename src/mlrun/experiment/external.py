"""Beginning and resuming a run that trains in a process of its own, and so has no checkpoints of mlrun's."""

import contextlib
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlrun.config.files import to_yaml
from mlrun.config.interpolation import as_written
from mlrun.config.schema import Config
from mlrun.errors import InputError
from mlrun.experiment.changes import Change, find_changes, settings_text
from mlrun.experiment.execute import Observer, finishing
from mlrun.experiment.signals import StopRequest, catching_signals
from mlrun.files import write_atomically
from mlrun.runs import notes
from mlrun.runs.metric_log import read_records
from mlrun.runs.provenance import git_state, versions
from mlrun.runs.record import Code, has_record, read_record
from mlrun.runs.run import Run, read_run
from mlrun.runs.trackers import tracking
from mlrun.runs.writer import RunWriter, is_code_copy, write_files
from mlrun.tasks.assemble import external_task
from mlrun.tasks.external import ExternalTask

log = logging.getLogger(__name__)

# These say how a run is carried out or read, and change nothing that the process does.
_INERT = ("trainer.*", "command.resume", "command.patterns", "command.outputs", "command.grace_s", "command.dir")


def begin_external(task: ExternalTask, folder: Path, roots: Sequence[Path], observer: Observer) -> Run:
    """If the first of `roots` is a copy of the code that a sweep, a job or a run has kept, the run takes that."""
    task.check_runnable()
    kept = roots[0] if is_code_copy(roots[0]) else None
    code = task.code(kept)
    files = {"config.yaml": _config_file(task.config)}
    git = read_record(kept.parent).git if kept and has_record(kept.parent) else git_state(Path(code["roots"][0]))
    record = {**_launch_facts(task), "git": git, "code": code, "changes": []}
    with catching_signals() as stop:
        writer = RunWriter.create(folder, task.config.run_id is not None, record, files | _copies(code, kept))
        with contextlib.closing(writer):
            writer.claim()
            observer.announce({"run": str(writer.folder), **task.describe(writer.folder)})
            return _execute(task, writer, False, observer, stop)


@notes.collecting()
def continue_external(
    saved: Config, config: Config | None, folder: Path, observer: Observer, current_code: bool
) -> Run:
    if (task := external_task(config or saved)) is None:
        raise InputError(f"{folder.name} began as a command, and cannot go on without one. Start another run.")
    with contextlib.closing(RunWriter.reopen(folder)) as writer:
        changes, record = find_changes(saved, task.config, folder), writer.record
        for change in changes:
            if change.matches(("seed", "trainer.monitor", "trainer.mode")):
                raise InputError(f"{change.key} cannot change within a run: it is {change.old}. Start another run.")
        acting = [change for change in changes if change.needs_steps and not change.matches(_INERT)]
        if record.status == "completed" and not acting:
            if changes:
                raise InputError(f"{changes[0].key} would do nothing, since {folder.name} is already complete.")
            log.info("%s is already complete.", folder.name)
            return read_run(folder)
        if record.status == "completed" and not task.can_continue:
            raise InputError(
                f"{folder.name} is complete, and starting it again would drop its results. Start another run, or say "
                "how the script goes on with command.resume."
            )
        task.check_runnable()
        step = max((each["step"] for each in read_records(folder)), default=0) if task.can_continue else 0
        with catching_signals() as stop:
            try:
                if current_code:
                    changes += _replace_code(task, writer)
                elif changes and (folder / "code").is_dir():  # the originals may be elsewhere now
                    writer.record = writer.record.updated(code=task.code(folder / "code"))
                if changes:
                    write_atomically(folder / "config.yaml", _config_file(task.config))
                history = [*record.changes, *({"step": step, **change._asdict()} for change in changes)]
                writer.claim(**_launch_facts(task), changes=history)
            except OSError as error:
                raise InputError(f"Cannot write to {folder}: {error.strerror}. Mend that and resume again.") from error
            how = f"after step {step:,}" if task.can_continue else "from its start"
            observer.announce({"run": f"{folder}, {how}", **task.describe(folder, task.can_continue)})
            return _execute(task, writer, task.can_continue, observer, stop)


def dry_run_external(task: ExternalTask, observer: Observer) -> dict[str, Any]:
    task.check_runnable()
    task.code()
    observer.announce(task.describe(Path("RUN_DIR")))
    return {"dry_run": True, "engine": task.facts()["engine"], "simulated": False, "metrics": {}}


def _execute(task: ExternalTask, writer: RunWriter, continues: bool, observer: Observer, stop: StopRequest) -> Run:
    def train() -> dict[str, Any]:
        with task.open(writer, continues) as session:
            stop.on_signal = session.loop.interrupt
            if stop.number:
                session.loop.interrupt()
            trackers = tracking(task.config.trackers, writer.folder, _settings(task.config))
            with observer.watching(session.loop) as watching, trackers as tracked:
                return session.fit([watching, tracked], lambda: stop.number)

    return finishing(writer, stop, train)


def _launch_facts(task: ExternalTask) -> dict[str, Any]:
    known = {name: version for name, version in versions().items() if name == "mlrun"}  # the process has its own
    facts = {"tier": task.kind.tier, "tags": list(task.config.tags), "total_steps": 0, "versions": known}
    return task.facts() | facts | {"settings": settings_text(task.config)}


def _settings(config: Config) -> dict[str, Any]:
    return as_written(config.tree() | {"run_id": None})


def _config_file(config: Config) -> bytes:
    return to_yaml(_settings(config)).encode()


def _copies(code: Code, kept: Path | None) -> dict[str, bytes | Path]:
    try:
        return {f"code/{name}": kept / name if kept else Path(at).read_bytes() for name, at in code["files"].items()}
    except OSError as error:
        raise InputError(f"Cannot copy {error.filename} for the run: {error.strerror}.") from error


def _replace_code(task: ExternalTask, writer: RunWriter) -> list[Change]:
    folder, code = writer.folder, task.code()
    copies = _copies(code, None)
    changed = [
        name for name, new in copies.items() if not (folder / name).is_file() or (folder / name).read_bytes() != new
    ]
    shutil.rmtree(folder / "code", ignore_errors=True)
    write_files(folder, copies)
    writer.record = writer.record.updated(code=code)
    return [Change(name, "the run's copy", code["files"][name.removeprefix("code/")]) for name in changed]
