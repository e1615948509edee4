"""Whole runs: accuracy, exact resume, and moving between layouts and engines."""

import json
import signal

import pytest

import mlrun
from engines.popxl.target import DEVICE, distance, named, overrides
from support import assert_same_run, command, history, launch, logged_step, saved, wait_until

EVERY_LAYOUT = [
    {"replicas": replicas, "shard": shard, "remote": remote, **groups}
    for replicas in (1, 2, 4, 8)
    for groups in [{}, {"group_size": 2}, {"group_size": 2, "group_stride": 2}][: 3 if replicas > 2 else 1]
    for shard in (False, True)[:replicas]
    for remote in (False, True)
]
QUICK = {"replicas": 4, "shard": True, "remote": False, "group_size": 2}


@pytest.mark.parametrize(
    "layout",
    [each if each == QUICK else pytest.param(each, marks=pytest.mark.long) for each in EVERY_LAYOUT],
    ids=named,
)
def test_digits_are_learnt(project, layout):
    finished = command("train", "conf=digits_mlp", *overrides(**layout), "--json")
    assert finished.returncode == 0, finished.stderr
    run, simulated = json.loads(finished.stdout), DEVICE == "sim"
    assert run["metrics"]["val/accuracy"] >= 0.96
    assert (run["engine"], run["simulated"]) == ("popxl", simulated)
    assert json.loads((project / run["dir"] / "run.json").read_text())["simulated"] is simulated
    assert ("simulated IPU" in finished.stderr) is ("simulated" in command("ls").stdout) is simulated


@pytest.mark.parametrize(
    ("number", "layout"),
    [
        (signal.SIGKILL, {"replicas": 2, "shard": True, "remote": True}),
        pytest.param(signal.SIGTERM, {"steps_per_call": 5}, marks=pytest.mark.long),
        pytest.param(signal.SIGKILL, {"precision": "16-mixed"}, marks=pytest.mark.long),
        pytest.param(signal.SIGKILL, {"replicas": 8, "group_size": 4, "shard": True}, marks=pytest.mark.long),
    ],
    ids=named,
)
def test_a_killed_run_resumes_to_the_same_bytes(project, number, layout):
    settings = ["model.hidden=[15]", "model.dropout=0.1", "model.batch_norm=true", "trainer.epochs=12"]
    settings += ["trainer.log_every_steps=1", *overrides(**layout)]
    unbroken, folder = mlrun.train("digits_mlp", settings), project / "runs/killed"
    for target in (20, 110):
        with launch("train", "conf=digits_mlp", *settings, "trainer.checkpoint_every_steps=7", "run_id=killed") as run:
            wait_until(lambda target=target: logged_step(folder) >= target or run.poll() is not None)
            run.send_signal(number)
            run.communicate()
        assert run.returncode in (-number, 128 + number)
    mlrun.resume(folder)
    assert_same_run(folder, unbroken.dir)


def test_a_run_continues_under_other_layouts_and_engines(project):
    settings = ["optimizer=sgd", "optimizer.momentum=0.9", "optimizer.lr=0.01", "scheduler=constant"]
    settings += ["model.hidden=[13]", "trainer.microbatch_size=8", "trainer.epochs=null"]
    run = mlrun.train("digits_mlp", [*settings, "trainer.max_steps=5", *overrides(replicas=4, shard=True)])
    mlrun.resume(run, ["trainer.max_steps=10", "engine=numpy"])
    mlrun.resume(run, ["trainer.max_steps=15", *overrides(replicas=2, remote=True)])
    mlrun.resume(run, ["trainer.max_steps=20", "engine.replicas=4", "engine.group_size=2", "engine.shard=true"])
    expected = mlrun.train("digits_mlp", [*settings, "trainer.max_steps=20"])
    weights = [{k: v for k, v in saved(each.dir).items() if not k.startswith("loop/")} for each in (run, expected)]
    assert distance(*weights) < 1e-5
    assert history(run.dir, "val")[-1]["loss"] == pytest.approx(history(expected.dir, "val")[-1]["loss"], rel=1e-5)
