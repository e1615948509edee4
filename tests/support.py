"""What tests of whole runs share."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from mlrun.training.step_loop import StepLoop

COMMAND = [sys.executable, "-m", "mlrun"]
ENGINES = {
    "numpy": [],
    "torch": ["engine=torch", "engine.accelerator=cpu", "engine.threads=1"],
    "popxl": ["engine=popxl", "engine.device=sim", "engine.threads=1", "engine.steps_per_call=2"],
}


def on_engines(*quick):
    """Runs a test on each engine, with its settings as `engine`. Only the `quick` ones are in the default suite."""
    cases = [
        pytest.param(each, id=name, marks=[pytest.mark.long] * (name not in quick)) for name, each in ENGINES.items()
    ]
    return pytest.mark.parametrize("engine", cases)


@contextlib.contextmanager
def after_step(step, action):
    """Calls `action` once, in a run of this process that has just taken the step."""
    after_steps, waiting = StepLoop.after_steps, [action]

    def watched(loop, *arguments):
        after_steps(loop, *arguments)
        if loop.progress.step >= step and waiting:
            waiting.pop()()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepLoop, "after_steps", watched)
        yield


def command(*arguments, **options):
    """Runs the command in the working directory, as a user would."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)


def launch(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **{**pipes, **options})


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def history(folder, split=None):
    """The metric log without `time`, the one field that a resume may change."""
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in each.items() if k != "time"} for each in records if split in (None, each["split"])]


def logged_step(folder):
    """How far a live run's log has got; -1 before it has a record."""
    try:
        return json.loads(Path(folder, "metrics.jsonl").read_bytes().split(b"\n")[-2])["step"]
    except (OSError, IndexError, ValueError):
        return -1


def saved(folder, which="last"):
    return load_file(Path(folder, "checkpoints", f"{which}.safetensors"))


def assert_same_run(one, other):
    assert history(one) == history(other)
    for name in ("last", "best"):
        first, second = (Path(folder, "checkpoints", f"{name}.safetensors").read_bytes() for folder in (one, other))
        assert first == second, f"{name}.safetensors differs"
