"""Forking: a new run that begins as another stood at one of its checkpoints, and goes on as a resume does."""

import os
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from mlrun.errors import InputError
from mlrun.experiment.extension import redated
from mlrun.experiment.ranks import on_every_rank
from mlrun.experiment.recorder import progress_facts
from mlrun.experiment.resume import saved_config
from mlrun.files import is_file, partial_path, read_regular, write_json
from mlrun.runs import metric_log
from mlrun.runs.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.runs.record import RunRecord, has_record, is_trial, read_record
from mlrun.runs.run import Run, read_run
from mlrun.runs.writer import is_vacant, new_id, write_files

GoOn = Callable[[Run, Sequence[str]], Run]  # resumes a run with overrides

_PLACE_KEYS = ("run_id", "runs_dir")
# What run.json says of a process, a stack or weights that the fork does not have.
_NOT_INHERITED = ("owner", "pid", "signal", "error", "stack", "calibration", "calibration_checksum")


def fork_run(source: Run, step: int | None, overrides: Sequence[str], go_on: GoOn) -> Run:
    """Without a `step`, from the newest checkpoint. The source is only read, and may be live."""
    if not source.record.checkpointed:
        raise InputError(f"{source.id} ran a command, so mlrun has no checkpoint of it to fork. Start another run.")
    config = saved_config(source.dir, overrides)
    keys = [each.lstrip("+").partition("=")[0] for each in overrides]
    home = Path(config.runs_dir) if "runs_dir" in keys else _runs_dir_of(source)
    changes = [each for each, key in zip(overrides, keys, strict=True) if key not in _PLACE_KEYS]

    def begin() -> Run:
        folder = Path(os.path.abspath(home / (config.run_id or new_id())))
        _create(source, step, folder)
        try:
            return go_on(read_run(folder), changes)
        except (InputError, KeyboardInterrupt) as error:
            record = read_record(folder)
            if record.owner or record.status == "queued":
                raise
            shutil.rmtree(folder)
            if isinstance(error, KeyboardInterrupt):
                raise
            raise InputError(str(error).replace(str(folder), str(source.dir))) from error

    return on_every_rank(lambda: config, begin)


def _runs_dir_of(run: Run) -> Path:
    """For a trial, the folder that holds its sweep."""
    return run.dir.parent.parent if is_trial(run.dir) else run.dir.parent


def _create(source: Run, step: int | None, folder: Path) -> None:
    """The folder appears whole, as an interrupted run, or not at all."""
    if has_record(folder) or not is_vacant(folder):
        raise InputError(f"run_id: {folder} exists already. Choose another run_id.")
    staging = partial_path(folder)
    try:
        staging.mkdir(parents=True)
        checkpoint = _copy_checkpoints(source, step, staging)
        records = metric_log.records_up_to(source.dir, checkpoint.step, checkpoint.record["records"])
        paths = [source.dir / "config.yaml", source.dir / "data.json", *(source.dir / "code").rglob("*")]
        files = {
            str(path.relative_to(source.dir)): read_regular(path)
            for path in paths
            if is_file(path) and "__pycache__" not in path.parts
        }
        write_files(staging, files | {metric_log.NAME: metric_log.encode(records)})
        write_json(staging / "run.json", _record(source, checkpoint).document())
        staging.rename(folder)
    except OSError as error:
        raise InputError(f"Cannot create a run in {folder.parent}: {error.strerror}. Set runs_dir.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _copy_checkpoints(source: Run, step: int | None, folder: Path) -> Checkpoint:
    """Leaves them as they were when that of `step` was the last."""
    theirs, ours = Checkpoints(source.dir), Checkpoints(folder)
    steps = list(theirs.by_step())
    if not steps:
        raise InputError(f"{source.id} has no checkpoint to fork from.")
    theirs.copy_to(ours, step)
    copied = ours.by_step()
    step = max(copied, default=-1) if step is None else step
    if step not in copied:
        raise InputError(
            f"--step: {source.id} has no checkpoint of step {step}. Choose from {', '.join(map(str, steps))}. "
            "A run keeps more with trainer.keep_checkpoints."
        )
    try:
        return ours.rewind(read_checkpoint(copied[step], lazy=True))[0]
    except DamagedCheckpoint as damage:
        cause = str(damage).replace(os.path.abspath(folder), str(source.dir))
        raise InputError(f"{cause} Restore it from a copy, or choose another --step.") from damage


def _record(source: Run, checkpoint: Checkpoint) -> RunRecord:
    now = time.time()
    return RunRecord.of(source.record.document(*_NOT_INHERITED)).updated(
        **progress_facts(checkpoint.record),
        status="interrupted",
        created=now,
        heartbeat=now,
        host=socket.gethostname(),
        changes=redated(source.record.changes, checkpoint.step),
        forked_from={"run": str(source.dir.relative_to(_runs_dir_of(source))), "step": checkpoint.step},
    )
