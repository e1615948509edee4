"""A sweep whose driver or worker is killed, or finds the disk full, at any one of its changes to the folder."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from faults.harness import faulted
from mlrun.runs.run import list_runs
from support import ENGINES, assert_same_run, command

SWEEP = ["sweep", "conf=small.yaml", "launcher.workers=1", "run_id=s"]
SINGLY = ["optimizer.lr=0.3,0.1", "trainer.epochs=2"]
STACKED = ["optimizer.lr=0.01,0.3,0.1,1", "trainer.checkpoint_every_steps=null", "trainer.early_stop_patience=1"]
PROCESSES = {"driver": "sweep", "worker": "mlrun.sweep.local.worker"}


def finish(*arguments):
    done = command(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def break_and_finish(who, what, numbers, *settings):
    """Returns how many of the faults came about."""
    unbroken, met = finish(*SWEEP, *settings, "runs_dir=whole"), 0
    for number in numbers:
        shutil.rmtree("runs", ignore_errors=True)
        if not faulted(f"{PROCESSES[who]} {what} {number}", *SWEEP, *settings):
            break
        met += 1
        assert finish(*SWEEP, *settings)["leaderboard"] == unbroken["leaderboard"]
        for trial in unbroken["trials"]:
            assert_same_run(Path("runs/s", trial["id"]), trial["dir"])
        assert Path("runs/s/leaderboard.csv").read_text() == Path("whole/s/leaderboard.csv").read_text()
    return met


def test_a_worker_that_is_killed_while_it_creates_a_trial():
    assert break_and_finish("worker", "kill", [8], *SINGLY) == 1


@pytest.mark.long
@pytest.mark.parametrize("who", PROCESSES)
@pytest.mark.parametrize("what", ["kill", "full"])
def test_at_every_third_change(who, what):
    assert break_and_finish(who, what, itertools.count(0, 3), *SINGLY) > 5


@pytest.mark.long
@pytest.mark.parametrize("what", ["kill", "term", "full"])
def test_at_every_ninth_change_once_a_stack_has_begun(what):
    assert break_and_finish("worker", what, itertools.count(26, 9), *STACKED) > 10


@pytest.mark.long
@pytest.mark.parametrize("engine", ["numpy", "torch"])
def test_a_stack_that_was_moved_and_whose_trials_go_back_to_different_steps(engine):
    settings = [*SWEEP, *STACKED[:1], *ENGINES[engine], "trainer.epochs=6"]
    unbroken = finish(*settings, "runs_dir=whole")
    assert faulted(f"{PROCESSES['worker']} term 250", *settings).returncode == 143
    Path("runs/s").rename("moved")
    assert all(trial.record.stack and 2 < trial.step < 12 for trial in list_runs(Path("moved"))[0])
    Path("moved/t0001/checkpoints/last.safetensors").write_bytes(b"")
    shutil.rmtree("moved/t0002")
    finish("resume", "moved")
    for trial in unbroken["trials"]:
        assert_same_run(Path("moved", trial["id"]), trial["dir"])
