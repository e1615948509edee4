"""Continuing a run in its folder. Nothing there changes until every check has passed."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlrun.config.schema import AutoEngine, Config, load_config
from mlrun.config.user_code import imported_files, importing_from, roots_on_resume
from mlrun.errors import InputError
from mlrun.experiment.changes import Change, allowed_changes, find_changes, refusal, require_same_state, settings_text
from mlrun.experiment.corrections import ARITHMETIC, corrected
from mlrun.experiment.execute import Observer, execute
from mlrun.experiment.extension import before_decay, redated
from mlrun.experiment.external import continue_external
from mlrun.experiment.ranks import on_every_rank, require_launcher
from mlrun.experiment.recorder import progress_facts
from mlrun.experiment.signals import catching_signals
from mlrun.files import write_atomically
from mlrun.runs import notes
from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.runs.description import checksum, restore_description
from mlrun.runs.provenance import versions
from mlrun.runs.record import FORMAT, RunRecord, code_record, damaged, read_record
from mlrun.runs.run import Run, read_run
from mlrun.runs.writer import RunWriter, write_files
from mlrun.settings import build
from mlrun.tasks.assemble import assemble
from mlrun.tasks.kinds import recorded_kind
from mlrun.tasks.task import Task
from mlrun.training.loop import state_of

log = logging.getLogger(__name__)


def resume_run(folder: Path, overrides: Sequence[str], observer: Observer, current_code: bool = False) -> Run:
    config = saved_config(folder, overrides) if overrides else None
    if config and config.run_id not in (None, folder.name):
        raise InputError("run_id cannot change on resume. To rename a run, rename its folder while it is stopped.")
    return continue_run(folder, config, observer, current_code)


def continue_run(folder: Path, config: Config | None, observer: Observer, current_code: bool = False) -> Run:
    """Continues under `config`, or under the run's own."""
    record = read_record(folder)
    if recorded_kind(record.tier, record.data).is_external and not record.is_sweep:
        return continue_external(saved_config(folder), config, folder, observer, current_code)
    return on_every_rank(
        lambda: config or saved_config(folder),
        lambda: _continue_run(folder, config, observer, current_code),
    )


@notes.collecting()
def _continue_run(folder: Path, config: Config | None, observer: Observer, current_code: bool) -> Run:
    with contextlib.closing(RunWriter.reopen(folder)) as writer:
        require_whole_record(writer)
        saved = saved_config(folder)
        try:
            checkpoint = newest_checkpoint(folder)
        except InputError:
            if not _rebuild_frozen(saved, writer):
                raise
            checkpoint = newest_checkpoint(folder)
        completed = writer.record.status == "completed" and checkpoint and checkpoint.step == writer.record.step
        if completed and checkpoint and config is None and not find_changes(saved, saved, folder):
            return _leave_completed(folder, checkpoint)
        roots = roots_on_resume(folder, writer.record.code, current_code) if saved.uses_user_code else []
        with importing_from(roots):
            task = assemble(_inherit(config or saved, saved), folder, fresh=checkpoint is None)
            changes = allowed_changes(saved, task.config, folder)
            require_continuable(task, writer, checkpoint, changes)
            if completed and checkpoint and not changes:
                return _leave_completed(folder, checkpoint)
            require_launcher(task)
            if writer.record.stack:
                writer.record = RunRecord.of(writer.record.document("stack"))
                if not task.engine.compiled:
                    log.warning("%s began in a stack of trials and goes on alone, so rounding may differ.", folder.name)
            with catching_signals() as stop:
                checkpoint = take_over(task, writer, checkpoint, changes, roots if current_code else [])
                step = checkpoint.step if checkpoint else 0
                observer.announce({"run": f"{folder}, from step {step:,}", **task.describe()})
                return execute(task, writer, checkpoint, observer, stop)


def saved_config(folder: Path, overrides: Sequence[str] = ()) -> Config:
    path = folder / "config.yaml"
    if not path.is_file():
        raise InputError(f"{folder} has lost its config.yaml. Restore it from a copy.")
    return load_config(str(path), overrides)[0]


