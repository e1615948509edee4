"""Run folders on a network file system, which is mocked: locks that outlive their host, and stale handles."""

import errno
import fcntl
import json
import os
import socket
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mlrun
from mlrun.cli.app import app
from mlrun.runs import takeover
from mlrun.runs.writer import RunWriter
from mlrun.sweep.planning import make_plan
from mlrun.sweep.state import SweepState

QUICK = ["trainer.epochs=1", "trainer.batch_size=500", "model.hidden=[4]"]
FOLDER = Path("runs/a")


def invoke(*arguments, status=0):
    result = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def record(**facts):
    (FOLDER / "run.json").write_text(json.dumps(json.loads((FOLDER / "run.json").read_text()) | facts))


@pytest.fixture
def stranded(project, monkeypatch):
    """A run whose lock is still held for a host that fell silent an hour ago."""
    monkeypatch.setattr(takeover, "_WATCH_SECONDS", 0)
    mlrun.train("digits_mlp", [*QUICK, "run_id=a"])
    record(status="running", host="dead", heartbeat=time.time() - 3600)
    with (FOLDER / ".lock").open("ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        yield


def test_a_dead_hosts_lock_stops_no_resume(stranded):
    assert [run["status"] for run in invoke("ls")] == [invoke("cancel", "a")["status"]] == ["lost"]
    assert invoke("resume", "a", "trainer.epochs=2")["step"] == 6


def test_a_dead_hosts_lock_stops_no_removal(stranded):
    invoke("rm", "a", "--yes")
    assert not list(FOLDER.parent.iterdir())


@pytest.mark.parametrize("holder", ["beating", "here", "with a wrong clock"])
def test_a_live_holders_lock_stays(stranded, monkeypatch, holder):
    if holder == "beating":
        record(heartbeat=time.time())
    elif holder == "here":
        record(host=socket.gethostname())
    else:
        monkeypatch.setattr(takeover.time, "sleep", lambda seconds: record(heartbeat=time.time() - 3590))
    before = (FOLDER / ".lock").stat()
    assert "still running" in invoke("resume", "a", status=2)["error"]
    assert "running" in invoke("rm", "a", "--yes", status=2)["error"]
    assert os.path.samestat(before, (FOLDER / ".lock").stat())


@pytest.mark.parametrize("second_host", [socket.gethostname(), "third"], ids=["same host", "another host"])
def test_a_resume_that_is_still_loading_keeps_the_run(stranded, monkeypatch, second_host):
    first = RunWriter.reopen(FOLDER)
    monkeypatch.setattr(socket, "gethostname", lambda: second_host)
    assert "still running" in invoke("resume", "a", status=2)["error"]
    first.close()
    assert invoke("resume", "a")["status"] == "completed"


@pytest.mark.parametrize("call", ["open", "stat"])
def test_a_record_that_was_just_replaced_is_read_again(project, monkeypatch, call):
    mlrun.train("digits_mlp", [*QUICK, "runs_dir=s", "run_id=t0000"])
    state = SweepState(project / "s", make_plan("digits_mlp", ["seed=0,1"])[0])
    real, stale = getattr(os, call), [errno.ESTALE] * 2

    def flaky(path, *arguments, **options):
        if str(path).endswith("t0000/run.json") and stale:
            raise OSError(stale.pop(), "Stale file handle")
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, call, flaky)
    assert (state.run(0).status, stale) == ("completed", [])
