"""Stacked sweeps through the command, against the same trials run singly and against unbroken sweeps."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import mlrun
from mlrun.runs.run import read_run
from support import assert_same_run, command, history, logged_step, saved, wait_until

ONE = "launcher.workers=1"
FOUR = ["optimizer.lr=0.02,0.05", "seed=0,1"]


@pytest.fixture
def lab(lab):
    """Every trial of a stack waits in turn, so each waits less."""
    (lab / "probes.py").write_text((lab / "probes.py").read_text().replace("sleep(0.5)", "sleep(0.08)"))
    return lab


def statuses(sweep):
    return [trial["status"] for trial in sweep["trials"]]


def record(folder):
    return json.loads(Path(folder, "run.json").read_text())


def stacks(sweep):
    return [len(record(trial["dir"]).get("stack", ())) for trial in sweep["trials"]]


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder, "checkpoints").iterdir()}


def assert_close_runs(stacked, single):
    assert history(stacked) == [pytest.approx(each, abs=1e-8) for each in history(single)]
    assert files(stacked).keys() == files(single).keys()
    for which in ("last", "best"):
        found, expected = saved(stacked, which), saved(single, which)
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(found[name], array, rtol=0, atol=1e-8, err_msg=name)


def assert_same_sweep(one, other):
    for first, second in zip(*(sorted(Path(each).glob("t0*")) for each in (one, other)), strict=True):
        assert_same_run(first, second)
        assert files(first) == files(second)


@pytest.mark.parametrize("engine", ["numpy", "torch"])
def test_stacked_trials_match_single_runs_in_float64(project, ask, engine):
    """228 steps of each, through short batches, microbatches, batch norm, dropout, averaging and a test split."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 6))
    y = (x[:, 0] > 0).astype(int) + (x[:, 1] > 1)
    np.savez(
        "d.npz", x_train=x[:300], y_train=y[:300], x_val=x[300:350], y_val=y[300:350], x_test=x[350:], y_test=y[350:]
    )
    Path("c.yaml").write_text("""
dtype: float64
data: {name: arrays, path: d.npz}
model: {name: mlp, hidden: [8], batch_norm: true}
optimizer: {name: adamw}
metrics: [accuracy, auroc]
trainer: {epochs: 6, batch_size: 8, microbatch_size: 6, ema_decay: 0.9, clip_norm: 1.0, track_grad_norm: 2}
""")
    axes = ["optimizer.lr=1e-3,3e-4", "model.dropout=0.1,0.3", "seed=0,1"]
    sweep = ask("sweep", "conf=c.yaml", *axes, f"engine={engine}", ONE)
    assert stacks(sweep) == [8] * 8
    for trial in sweep["trials"][:: 1 if engine == "numpy" else 7]:
        single = mlrun.train("c.yaml", [f"{key}={value}" for key, value in trial["overrides"].items()])
        assert_close_runs(trial["dir"], single.dir)
        assert trial["metrics"] == pytest.approx(single.metrics, abs=1e-8)


def test_what_cannot_or_need_not_be_stacked_is_not(project, ask):
    quick = ["conf=digits_mlp", "trainer.max_steps=2", ONE]
    assert stacks(ask("sweep", *quick, "seed=0,1,2,3", "sweep.stack=false")) == [0] * 4
    assert stacks(ask("sweep", *quick, "seed=0,1,2,3", "model.hidden=[8],[512,512]")) == [4] * 4 + [0] * 4
    mixed = ask("sweep", *quick, "model.dropout=0.0,0.1,0.2", "seed=0,1")
    assert (stacks(mixed), statuses(mixed)) == ([0] * 2 + [4] * 4, ["completed"] * 6)