def launch_facts(task: Task) -> dict[str, Any]:
    """What run.json says of how the run is being carried out."""
    settings, described = task.loop_settings, task.tree
    return {
        "format": FORMAT,
        "engine": task.engine.name,
        "tier": task.tier,
        "simulated": task.engine.simulated,
        **{key: described[key].get("_target_") or described[key]["name"] for key in ("model", "data")},
        "tags": list(task.config.tags),
        "total_steps": settings.total_steps,
        "steps_per_epoch": settings.steps_per_epoch,
        "branch_step": settings.branch_step,
        "monitor": settings.monitor,
        "mode": settings.mode,
        "versions": versions(),
        "arithmetic": ARITHMETIC,
        "fingerprint": task.fingerprint,
        "description": checksum(task.data.document()),
        "settings": settings_text(task.config),
    }


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    checkpoint = Checkpoints(folder).newest()
    if checkpoint is None:
        # Training logs its first steps while a large first checkpoint is still on its way to the disk.
        if read_record(folder).step:
            raise InputError(
                f"{folder} has lost its checkpoints. Restore them, or start again with "
                f"`mlrun train conf={folder / 'config.yaml'}`."
            )
        log.warning("%s stopped before its first checkpoint, so it starts at step 0.", folder.name)
    return checkpoint


def _rebuild_frozen(config: Config, writer: RunWriter) -> bool:
    """Every checkpoint needs the one file of frozen weights, but building the model gives those again."""
    checkpoints = Checkpoints(writer.folder)
    if not checkpoints.frozen_part():
        return False
    roots = roots_on_resume(writer.folder, writer.record.code, False) if config.uses_user_code else []
    with contextlib.suppress(InputError, OSError), importing_from(roots):
        task = assemble(config, writer.folder)
        untrained = {name: task.state[name] for name in task.loop_settings.untrained(task.state)}
        if untrained and checkpoints.restore_frozen(untrained):
            log.warning("The file of frozen weights has been written again, from the model as it is built.")
            return True
    return False


def require_whole_record(writer: RunWriter) -> None:
    for key in ("code", "changes", "fingerprint", "total_steps", "versions"):
        if key not in writer.record.document():
            raise damaged(writer.folder, key)


def _leave_completed(folder: Path, checkpoint: Checkpoint) -> Run:
    with contextlib.suppress(OSError):
        _rewind(folder, checkpoint)
    log.info("%s is already complete. To train it further, raise trainer.epochs.", folder.name)
    return read_run(folder)


def _inherit(config: Config, saved: Config) -> Config:
    """What the first launch found out for itself is not found out again: the engine, the batches and `latest`."""
    if isinstance(saved.engine, AutoEngine):
        raise InputError("The run's config.yaml no longer names its engine. Restore it from a copy.")
    engine = config.engine
    if isinstance(engine, AutoEngine):
        engine = build(type(saved.engine), engine.keys, "engine")
    if engine.name == saved.engine.name:
        engine = engine.resuming(saved.engine)
    unset = (name for name in ("shuffle", "drop_last") if getattr(config.trainer, name) is None)
    trainer = dataclasses.replace(config.trainer, **{name: getattr(saved.trainer, name) for name in unset})
    if trainer.init_from and saved.trainer.init_from and _names_the_same(trainer.init_from, saved.trainer.init_from):
        trainer = dataclasses.replace(trainer, init_from=saved.trainer.init_from)
    return dataclasses.replace(config, engine=engine, trainer=trainer)


def _names_the_same(reference: str, file: str) -> bool:
    run = Path(file).parent.parent
    return reference in ("latest", file, str(run)) or run.name.startswith(reference)


