"""Runs that are detached on this machine."""

import json
import os
import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mlrun
from mlrun.cli.app import app
from mlrun.runs.run import read_run
from support import assert_same_run, logged_step, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")  # the job outlives its Popen

SLOW = """
import os, time

def metric(predictions, y):
    time.sleep(0.3 * os.path.exists("hold"))
    return 0
"""
SETTINGS = ["trainer.epochs=60", "trainer.batch_size=500", "model.hidden=[4]", "metrics=[{_target_:slow.metric}]"]


def ask(*arguments, status=0):
    result = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_a_detached_run_is_cancelled_lost_and_waited_for_and_ends_as_an_unbroken_one(project):
    Path("slow.py").write_text(SLOW)
    unbroken = mlrun.train("digits_mlp", SETTINGS)
    Path("hold").touch()
    assert ask("train", "conf=digits_mlp", *SETTINGS, "run_id=a", "--detach")["status"] == "queued"
    wait_until(lambda: logged_step("runs/a") > 0)
    stopped = ask("cancel", "a")
    assert (stopped["status"], stopped["step"]) == ("interrupted", logged_step("runs/a"))

    ask("resume", "a", "--detach")
    assert "Stop it first" in ask("rm", "a", "--yes", status=2)["error"]
    wait_until(lambda: logged_step("runs/a") > stopped["step"])
    os.kill(read_run(Path("runs/a")).record.pid, signal.SIGKILL)
    wait_until(lambda: ask("show", "a")["status"] == "lost")
    assert "ended without saving" in ask("show", "a")["error"]

    ask("resume", "a", "--detach")
    Path("hold").unlink()
    assert ask("resume", "a")["status"] == "completed"  # which only waits
    assert_same_run("runs/a", unbroken.dir)
