"""What the tests of faults share: a small run that uses much of a checkpoint, and ways to break it."""

import contextlib
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import mlrun
from support import after_step, command, wait_until

CONFIG = """
data: {name: arrays, path: rows.npz}
model: {name: mlp, hidden: [4], dropout: 0.2, batch_norm: true}
metrics: [accuracy, auroc]
optimizer: {name: adam, lr: 0.3}
engine: {name: numpy, threads: 1}
trainer: {epochs: 3, batch_size: 8, log_every_steps: 1, checkpoint_every_steps: 3}
"""  # 6 steps
FOLDER = Path("runs/a")


def write_project():
    x = np.random.default_rng(0).normal(size=(36, 3))
    splits = {"train": x[:16], "val": x[16:26], "test": x[26:]}
    labels = {f"y_{name}": (rows[:, 0] * rows[:, 1] > 0).astype(int) for name, rows in splits.items()}
    np.savez("rows.npz", **{f"x_{name}": rows for name, rows in splits.items()}, **labels)
    Path("small.yaml").write_text(CONFIG)


def train(*settings):
    return mlrun.train("small.yaml", settings)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupt(step, begin):
    """Stops what `begin` trains, as Ctrl-C would."""
    with after_step(step, press_ctrl_c), pytest.raises(KeyboardInterrupt):
        begin()


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def each_stage(action):
    """Yields with runs/ as a kill would have left it, before each change that `action` makes and after the last."""
    stages, looking = [], threading.RLock()

    def look():
        files = contents("runs")
        if not stages or stages[-1][1] != files:
            stages.append(([path for path in Path("runs").rglob("*") if path.is_dir()], files))

    def watched(operation):
        def change(*arguments, **options):
            with looking:
                with contextlib.suppress(FileNotFoundError):  # the heartbeat's thread was halfway
                    look()
                return operation(*arguments, **options)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "link", "unlink", "mkdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        action()
    look()
    for folders, files in stages:
        shutil.rmtree("runs", ignore_errors=True)
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            Path("runs", name).write_bytes(content)
        yield len(stages)


def faulted(fault, *arguments):
    """Runs the command with a fault planted. None if it ended before the fault was due."""
    met = Path("fault-met").absolute()
    met.unlink(missing_ok=True)
    planted = {"FAULT": fault, "FAULT_MET": str(met), "PYTHONPATH": str(Path(__file__).with_name("planted"))}
    done = command(*arguments, env=os.environ | planted)
    wait_until(lambda: not descendants())
    assert "Traceback" not in done.stderr, done.stderr
    return done if met.exists() else None


def descendants():
    """The live processes that this test has led to, orphans too: each has inherited the test's own cache folder."""
    mark, found = f"XDG_CACHE_HOME={os.environ['XDG_CACHE_HOME']}".encode(), []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found
