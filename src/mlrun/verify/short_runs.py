"""The first few steps of a run, with a checkpoint after each, and the first place where two such runs differ."""

import contextlib
import dataclasses
import filecmp
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlrun.checks.progress import quietly
from mlrun.config.schema import Config, load_config
from mlrun.errors import RunError
from mlrun.experiment.execute import Observer
from mlrun.experiment.start import start_run
from mlrun.runs.checkpoint import Checkpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.runs.metric_log import Record, read_records
from mlrun.tasks.runner import Listener
from mlrun.training.engine import ENGINE_STATE
from mlrun.training.loop import Loop, state_of


@dataclass
class _Until(Observer):
    """Stops a run early, which unlike a shorter length leaves its schedule as it is."""

    step: int
    kill: bool = False

    @contextlib.contextmanager
    def watching(self, loop: Loop) -> Iterator[Listener]:
        def listen(record: Record) -> None:
            if record["step"] >= self.step:
                if self.kill:
                    os.kill(os.getpid(), signal.SIGKILL)
                loop.request_stop()

        yield listen


@dataclass(frozen=True)
class ShortRuns:
    scratch: Path
    roots: Sequence[Path]

    def run(self, name: str, config: Config, until: int) -> Path:
        """Starts the run of this name, or continues it."""
        with quietly():
            run = start_run(self._placed(name, config), self.roots, _Until(until))
        if run.status == "failed":
            raise RunError(str(run.error))
        if received := run.record.signal:
            signal.raise_signal(received)
        return run.dir

    def kill(self, name: str, config: Config, step: int) -> None:
        """Runs in another process, which gets SIGKILL once `step` is logged and before it is saved."""
        path = self.scratch / f"{name}.yaml"
        path.write_text(self._placed(name, config).to_yaml(), encoding="utf-8")
        arguments = [sys.executable, "-P", "-c", f"from {__name__} import _die; _die()", path, str(step), *self.roots]
        victim = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, errors="replace")
        if victim.returncode != -signal.SIGKILL:
            raise RunError(f"The process to be killed ended by itself: {victim.stderr.strip()[-300:]}")

    def _placed(self, name: str, config: Config) -> Config:
        return dataclasses.replace(config, runs_dir=str(self.scratch), run_id=name)


def _die() -> None:
    path, step, *roots = sys.argv[1:]
    sys.exit(start_run(load_config(path)[0], list(map(Path, roots)), _Until(int(step), kill=True)).error)


def first_difference(one: Path, other: Path, tolerance: float = 0.0) -> tuple[int, str, float] | None:
    """The first step and tensor at which two runs are further apart than `tolerance`. At 0, the log counts too."""
    ours, theirs = Checkpoints(one).by_step(), Checkpoints(other).by_step()
    if ours.keys() != theirs.keys():
        return min(ours.keys() ^ theirs.keys()), "the run's length", np.inf
    logs = [[{**record, "time": 0} for record in read_records(folder)] for folder in (one, other)]
    for step in ours:
        first, second = read_checkpoint(ours[step]), read_checkpoint(theirs[step])
        if found := _differing_tensor(first, second, tolerance):
            return step, *found
        records = [json.dumps([record for record in log if record["step"] == step]) for log in logs]
        if not tolerance and (records[0] != records[1] or json.dumps(first.record) != json.dumps(second.record)):
            return step, "the metric history", np.nan
    return None


def first_unequal_file(one: Path, other: Path) -> int | None:
    """The first step whose checkpoints differ at all, which they also do in what the user's objects keep."""
    ours, theirs = Checkpoints(one).by_step(), Checkpoints(other).by_step()
    return next((step for step in ours if not filecmp.cmp(ours[step], theirs[step], False)), None)


def _differing_tensor(first: Checkpoint, second: Checkpoint, tolerance: float) -> tuple[str, float] | None:
    names = [name for name in state_of(first) if not name.startswith(ENGINE_STATE)]
    for name in sorted(names, key=lambda name: not name.startswith("model/")):
        ours, theirs = first.arrays[name], second.arrays.get(name)
        if theirs is None or ours.shape != theirs.shape:
            return name, np.inf
        if ours.tobytes() != theirs.tobytes():
            wide = complex if np.iscomplexobj(ours) else float
            apart, size = np.abs(ours.astype(wide) - theirs.astype(wide)), np.abs(ours.astype(wide))
            if not tolerance or not (apart <= tolerance * np.maximum(1, size)).all():
                return name, float(apart.max())
    return None
