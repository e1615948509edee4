"""Standard streams that are closed, full or no longer read."""

import os
import shlex
import subprocess

import pytest

import mlrun
from mlrun.runs.run import read_run
from support import COMMAND, assert_same_run

CHATTY = "import sys\ndef chatty(predictions, y):\n    print('out'); print('error', file=sys.stderr)\n    return 0\n"
SETTINGS = ["model.hidden=[4]", "trainer.epochs=2", "trainer.batch_size=720", "metrics=[{_target_: own.chatty}]"]


def shell(redirections, *arguments, **options):
    line = f"exec {shlex.join([*COMMAND, *arguments])} {redirections}"
    return subprocess.run(line, shell=True, text=True, timeout=600, **options)


UNREAD, CLOSED, FULL = "", "<&- >&- 2>&-", ">/dev/null 2>/dev/full"
LONG = [("train", CLOSED), ("sweep", UNREAD), ("sweep", FULL)]


@pytest.mark.parametrize(
    ("verb", "redirections"),
    [
        ("train", UNREAD),
        ("train", FULL),
        ("sweep", CLOSED),
        *(pytest.param(*each, marks=pytest.mark.long) for each in LONG),
    ],
)
def test_messages_that_go_nowhere_change_nothing(project, verb, redirections):
    (project / "own.py").write_text(CHATTY)
    reader, writer = os.pipe()
    os.close(reader)
    swept = ["seed=0,1", "launcher.workers=1", "sweep.stack=false"] * (verb == "sweep")
    done = shell(redirections, verb, "conf=digits_mlp", *SETTINGS, *swept, "run_id=a", stdout=writer, stderr=writer)
    os.close(writer)
    assert (done.returncode, read_run(project / "runs/a").status) == (0, "completed")
    assert_same_run("runs/a/t0000" if swept else "runs/a", mlrun.train("digits_mlp", SETTINGS).dir)


@pytest.mark.parametrize("arguments", ["ls", "show a --json", "config"])
def test_a_result_that_cannot_be_written_fails_in_one_line(project, arguments):
    mlrun.train("digits_mlp", [*SETTINGS[:3], "run_id=a"])
    done = shell(">/dev/full", *arguments.split(), stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, "Error: Cannot write the result: No space left on device.\n")
