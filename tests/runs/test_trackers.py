"""Each tracker, read back with its own library after a run was killed past its checkpoint and resumed."""

import json
import struct
import subprocess
import sys

import pytest

import mlrun
from mlrun.runs.trackers import tensorboard
from support import command, history

SHORT = ["trainer.batch_size=360", "trainer.epochs=3", "trainer.log_every_steps=1", "run_id=a"]
KILLER = """
import os, signal
def dies_once(predictions, y):
    if len(y) > 1000 and not os.path.exists("died") and os.path.getsize("runs/a/metrics.jsonl") > 700:
        open("died", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return 1
"""


@pytest.fixture
def expected(project, request, monkeypatch):
    """Trains with a tracker, and gives the (step, loss) pairs that it should hold for each split."""
    for name, value in {
        "ERROR_REPORTING": "false",
        "MODE": "offline",
        "CONFIG_DIR": project,
        "DATA_DIR": project,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    (project / "killer.py").write_text(KILLER)
    settings = ["conf=digits_mlp", *SHORT, f"trackers=[{request.param}]", "metrics=[{_target_:killer.dies_once}]"]
    settings.append("vars.home=${oc.env:HOME}")
    assert command("train", *settings).returncode == -9
    assert history("runs/a")[-1]["step"] == 7
    resumed = command("train", *settings)
    assert "from step 4" in resumed.stderr
    assert "tracker failed" not in resumed.stderr
    return {split: [[each["step"], each["loss"]] for each in history("runs/a", split)] for split in ("train", "val")}


@pytest.mark.parametrize("expected", ["tensorboard"], indirect=True)
def test_tensorboard(expected):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("runs/a/tensorboard", purge_orphaned_data=False).Reload()
    for split, pairs in expected.items():
        read = [[each.step, each.value] for each in events.Scalars(f"{split}/loss")]
        assert read == [pytest.approx(pair) for pair in pairs]


READ_AIM = """
import aim, json
(run,) = aim.Repo("runs").iter_runs()
found = {each.context["split"]: each for each in run.metrics() if each.name == "loss"}
pairs = {split: sorted([step, row[0]] for step, row in metric.data.items()) for split, metric in found.items()}
print(json.dumps([run.name, run["config"]["trainer"]["epochs"], run["config"]["vars"], pairs]))
"""


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Aim cannot be installed")
@pytest.mark.parametrize("expected", ["aim"], indirect=True)
def test_aim(expected):
    # In a process of its own, since Aim leaves threads and exit hooks behind.
    read = subprocess.run([sys.executable, "-c", READ_AIM], stdout=subprocess.PIPE, check=True)
    assert json.loads(read.stdout) == ["a", 3, {"home": "${oc.env:HOME}"}, expected]


def wandb_history(path):
    """A .wandb file is a 7-byte header, then records that each have a 7-byte header with their length."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place = path.read_bytes(), 7
    assert len(content) < 2**15, "records are split across blocks of this size"
    while place + 7 <= len(content):
        (length,) = struct.unpack_from("<H", content, place + 4)
        record = Record.FromString(content[place + 7 : place + 7 + length])
        place += 7 + length
        if record.HasField("history"):
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.parametrize("expected", ["{name:wandb,project:p,mode:offline}"], indirect=True)
def test_wandb(expected, project):
    files = sorted(project.glob("runs/a/wandb/offline-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    rows = [row for path in files for row in wandb_history(path)]
    for split, pairs in expected.items():
        assert [[row["step"], row[f"{split}/loss"]] for row in rows if f"{split}/loss" in row] == pairs


def test_an_aim_server_is_refused_and_not_made_a_folder(project):
    with pytest.raises(mlrun.InputError, match="names an Aim server"):
        mlrun.train("digits_mlp", ["trackers=[{name:aim,repo:'aim://127.0.0.1:53800'}]"])


def test_a_failing_tracker_warns_once_and_the_run_completes(project, monkeypatch, caplog):
    monkeypatch.setattr(tensorboard, "measurements", lambda *arguments: 1 / 0)
    assert mlrun.train("digits_mlp", [*SHORT, "trackers=[tensorboard]"]).status == "completed"
    assert caplog.text.count("tensorboard tracker failed (ZeroDivisionError") == 1


def test_a_tracker_that_is_misspelt_or_not_installed_is_refused(project, monkeypatch):
    with pytest.raises(mlrun.InputError, match="Did you mean 'tensorboard'"):
        mlrun.train("digits_mlp", ["trackers=[tensorbord]"])
    monkeypatch.setitem(sys.modules, "aim", None)
    with pytest.raises(mlrun.InputError, match=r"pip install '\.\[aim\]'"):
        mlrun.train("digits_mlp", ["trackers=[aim]"])
    assert not (project / "runs").exists()