@pytest.mark.parametrize("engine", ["numpy", pytest.param("torch", marks=pytest.mark.long)])
def test_a_killed_sweep_resumes_its_stack_to_the_same_bytes(lab, ask, background, engine):
    settings = ["conf=lab.yaml", *FOUR, "trainer.epochs=20", f"engine={engine}", "engine.threads=1"]
    settings += ["trainer.checkpoint_every_steps=2"] * (engine == "torch")  # and on NumPy, by the clock
    unbroken = ask("sweep", *settings, ONE)
    (lab / "hold").touch()
    driver = background("sweep", *settings, ONE, "run_id=s")
    wait_until(lambda: Path("runs/s/t0001/checkpoints/best.safetensors").exists())
    os.kill(record("runs/s/t0000")["pid"], signal.SIGKILL)
    driver.kill()
    driver.wait()
    (lab / "hold").unlink()
    wait_until(lambda: read_run(Path("runs/s/t0000")).status == "lost")
    # As if the kill had come between two trials' saves, and before another had a folder.
    Path("runs/s/t0000/checkpoints/last.safetensors").write_bytes(b"")
    Path("runs/s/t0003").rename("gone")
    assert stacks(ask("resume", "s", "launcher.workers=2")) == [4] * 4
    assert_same_sweep("runs/s", unbroken["dir"])


@pytest.mark.long
def test_cancelling_one_trial_stops_only_it_and_a_dead_worker_loses_nothing(lab, ask, background):
    settings = ["conf=lab.yaml", *FOUR, "trainer.epochs=40", ONE]
    unbroken = ask("sweep", *settings)
    (lab / "hold").touch()
    driver = background("sweep", *settings, "run_id=s", "--json")
    wait_until(lambda: logged_step("runs/s/t0003") > 0)
    assert ask("cancel", "s/t0001")["status"] == "interrupted"
    os.kill(record("runs/s/t0000")["pid"], signal.SIGKILL)
    (lab / "hold").unlink()
    assert statuses(json.loads(driver.stdout.read())) == ["completed", "interrupted", "completed", "completed"]
    assert "Its trials go on from their checkpoints" in Path("stderr-0.txt").read_text()
    assert statuses(ask("resume", "s")) == ["completed"] * 4
    assert_same_sweep("runs/s", unbroken["dir"])


def test_an_interrupt_saves_every_trial_and_one_can_go_on_alone(lab, ask, background):
    (lab / "hold").touch()
    driver = background("sweep", "conf=lab.yaml", *FOUR, "trainer.epochs=40", ONE, "run_id=s", "--json")
    wait_until(lambda: logged_step("runs/s/t0003") > 0)
    driver.send_signal(signal.SIGINT)
    sweep = json.loads(driver.stdout.read())
    assert (driver.wait(), statuses(sweep)) == (130, ["interrupted"] * 4)
    assert [trial["step"] for trial in sweep["trials"]] == [logged_step("runs/s/t0000")] * 4
    (lab / "hold").unlink()
    assert "goes on alone" in command("resume", "s/t0002").stderr
    assert stacks(ask("resume", "s")) == [4, 4, 0, 4]


def test_pruned_trials_leave_the_stack_with_their_other_seeds(project, ask):
    grid = ["optimizer.lr=1e-2,1e-5,1e-6", "seed=0,1", "sweep.pruner=halving", "dtype=float64"]
    quick = ["conf=digits_mlp", "trainer.epochs=3", "trainer.batch_size=500", "model.hidden=[8]"]
    sweep = ask("sweep", *quick, *grid, ONE)
    assert (stacks(sweep), statuses(sweep)) == ([6] * 6, ["completed"] * 2 + ["pruned"] * 4)
    assert [trial["step"] for trial in sweep["trials"]] == [9, 9, 3, 3, 3, 3]
    assert_close_runs(sweep["trials"][1]["dir"], mlrun.train("digits_mlp", [*quick[1:], "seed=1", "dtype=float64"]).dir)


MODEL = """
import os, signal
import mlrun.nn as nn

def model(size, fate):
    if fate == 1:
        raise ValueError("a planted fault")
    if fate == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, size), nn.ReLU(), nn.Linear(size, 10))

def metric(predictions, y, fate):
    if fate == 3 and len(y) > 1000:
        raise ValueError("a late fault")
    if fate == 4 and len(y) > 1000:
        os.kill(os.getpid(), signal.SIGKILL)
    return 0
"""


