"""Sweeps on this machine, through the command."""

import contextlib
import csv
import json
import os
import pty
import signal
import statistics
import subprocess
from pathlib import Path

import pytest

import mlrun
from mlrun.runs.run import read_run
from support import COMMAND, assert_same_run, command, history, logged_step, wait_until

LONG = ["trainer.epochs=100", "engine.threads=1"]
QUICK = ["conf=digits_mlp", "trainer.epochs=2", "trainer.batch_size=500"]


def statuses(sweep):
    return [trial["status"] for trial in sweep["trials"]]


def test_trials_equal_train_and_the_best_config_repeats_the_winner(project, ask):
    sweep = ask("train", "-m", *QUICK, "optimizer=sgd,adam", "optimizer.lr=1e-3,1e-2", "launcher.workers=2")
    assert [trial["overrides"] for trial in sweep["trials"]] == [
        {"optimizer": name, "optimizer.lr": lr} for name in ("sgd", "adam") for lr in (0.001, 0.01)
    ]
    for trial in sweep["trials"]:
        overrides = [f"{key}={value}" for key, value in trial["overrides"].items()]
        assert_same_run(trial["dir"], mlrun.train("digits_mlp", [*QUICK[1:], *overrides, "engine.threads=1"]).dir)
    assert len({read_run(Path(trial["dir"])).record.pid for trial in sweep["trials"]}) <= 2
    lowest = min(sweep["trials"], key=lambda trial: trial["best"]["metrics"]["val/loss"])
    assert sweep["best"]["id"] == lowest["id"]
    for conf in (sweep["best"]["config"], lowest["dir"]):
        again = mlrun.train(conf)
        assert again.dir.parent == project / "runs"
        assert_same_run(again.dir, lowest["dir"])


def test_five_folds_and_three_seeds_are_averaged(project, ask):
    sweep = ask("sweep", *QUICK, "data.folds=5", "seed=0,1,2", "trainer.monitor=val/accuracy")
    assert [tuple(trial["overrides"].values()) for trial in sweep["trials"]] == [
        (seed, fold) for seed in range(3) for fold in range(5)
    ]
    # The fingerprint covers the rows of each split.
    prints = [read_run(Path(trial["dir"])).record.fingerprint for trial in sweep["trials"]]
    assert prints == prints[:5] * 3
    assert len(set(prints)) == 5
    values = [max(record["accuracy"] for record in history(trial["dir"], "val")) for trial in sweep["trials"]]
    (row,) = csv.DictReader(Path(sweep["dir"], "leaderboard.csv").read_text().splitlines())
    expected = pytest.approx([statistics.mean(values), statistics.stdev(values), 15])
    assert [float(row[key]) for key in ("mean", "std", "count")] == expected
    assert [sweep["best"][key] for key in ("mean", "std", "count")] == expected


def test_one_diverges_one_raises_and_one_worker_is_killed(lab, ask):
    cases = "[{optimizer.lr: 1e30}, {vars.fate: raise}, {vars.fate: die}, {seed: 1}, {seed: 2}, {seed: 3}]"
    sweep = ask("sweep", "conf=lab.yaml", f"sweep.cases={cases}", "launcher.workers=2", status=1)
    assert statuses(sweep) == ["failed"] * 3 + ["completed"] * 3
    shown = command("show", "latest").stdout
    for trial, cause in zip(sweep["trials"], ("diverged", "a planted fault", "SIGKILL"), strict=False):
        assert cause in trial["error"]
        assert cause in shown
    (lab / "mended").touch()
    assert statuses(ask("resume", "latest", status=1)) == ["failed"] * 2 + ["completed"] * 4


def test_the_driver_is_killed_in_trial_six_of_ten(lab, ask, background):
    (lab / "hold-5").touch()
    settings = ["trainer.epochs=30", "engine.threads=1"]
    driver = background("sweep", "conf=lab.yaml", *settings, "vars.label=range(10)", "launcher.workers=1", "run_id=s")
    wait_until(lambda: logged_step("runs/s/t0005") > 0)
    assert "still running" in ask("resume", "s", status=2)["error"]
    driver.kill()
    driver.wait()
    wait_until(lambda: read_run(Path("runs/s/t0005")).status == "interrupted")  # its worker saves and leaves
    left = ask("show", "s")
    assert (left["status"], statuses(left)) == ("lost", ["completed"] * 5 + ["interrupted"] + ["queued"] * 4)
    finished = {path: path.stat().st_mtime_ns for path in Path("runs/s").glob("t000[0-4]/**/*")}
    partial = Path("runs/s/t0005/metrics.jsonl").read_text()
    unbroken = mlrun.train("lab.yaml", settings)
    (lab / "hold-5").unlink()
    (lab / "probes.py").write_text("raise SystemError('edited since')")
    (lab / "lab.yaml").unlink()
    (lab / "elsewhere").mkdir()
    assert statuses(ask("resume", lab / "runs/s", "launcher.workers=2", cwd="elsewhere")) == ["completed"] * 10
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    assert Path("runs/s/t0005/metrics.jsonl").read_text().startswith(partial)
    assert_same_run("runs/s/t0005", unbroken.dir)
    assert_same_run("runs/s/t0009", unbroken.dir)


