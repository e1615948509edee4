"""A sweep whose driver or worker is killed, or finds the disk full, at any one of its changes to the folder."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

from faults.harness import faulted
from support import assert_same_run, command

SWEEP = ["sweep", "conf=small.yaml", "launcher.workers=1", "run_id=s"]
STACKED = ["optimizer.lr=0.01,0.3,0.1,1", "trainer.checkpoint_every_steps=null"]
KINDS = {
    "singly": ["optimizer.lr=0.3,0.1", "trainer.epochs=2"],
    "stacked": [*STACKED, "trainer.early_stop_patience=1"],
    "pruned": [*STACKED, "sweep.pruner=halving"],
}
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
    assert break_and_finish("worker", "kill", [8], *KINDS["singly"]) == 1


@pytest.mark.long
@pytest.mark.parametrize("who", PROCESSES)
@pytest.mark.parametrize("what", ["kill", "full"])
@pytest.mark.parametrize(("kind", "stride"), [("singly", 3), ("stacked", 7)])
def test_at_changes_from_first_to_last(who, what, kind, stride):
    assert break_and_finish(who, what, itertools.count(0, stride), *KINDS[kind]) > 2
