"""Finding a trained run, and reading its folder."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.config.schema import load_config
from mlrun.errors import InputError
from mlrun.launchers.queue import find_run_or_sweep
from mlrun.runs.checkpoint import DamagedCheckpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.runs.description import read_description
from mlrun.runs.run import Run, require_begun
from mlrun.tasks.saved import Saved

log = logging.getLogger(__name__)


def find_trained(reference: str, runs_dir: Path) -> Run:
    """A run, or the best trial of a sweep."""
    found = find_run_or_sweep(reference, runs_dir)
    if winner := found.record.winner:
        log.info("%s is a sweep, so this is its best trial, %s.", found.id, winner)
        return require_begun(find_run_or_sweep(str(found.dir / winner), runs_dir))
    return require_begun(found)


def read_saved(run: Run, which: str = "best", overrides: Sequence[str] = ()) -> Saved:
    if which not in ("best", "last"):
        raise InputError(f"The checkpoint must be best or last, not {which!r}.")
    if not (run.dir / "config.yaml").is_file():
        raise InputError(f"{run.dir} has lost its config.yaml. Restore it from a copy.")
    config = dataclasses.replace(load_config(str(run.dir / "config.yaml"), overrides)[0], trackers=())
    checkpoints = Checkpoints(run.dir)
    if which == "best" and run.best is None and not checkpoints.best.exists():
        log.warning("%s has no best checkpoint yet, so this is its last.", run.id)
        which = "last"
    try:
        checkpoint = read_checkpoint(getattr(checkpoints, which))
    except DamagedCheckpoint as damage:
        other = "last" if which == "best" else "best"
        raise InputError(f"{damage} Restore it from a copy, or try --checkpoint {other}.") from damage
    if run.status != "completed":
        log.warning("%s is %s; these are its weights at step %d.", run.id, run.status, checkpoint.step)
    return Saved(run, config, _described(run), checkpoint, which)


def _described(run: Run) -> dict[str, Any]:
    blank: dict[str, Any] = {"arrays": {}, "task": None, "classes": [], "preprocessing": {}}
    try:
        described = blank | read_description(run)
        for spec in described["arrays"].values():
            np.empty((0, *spec["shape"]), spec["dtype"])
        return described | {"classes": list(described["classes"]), "preprocessing": dict(described["preprocessing"])}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{run.dir / 'data.json'} is damaged. Restore it from a copy.") from error
