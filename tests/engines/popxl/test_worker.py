"""The worker process, behind a mock SDK: the simulator under the name popxl, with a fault that each test chooses."""

import contextlib
import json
import os
import shlex
import signal
import socket
import threading
from pathlib import Path

import numpy as np
import pytest

import mlrun
from engines.popxl.target import python38
from mlrun.engines.popxl.channel import receive, send
from support import assert_same_run, command, launch, logged_step, wait_until

MOCK = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
import numpy
from mlrun.engines.popxl import sim

del sys.modules["popxl"]
sim.install()
import popxl

here = Path(__file__).parent
fault = (here / "fault").read_text()
helper = subprocess.Popen(["sleep", "600"])  # as a compiler would be
facts = {"pids": [os.getpid(), helper.pid], "path": sys.path, "environment": dict(os.environ)}
facts.update(python=sys.version_info[:2], numpy=numpy.__version__)
print("a progress bar")

class Session(popxl.Session):
    calls = 0

    def __init__(self, ir, device, **options):
        facts.update(device=device, modules=[name for name in sys.modules if name.startswith("mlrun.")])
        (here / "facts.part").write_text(json.dumps(facts))
        (here / "facts.part").rename(here / "facts.json")
        if fault == "compile":
            raise RuntimeError("Out of memory on tile 7")
        if fault == "busy":
            sum(range(10**15))  # holds the GIL
        super().__init__(ir, device, **options)

    def run(self, inputs):
        self.calls += 1
        if self.calls == 12 and fault == "crash":
            print("link failure \\x1b[2J", file=sys.stderr)
            os.kill(os.getpid(), signal.SIGKILL)
        if self.calls == 12 and fault == "hang":
            time.sleep(600)
        return super().run(inputs)

popxl.Session = Session
"""


class MockSdk:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "popxl.py").write_text(MOCK)
        (folder / "enable").write_text(
            f'[ -z "$POPLAR_SDK_ENABLED$1" ] || return 1\nexport PYTHONPATH={shlex.quote(str(folder))}:$PYTHONPATH\n'
        )
        self.settings = ["engine=popxl", f"engine.python={python38()}", "trainer.epochs=3", "model.hidden=[8]"]
        self.enabled = [*self.settings, f"engine.sdk={folder}"]
        self.set_fault("")

    def set_fault(self, fault):
        (self.folder / "fault").write_text(fault)

    def facts(self):
        wait_until((self.folder / "facts.json").exists)
        return json.loads((self.folder / "facts.json").read_text())

    def wait_until_gone(self):
        pids = self.facts()["pids"]
        wait_until(lambda: not any(map(is_running, pids)))


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.fixture
def sdk(project):
    return MockSdk(project / "poplar sdk $3.4")


@pytest.mark.parametrize("already_enabled", [False, True])
def test_the_worker_sees_the_sdk_and_none_of_the_hosts_libraries(sdk, project, monkeypatch, already_enabled):
    libraries = str(Path(np.__file__).parents[1])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([libraries, str(sdk.folder)]))
    monkeypatch.setenv("POPLAR_SDK_ENABLED", str(sdk.folder))
    monkeypatch.delenv("POPXL_CACHE_DIR", raising=False)
    mlrun.train("digits_mlp", sdk.settings if already_enabled else sdk.enabled)
    facts = sdk.facts()
    assert (facts["python"], facts["numpy"][:2], facts["device"]) == ([3, 8], "1.", "ipu_hw")
    assert not {libraries, str(Path(mlrun.__file__).parents[1])} & set(facts["path"])
    assert {name.split(".")[1] for name in facts["modules"]} == {"graph", "engines", "popxl_simulator"}
    assert facts["environment"]["POPXL_CACHE_DIR"] == str(project / ".cache/mlrun/popxl")
    sdk.wait_until_gone()


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("compile", ["failed while compiling", "Out of memory on tile 7"]),
        ("crash", ["failed while training", "signal 9", "link failure"]),
        pytest.param("hang", ["no answer for 10 s", "engine.timeout_s"], marks=pytest.mark.long),
    ],
)
def test_a_fault_is_explained_and_the_run_resumes(sdk, project, fault, messages):
    unbroken = mlrun.train("digits_mlp", sdk.enabled)
    sdk.set_fault(fault)
    patience = ["engine.timeout_s=10"] * (fault == "hang")
    failed = command("train", "conf=digits_mlp", *sdk.enabled, *patience, "run_id=faulty", "--json")
    assert (failed.returncode, json.loads(failed.stdout)["status"]) == (1, "failed")
    assert all(message in " ".join(failed.stderr.split()) for message in messages), failed.stderr
    assert "Traceback" not in failed.stderr and "\x1b[2J" not in failed.stderr
    sdk.wait_until_gone()
    sdk.set_fault("")
    assert_same_run(mlrun.resume("faulty").dir, unbroken.dir)


def test_a_worker_that_is_compiling_dies_with_its_host(sdk):
    sdk.set_fault("busy")
    with launch("train", "conf=digits_mlp", *sdk.enabled) as host:
        assert all(map(is_running, sdk.facts()["pids"]))
        host.kill()
    sdk.wait_until_gone()


def test_a_signal_to_every_process_of_a_job_still_saves(sdk, project):
    with launch("train", "conf=digits_mlp", *sdk.enabled, "trainer.epochs=9999", "run_id=job", "--json") as host:
        wait_until(lambda: logged_step(project / "runs/job") > 0)
        for pid in (sdk.facts()["pids"][0], host.pid):
            os.kill(pid, signal.SIGTERM)
        run = json.loads(host.communicate()[0])
    assert (host.returncode, run["status"]) == (128 + signal.SIGTERM, "interrupted")
    assert run["step"] >= logged_step(project / "runs/job")
    sdk.wait_until_gone()


def test_arrays_cross_the_channel_unchanged():
    large = np.random.default_rng(0).normal(size=(700, 900)).astype("f").T
    arrays = {"large": large, "scalar": np.array(3, np.int32), "empty": np.zeros((0, 2)), "é": np.array([True])}
    near, far = socket.socketpair()
    with near, far:
        sender = threading.Thread(target=lambda: (send(near, {"do": "run"}, arrays), near.shutdown(socket.SHUT_WR)))
        sender.start()
        message, received = receive(far)
        sender.join()
        with pytest.raises(EOFError):
            receive(far)
    assert (message, list(received)) == ({"do": "run"}, list(arrays))
    for name, array in arrays.items():
        np.testing.assert_array_equal(received[name], array, strict=True)
