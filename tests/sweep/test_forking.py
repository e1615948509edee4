"""Workers that are copies of the driver, as they are for mlrun's own models on NumPy."""

import json
import sys
from pathlib import Path

import pytest

import mlrun
from mlrun.runs.run import read_run
from mlrun.training.machine import count_cores
from support import assert_same_run, command, launch, logged_step, wait_until

pytestmark = pytest.mark.usefixtures("project")

SWEEP = ["sweep", "data=digits", "model=mlp", "model.hidden=[4]", "run_id=s"]


def test_a_trial_gets_none_of_the_drivers_notes_and_repeats_alone():
    settings = [
        "seed=0,1",
        "launcher.workers=2",
        f"engine.threads={count_cores()}",
        "trainer.epochs=1",
        "engine.compile=true",
    ]
    done = command(*SWEEP, *settings, "--json")
    assert done.returncode == 0, done.stderr
    assert any("threads will share" in note for note in read_run(Path("runs/s")).record.notes)
    folder = Path(json.loads(done.stdout)["trials"][1]["dir"])
    assert not any("threads will share" in note for note in read_run(folder).record.notes)
    assert_same_run(mlrun.train(folder / "config.yaml").dir, folder)


def test_every_worker_saves_and_leaves_when_the_driver_is_killed():
    folders = [Path("runs/s/t0000"), Path("runs/s/t0001")]
    driver = launch(*SWEEP, "seed=0,1", "launcher.workers=2", "engine.compile=false", "trainer.epochs=100000")
    try:
        wait_until(lambda: all(logged_step(folder) > 0 for folder in folders))
        if sys.platform == "linux":
            pids = driver.pid, *(read_run(folder).record.pid for folder in folders)
            assert len(set(pids)) == 3 and len({Path(f"/proc/{pid}/cmdline").read_bytes() for pid in pids}) == 1
    finally:
        driver.kill()
    driver.communicate(timeout=120)
    wait_until(lambda: all(read_run(folder).status == "interrupted" for folder in folders))
    assert read_run(Path("runs/s")).status == "lost"
