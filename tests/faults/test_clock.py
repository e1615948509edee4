"""A wall clock that jumps, or that differs between hosts."""

import json
import time

import pytest

import mlrun
from faults.harness import FOLDER, interrupt, train
from mlrun.runs.run import find_run, read_run
from support import after_step, assert_same_run

JUMPS = [-86_400, 86_400]


@pytest.fixture
def jump(monkeypatch):
    return lambda seconds, now=time.time: monkeypatch.setattr(time, "time", lambda: now() + seconds)


@pytest.mark.parametrize("seconds", JUMPS)
def test_a_jump_changes_neither_a_live_run_nor_its_log(jump, seconds):
    def jump_and_look():
        jump(seconds)
        assert read_run(FOLDER).status == "running"
        with pytest.raises(mlrun.InputError, match="still running"):
            mlrun.resume("a")

    unbroken = train()
    with after_step(2, jump_and_look):
        interrupt(4, lambda: train("run_id=a"))
    jump(-seconds)
    assert_same_run(mlrun.resume("a").dir, unbroken.dir)
    times = [json.loads(line)["time"] for line in (FOLDER / "metrics.jsonl").read_text().splitlines()]
    assert times == sorted(times) and 0 <= times[0] <= times[-1] < 3600


@pytest.mark.parametrize(
    ("seconds", "status"), [(-30, "running"), (30, "running"), *((each, "lost") for each in JUMPS)]
)
def test_a_heartbeat_from_another_host_counts_only_near_the_present(seconds, status):
    interrupt(3, lambda: train("run_id=a"))
    record = json.loads((FOLDER / "run.json").read_text())
    record |= {"status": "running", "host": "elsewhere", "heartbeat": time.time() + seconds}
    (FOLDER / "run.json").write_text(json.dumps(record))
    assert read_run(FOLDER).status == status
    if status == "lost":
        assert mlrun.resume("a").status == "completed"


def test_latest_says_when_the_clock_has_gone_back(jump, caplog):
    first = train()
    assert find_run("latest", FOLDER.parent).id == first.id and "clock" not in caplog.text
    jump(-86_400)
    train()
    find_run("latest", FOLDER.parent)
    assert f"{first.id} is the latest only by a clock" in caplog.text
