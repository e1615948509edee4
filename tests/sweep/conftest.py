import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mlrun.cli.app import app
from support import command, launch

# A metric is the user's code that runs at every epoch, so it is where a test can slow a run down or break it.
PROBE = """
import os, signal, time

BONUS = 0.0

def probe(predictions, y, fate="none", label=""):
    if fate == "raise":
        raise ValueError("a planted fault")
    if fate == "die" and not os.path.exists("mended"):
        os.kill(os.getpid(), signal.SIGKILL)
    if os.path.exists("hold") or os.path.exists(f"hold-{label}"):
        time.sleep(0.5)
    return BONUS
"""
CONFIG = """
model: {name: mlp, hidden: [8], dropout: 0.2}
optimizer: {name: sgd, lr: 0.05, momentum: 0.9}
trainer: {epochs: 2, batch_size: 500}
vars: {fate: none, label: ''}
metrics:
  - accuracy
  - {_target_: probes.probe, _partial_: true, fate: '${vars.fate}', label: '${vars.label}'}
"""


@pytest.fixture
def lab(project):
    """A project with `conf=lab.yaml`. Its runs crawl while a file named hold, or hold-LABEL, exists."""
    (project / "probes.py").write_text(PROBE)
    (project / "lab.yaml").write_text(CONFIG)
    return project


@pytest.fixture
def ask():
    """Runs a command with --json, and checks its exit status. One that trains nothing runs in this process."""

    def asked(*arguments, status=0, **options):
        if arguments[0] in ("ls", "show", "cancel") and not options:
            result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
            assert result.exit_code == status, result.output
            return json.loads(result.stdout)
        done = command(*arguments, "--json", **options)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout)

    return asked


@pytest.fixture
def background(project):
    """Starts a command, which is stopped if the test leaves it running."""
    processes = []

    def start(*arguments):
        with Path(project, f"stderr-{len(processes)}.txt").open("w") as errors:
            processes.append(launch(*arguments, stderr=errors))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()