def require_continuable(
    task: Task, writer: RunWriter, checkpoint: Checkpoint | None, changes: Sequence[Change]
) -> None:
    folder, trainer = writer.folder, task.config.trainer
    if task.fingerprint != writer.record.fingerprint:
        raise refusal(folder, "The data is not what this run began with, and a run cannot change its data.")
    if checkpoint is None:
        return
    if task.state_is_complete:
        require_same_state(task.state, state_of(checkpoint), folder)
    total = task.loop_settings.total_steps
    if total < checkpoint.step:
        raise refusal(folder, f"The run has taken {checkpoint.step:,} steps, so it cannot end after {total:,}.")
    if total != writer.record.total_steps and task.was_told_length:
        raise refusal(folder, "The run's length cannot change, since a _target_ was built for ${run:total_steps}.")
    idle = next((change.key for change in changes if change.needs_steps), None)
    if idle and checkpoint.record["since_best"] >= (trainer.early_stop_patience or float("inf")):
        raise InputError(f"{idle} would do nothing: the run has stopped early. Raise trainer.early_stop_patience too.")
    if idle and checkpoint.step == total == writer.record.total_steps:
        raise InputError(f"{idle} would do nothing: the run has no steps left. Raise trainer.epochs or max_steps too.")


def take_over(
    task: Task,
    writer: RunWriter,
    checkpoint: Checkpoint | None,
    changes: Sequence[Change],
    new_code: Sequence[Path],
) -> Checkpoint | None:
    folder, facts, before = writer.folder, launch_facts(task), writer.record.versions
    for name, version in facts["versions"].items():
        if before.get(name, version) != version:
            log.warning("%s was %s and is now %s, so rounding may differ.", name, before[name], version)
    checkpoints = Checkpoints(folder)
    try:
        checkpoints.tidy()
        if checkpoint:
            checkpoint = _rewind(folder, before_decay(task, writer.record, checkpoints, checkpoint))
            if writer.record.arithmetic != ARITHMETIC:
                checkpoint = corrected(task, folder, checkpoint)
            if any(change.voids_best for change in changes):
                checkpoint = _without_best(checkpoints, checkpoint)
        else:
            checkpoints.remove_unnamed_parts()
        step = checkpoint.step if checkpoint else 0
        restore_description(folder, task.data.document())
        if new_code:
            changes = [*changes, *_replace_code(writer, new_code)]
        for change in changes:
            log.info("From step %d on, %s is %s (it was %s).", step + 1, change.key, change.new, change.old)
        history = [*redated(writer.record.changes, step), *({"step": step, **change._asdict()} for change in changes)]
        if changes:  # first, so that after a kill the next resume finds them there and records them
            write_atomically(folder / "config.yaml", task.config_file())
        writer.claim(**facts, **(progress_facts(checkpoint.record) if checkpoint else {}), changes=history)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Mend that and resume again.") from error
    return checkpoint


def _rewind(folder: Path, checkpoint: Checkpoint) -> Checkpoint:
    checkpoint, has_best = Checkpoints(folder).rewind(checkpoint)
    if has_best:
        return checkpoint
    log.warning("The best checkpoint, of step %s, is damaged; later ones will take its place.", checkpoint.best_step)
    return dataclasses.replace(checkpoint, record={**checkpoint.record, "best": None, "since_best": 0})


def _without_best(checkpoints: Checkpoints, checkpoint: Checkpoint) -> Checkpoint:
    log.warning("The model or the loss has changed, so only later checkpoints can be the best.")
    plateau = checkpoint.record["plateau"] | {"best": None}
    record = checkpoint.record | {"best": None, "since_best": 0, "plateau": plateau}
    return checkpoints.rewind(checkpoints.replace_last(Checkpoint(checkpoint.arrays, record)))[0]


def _replace_code(writer: RunWriter, roots: Sequence[Path]) -> list[Change]:
    changes, files = [], imported_files(roots)
    for name, path in files.items():
        copy, content = writer.folder / "code" / name, path.read_bytes()
        if not copy.exists() or copy.read_bytes() != content:
            write_files(writer.folder / "code", {name: content})
            changes.append(Change(f"code/{name}", "the run's copy", str(path)))
    writer.record = writer.record.updated(code=code_record(roots, files))
    return changes
