"""Short runs in a folder that holds the user's code of own.py."""

import shutil
import signal
from pathlib import Path

import pytest

import mlrun
from mlrun.runs.checkpoint import read_checkpoint
from support import after_step

SMALL = ["model.hidden=[13,7]", "trainer.epochs=null", "trainer.max_steps=12", "trainer.validate_every_steps=5"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("own.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    yield
    signal.signal(signal.SIGINT, before)


def train(name, *overrides):
    return mlrun.train("digits_mlp", [*SMALL, "runs_dir=runs", f"run_id={name}", *overrides])


def interrupted(name, *overrides):
    with after_step(6, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        train(name, *overrides)
    return Path("runs", name)


def saved(folder, which="last"):
    """Whole arrays, also of a sharded run."""
    return read_checkpoint(Path(folder, "checkpoints", f"{which}.safetensors")).arrays