@pytest.mark.parametrize("way", ["cancel", "interrupt"])
def test_stopping_a_sweep_saves_its_trials(lab, ask, background, way):
    (lab / "hold").touch()
    driver = background("sweep", "conf=lab.yaml", *LONG, "seed=0,1,2", "launcher.workers=2", "run_id=s", "--json")
    wait_until(lambda: min(logged_step("runs/s/t0000"), logged_step("runs/s/t0001")) > 0)
    if way == "cancel":
        assert ask("cancel", "s")["status"] == "interrupted"
    else:
        driver.send_signal(signal.SIGINT)
    sweep = json.loads(driver.stdout.read())
    assert driver.wait() == (143 if way == "cancel" else 130)
    assert statuses(sweep) == ["interrupted", "interrupted", "queued"]
    assert sweep["trials"][0]["step"] == logged_step("runs/s/t0000")


def test_cancel_stops_one_run_or_one_trial(lab, ask, background):
    (lab / "hold-a").touch()
    run = background("train", "conf=lab.yaml", *LONG, "vars.label=a", "run_id=r")
    driver = background("sweep", "conf=lab.yaml", *LONG, "vars.label=a,b", "launcher.workers=1", "run_id=s", "--json")
    wait_until(lambda: min(logged_step("runs/r"), logged_step("runs/s/t0000")) > 0)
    assert ask("cancel", "r")["step"] == logged_step("runs/r")
    assert run.wait() == 143
    assert "nothing to stop" in command("cancel", "r").stderr
    assert ask("cancel", "s/t0000")["status"] == "interrupted"
    assert statuses(json.loads(driver.stdout.read())) == ["interrupted", "completed"]


@pytest.mark.long
def test_a_resumed_search_tries_what_an_unbroken_one_does(project, ask):
    search = [*QUICK, "optimizer.lr=tag(log,interval(1e-5,1))", "launcher.workers=1", "sweep.startup_trials=3"]
    search += ["sweep.pruner=median", "trainer.epochs=3"]
    unbroken = ask("sweep", *search, "sweep.trials=10")
    ask("sweep", *search, "sweep.trials=5")
    resumed = ask("resume", "latest", "sweep.trials=10")
    assert resumed["leaderboard"] == unbroken["leaderboard"]
    pruned = [trial for trial in resumed["trials"] if trial["status"] == "pruned"]
    assert pruned
    assert all(trial["step"] < 9 for trial in pruned)
    assert resumed["best"]["status"] == "completed"


def test_a_pruned_setting_skips_its_other_seeds(project, ask):
    grid = ["optimizer.lr=1e-2,1e-6", "seed=0,1", "sweep.pruner=halving", "launcher.workers=1"]
    sweep = ask("sweep", *QUICK, *grid, "sweep.stack=false")
    assert statuses(sweep) == ["completed", "completed", "pruned", "pruned"]
    assert [trial["step"] for trial in sweep["trials"]] == [6, 6, 3, 0]
    assert ask("resume", "latest")["trials"] == sweep["trials"]


def test_a_named_sweep_continues_and_refuses_other_settings(project, ask):
    first = ask("sweep", *QUICK, "seed=0,1", "run_id=s")
    assert ask("sweep", *QUICK, "seed=0,1", "run_id=s", "launcher.workers=1") == first
    assert "other settings" in ask("sweep", *QUICK, "seed=0,2", "run_id=s", status=2)["error"]
    assert "cannot change within a sweep" in ask("resume", "s", "trainer.epochs=9", status=2)["error"]
    with pytest.raises(mlrun.InputError, match="is a sweep"):
        mlrun.train("digits_mlp", ["run_id=s"])
    with pytest.raises(mlrun.InputError, match="Name one of its trials"):
        mlrun.resume("s")
    (listed,) = ask("ls")
    assert (listed["id"], listed["status"], listed["counts"]) == ("s", "completed", {"completed": 2})
    Path("runs/s/t0001/run.json").write_text("{")
    assert statuses(ask("show", "s")) == ["completed", "failed"]


def test_a_dry_run_lists_the_trials_and_writes_nothing(project):
    done = command("sweep", *QUICK, "model.hidden=[8],[8,8]", "--dry-run")
    assert done.stdout.splitlines() == ["t0000  model.hidden=[8]", "t0001  model.hidden=[8,8]"]
    assert not list(project.iterdir())


def test_a_terminal_gets_a_live_table_and_users_text_stays_text(lab):
    reader, writer = pty.openpty()
    arguments = ["sweep", "conf=lab.yaml", "vars.label='[red]x','=1+1\x1b[2J'"]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    (lab / "hold").touch()
    process = subprocess.Popen([*COMMAND, *arguments], stderr=writer, env=environment)
    os.close(writer)
    screen = b""
    with open(reader, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while chunk := terminal.read(4096):
            screen += chunk
    assert process.wait() == 0
    assert b"running" in screen
    assert b"vars.label=[red]x" in screen
    assert b"\x1b[2J" not in screen
    assert ",'=1+1" in next(lab.glob("runs/*/leaderboard.csv")).read_text()


@pytest.mark.long
def test_two_trials_on_two_ranks_each_have_one_writer(project, ask):
    ranks = ["engine=torch", "engine.devices=2", "engine.accelerator=cpu", "launcher.workers=1"]
    sweep = ask("sweep", *QUICK, *ranks, "optimizer.lr=1e-2,1e-7", "sweep.pruner=halving")
    assert statuses(sweep) == ["completed", "pruned"]
    assert len(list(project.rglob("metrics.jsonl"))) == 2
    assert [[record["step"] for record in history(trial["dir"], "val")] for trial in sweep["trials"]] == [[3, 6], [3]]
