"""A kill at every stage of creating, saving, finishing and resuming a run."""

import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import mlrun
from engines.torch.conftest import CONFIGS
from faults.harness import FOLDER, each_stage, faulted, interrupt, train
from mlrun.runs.run import list_runs
from support import assert_same_run, on_engines


def assert_tidy(folder):
    assert not list(Path(folder).rglob("*.partial"))


@on_engines("numpy")
def test_at_every_stage_of_a_run(engine):
    unbroken = train(*engine, "runs_dir=whole")
    assert 0 < unbroken.best["step"] < unbroken.step
    for stages in each_stage(lambda: train(*engine, "run_id=a")):
        runs, problems = list_runs(Path("runs"))
        assert not problems and [run.status for run in runs] in ([], ["lost"], ["completed"])
        resumed = train(*engine, "run_id=a")
        assert (resumed.metrics, resumed.best) == (unbroken.metrics, unbroken.best)
        assert_same_run(FOLDER, unbroken.dir)
        assert_tidy(FOLDER)
        assert stages > 20


@pytest.mark.parametrize("keep", [1, pytest.param(2, marks=pytest.mark.long)])
def test_at_every_stage_of_a_resume_that_goes_back_and_changes_the_rate(keep):
    for runs in ("whole", "runs"):
        interrupt(5, lambda runs=runs: train(f"runs_dir={runs}", "run_id=a", f"trainer.keep_checkpoints={keep}"))
        os.truncate(f"{runs}/a/checkpoints/last.safetensors", 100)
    mlrun.resume("whole/a", ["optimizer.lr=0.1"])
    expected = json.loads(Path("whole/a/run.json").read_text())["changes"]
    assert [change["key"] for change in expected] == ["optimizer.lr"]
    for _ in each_stage(lambda: mlrun.resume("a", ["optimizer.lr=0.1"])):
        # The change has either been made, and must then be recorded, or has left no trace.
        made = "lr: 0.1\n" in (FOLDER / "config.yaml").read_text()
        assert made or json.loads((FOLDER / "run.json").read_text())["changes"] == []
        mlrun.resume("a", [] if made else ["optimizer.lr=0.1"])
        assert json.loads((FOLDER / "run.json").read_text())["changes"] == expected
        assert_same_run(FOLDER, "whole/a")
        assert_tidy(FOLDER)


def test_at_every_stage_of_extending_a_completed_run():
    constant = ["scheduler=constant", "run_id=a"]
    unbroken = train(*constant, "runs_dir=whole")
    train(*constant, "trainer.epochs=2")
    for _ in each_stage(lambda: mlrun.resume("a", ["trainer.epochs=3"])):
        made = "epochs: 3\n" in (FOLDER / "config.yaml").read_text()
        assert mlrun.resume("a", [] if made else ["trainer.epochs=3"]).metrics == unbroken.metrics
        assert_same_run(FOLDER, unbroken.dir)


@pytest.mark.long
@pytest.mark.parametrize("tier", ["torch", "lightning"])
def test_at_every_stage_of_a_run_of_the_users_torch_code(project, tier):
    shutil.copytree(Path(__file__).parents[1] / "engines/torch/user_code", project, dirs_exist_ok=True)
    Path("own.yaml").write_text(CONFIGS[tier])
    settings = ["trainer.epochs=2", "trainer.checkpoint_every_steps=3", "run_id=a"]
    unbroken = mlrun.train("own.yaml", [*settings, "runs_dir=whole"])
    for _ in each_stage(lambda: mlrun.train("own.yaml", settings)):
        assert_same_run(mlrun.train("own.yaml", settings).dir, unbroken.dir)


@pytest.mark.long
@on_engines()
@pytest.mark.parametrize(("name", "statuses"), [("kill", [-signal.SIGKILL]), ("term", [0, 128 + signal.SIGTERM])])
def test_a_real_signal_before_any_change_leaves_no_process(engine, name, statuses):
    unbroken, arguments = train(*engine, "runs_dir=whole"), ["train", "conf=small.yaml", *engine, "run_id=a"]
    for number in itertools.count(0, 9 if engine else 1):
        shutil.rmtree("runs", ignore_errors=True)
        if not (done := faulted(f"train {name} {number}", *arguments)):
            break
        assert done.returncode in statuses, done.stderr
        assert_same_run(train(*engine, "run_id=a").dir, unbroken.dir)
    assert number > 30