@pytest.fixture
def fated(project):
    (project / "fated.py").write_text(MODEL)
    (project / "f.yaml").write_text("""
dtype: float64
vars: {fate: 0.0}
model: {_target_: fated.model, size: 8, fate: '${vars.fate}'}
metrics: [{_target_: fated.metric, _partial_: true, fate: '${vars.fate}'}]
optimizer: {name: sgd, lr: 0.01}
trainer: {epochs: 5, batch_size: 500, early_stop_patience: 9}
""")


def test_trials_that_fail_or_stop_early_leave_the_others_as_they_would_have_been(fated, ask):
    cases = [{"vars.fate": 1.0}, {"vars.fate": 2.0}, {"vars.fate": 3.0}, {"optimizer.lr": 1e200}]
    cases += [{"optimizer.lr": 0.0, "trainer.early_stop_patience": patience} for patience in (1, 2)] + [{}, {"seed": 1}]
    plain = {"vars.fate": 0.0, "optimizer.lr": 0.01, "trainer.early_stop_patience": 9, "seed": 0}
    listed = json.dumps([plain | case for case in cases]).replace('"', "")
    sweep = ask("sweep", "conf=f.yaml", f"sweep.cases={listed}", ONE, status=1)
    assert statuses(sweep) == ["failed"] * 4 + ["completed"] * 4
    for trial, cause in zip(sweep["trials"], ("a planted fault", "SIGKILL", "a late fault", "diverged"), strict=False):
        assert cause in trial["error"]
    assert [(trial["step"], len(record(trial["dir"])["stack"])) for trial in sweep["trials"][4:]] == [
        (step, 6) for step in (6, 9, 15, 15)
    ]
    assert all(np.isfinite(array).all() for array in saved(sweep["trials"][3]["dir"]).values())
    for trial in sweep["trials"][4:]:
        assert_close_runs(trial["dir"], mlrun.train("f.yaml", [f"{k}={v}" for k, v in trial["overrides"].items()]).dir)


@pytest.mark.long
def test_a_trial_that_keeps_killing_its_stack_is_found_out(fated, ask):
    sweep = ask("sweep", "conf=f.yaml", "vars.fate=0.0,4.0,0.1,0.2", ONE, status=1)
    assert statuses(sweep) == ["completed", "failed", "completed", "completed"]
    assert "SIGKILL" in sweep["trials"][1]["error"]


def test_a_sweep_passes_on_the_loading_keys_of_a_users_data(project, ask):
    Path("own.py").write_text("import numpy as np\ndef data():\n    return {'train': (np.eye(4), np.arange(4))}\n")
    sweep = ask("sweep", "data._target_=own.data", "data.num_workers=0", "trainer.epochs=1", "seed=0,1,2,3", ONE)
    assert (stacks(sweep), statuses(sweep)) == ([4] * 4, ["completed"] * 4)


def test_a_kill_between_a_pruned_trials_save_and_its_record_changes_no_verdict(project, ask):
    Path("hook.py").write_text("""
import os, signal
import mlrun.sweep.trial as trial

def set_status(folder, status, set_status=trial.set_status):
    if not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return set_status(folder, status)

trial.set_status = set_status

def metric(predictions, y):
    return 0
""")
    quick = ["conf=digits_mlp", "trainer.epochs=3", "trainer.batch_size=500", "model.hidden=[8]", ONE]
    grid = ["optimizer.lr=1e-5,1e-2,1e-3,1e-6", "sweep.pruner=halving"]
    killed, unbroken = (ask("sweep", *quick, *grid, "metrics=[{_target_:hook.metric}]") for _ in range(2))
    assert Path("killed").exists()
    # The first is worse than one that was pruned, and was let through only because it was judged before the others.
    assert statuses(killed) == statuses(unbroken) == ["completed"] * 2 + ["pruned"] * 2
    assert_same_sweep(killed["dir"], unbroken["dir"])
