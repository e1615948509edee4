"""A process of a run dies, or all of them are signalled: the run resumes, and none is left behind."""

import os
import pty
import signal
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest

import mlrun
from faults.harness import FOLDER, descendants, train
from mlrun.data.workers import reading_in_workers
from mlrun.runs.run import read_run
from support import ENGINES, assert_same_run, command, launch, logged_step, wait_until

OWN = """
import os, time
import numpy as np

class Rows:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.01 * os.path.exists("slow"))
        return np.random.rand(3) + index % 2, index % 2

def data():
    return {"train": Rows()}
"""
SLOW = ["data={_target_: own.data}", "trainer.epochs=30"]
LAYOUTS = {
    "loaders": ["data.num_workers=2"],
    "torch loaders": [*ENGINES["torch"], "data.num_workers=2"],
    "ranks": [*ENGINES["torch"], "engine.devices=2"],
    "ranks with loaders": [*ENGINES["torch"], "engine.devices=2", "data.num_workers=1"],
    "popxl": ENGINES["popxl"],
    "popxl with loaders": [*ENGINES["popxl"], "data.num_workers=2"],
}
LAUNCHES = {"train": [], "sweep": ["seed=0,1", "launcher.workers=1", "sweep.stack=false"]}


def children(pid):
    found = [int(each) for path in Path(f"/proc/{pid}/task").glob("*/children") for each in path.read_text().split()]
    return [each for each in found if b"python" in Path(f"/proc/{each}/cmdline").read_bytes()]


# Each is given the command's process and the one that writes the run, and comes with the run's status afterwards.
BLOWS = {
    "the command is killed": (lambda top, writer: os.kill(top, signal.SIGKILL), ("lost", "interrupted")),
    "the writer is killed": (lambda top, writer: os.kill(writer, signal.SIGKILL), ("lost", "failed")),
    "a child is killed": (lambda top, writer: os.kill(children(writer)[0], signal.SIGKILL), ("failed",)),
    "ctrl-c": (lambda top, writer: os.killpg(top, signal.SIGINT), ("interrupted",)),
    "all are terminated": (lambda *_: [os.kill(pid, signal.SIGTERM) for pid in descendants()], ("interrupted",)),
}
CASES = [
    (verb, layout, blow)
    for verb in LAUNCHES
    for layout in LAYOUTS
    for blow in BLOWS
    if (verb, blow) != ("train", "the writer is killed") and (verb == "train" or "with" in layout)
]


@pytest.fixture(autouse=True)
def slow(small):
    Path("own.py").write_text(OWN)
    Path("slow").touch()


@pytest.mark.long
@pytest.mark.parametrize(("verb", "layout", "blow"), CASES)
def test_the_run_resumes_and_no_process_is_left(verb, layout, blow):
    settings, folder = [*SLOW, *LAYOUTS[layout]], FOLDER / ("t0000" * (verb == "sweep"))
    strike, statuses = BLOWS[blow]
    process = launch(verb, "conf=small.yaml", *settings, *LAUNCHES[verb], "run_id=a", start_new_session=True)
    wait_until(lambda: logged_step(folder) >= 4 or process.poll() is not None)
    strike(process.pid, read_run(folder).record.pid)
    wait_until(lambda: read_run(folder).status != "running")
    Path("slow").unlink()
    assert "Traceback" not in process.communicate()[1]
    wait_until(lambda: not descendants())
    assert read_run(folder).status in statuses
    assert command("resume", "a").returncode == 0
    assert_same_run(folder, train(*settings).dir)


@pytest.mark.parametrize(
    ("on_hangup", "code", "status"),
    [(signal.SIG_DFL, 128 + signal.SIGHUP, "interrupted"), (signal.SIG_IGN, 0, "completed")],
    ids=["plain", "nohup"],
)
def test_a_terminal_that_hangs_up_saves_the_run(on_hangup, code, status):
    def log_in():
        signal.signal(signal.SIGHUP, on_hangup)
        os.login_tty(theirs)

    ours, theirs = pty.openpty()
    options = {"stdout": None, "stderr": None, "preexec_fn": log_in}
    process = launch("train", "conf=small.yaml", *SLOW, "run_id=a", env=os.environ | {"TERM": "xterm"}, **options)
    os.close(theirs)
    while logged_step(FOLDER) < 2:
        os.read(ours, 4096)
    os.close(ours)
    assert process.wait() == code
    assert (read_run(FOLDER).status, read_run(FOLDER).step) == (status, logged_step(FOLDER))


def test_a_loader_worker_that_dies_halfway_through_an_answer():
    def read(pick):
        def send_half(pipe, content):
            os.write(pipe.fileno(), content[:1000])
            if len(content) > 1000:
                os.kill(os.getpid(), signal.SIGKILL)

        Connection._send = send_half
        return np.zeros(100_000)

    with pytest.raises(mlrun.RunError, match="loader worker has died"), reading_in_workers(read, 2) as order:
        order(0)()
