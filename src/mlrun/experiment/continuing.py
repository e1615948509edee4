"""Finding the checkpoint that a Task goes on from, and checking that it can."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from mlrun.config.schema import AutoEngine, Config
from mlrun.config.user_code import importing_from, roots_on_resume
from mlrun.errors import InputError
from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.runs.record import damaged, read_record
from mlrun.runs.writer import RunWriter
from mlrun.settings import build
from mlrun.tasks.assemble import assemble
from mlrun.tasks.changes import Change, refusal, require_same_state
from mlrun.tasks.task import Task
from mlrun.training.loop import state_of

log = logging.getLogger(__name__)


def checkpoint_to_resume(writer: RunWriter, saved: Config) -> Checkpoint | None:
    for key in ("code", "changes", "fingerprint", "total_steps", "versions"):
        if key not in writer.record.document():
            raise damaged(writer.folder, key)
    try:
        return _newest_checkpoint(writer.folder)
    except InputError:
        if not _rebuild_frozen(saved, writer):
            raise
        return _newest_checkpoint(writer.folder)


def _newest_checkpoint(folder: Path) -> Checkpoint | None:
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


def inherit(config: Config, saved: Config) -> Config:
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


def rewound(folder: Path, checkpoint: Checkpoint) -> Checkpoint:
    checkpoint, has_best = Checkpoints(folder).rewind(checkpoint)
    if has_best:
        return checkpoint
    log.warning("The best checkpoint, of step %s, is damaged; later ones will take its place.", checkpoint.best_step)
    return dataclasses.replace(checkpoint, record={**checkpoint.record, "best": None, "since_best": 0})


def without_best(checkpoints: Checkpoints, checkpoint: Checkpoint) -> Checkpoint:
    log.warning("The model or the loss has changed, so only later checkpoints can be the best.")
    plateau = checkpoint.record["plateau"] | {"best": None}
    record = checkpoint.record | {"best": None, "since_best": 0, "plateau": plateau}
    return checkpoints.rewind(checkpoints.replace_last(Checkpoint(checkpoint.arrays, record)))[0]
