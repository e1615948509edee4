"""Sweeps of a script on this machine."""

import statistics
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mlrun.cli.app import app

ONE_WORKER = ["run_id=s", "launcher.workers=1"]


def test_a_sweep_is_ranked_extended_compared_and_reported(project, train_py, ask, cli):
    words = [*train_py, "--lr", "{lr}", "--seed", "{seed}"]
    sweep = ask("sweep", *ONE_WORKER, "lr=0.3,0.2", "seed=0,1", "trainer.monitor=val_loss", "--", *words)
    assert [each["overrides"] for each in sweep["trials"][:2]] == [{"lr": 0.3, "seed": 0}, {"lr": 0.3, "seed": 1}]
    assert (sweep["monitor"], sweep["best"]["overrides"]) == ("val/loss", {"lr": 0.2})
    (project / "train.py").write_text("raise SystemExit('edited')")
    best = ask("resume", "s", "lr=0.1")["best"]
    assert (best["overrides"], best["mean"]) == ({"lr": 0.1}, pytest.approx(statistics.fmean([0.25, 0.26])))
    rows = ask("compare", "s")["rows"]
    assert [(row["config"], len(row["runs"])) for row in rows] == [
        ({"command.args.lr": lr}, 2) for lr in (0.1, 0.2, 0.3)
    ]
    cli("report", "s", "--out", "report.html")
    assert "t0005" in Path("report.html").read_text()
    assert ask("train", "conf=runs/s/best.yaml")["best"]["metrics"]["val/loss"] == 0.25


def test_a_monitor_that_never_appears_stops_the_sweep(train_py, ask):
    sweep = ask("sweep", *ONE_WORKER, "lr=1,2,3", "trainer.monitor=val_acc", "--", *train_py, "--lr={lr}", status=1)
    assert (sweep["status"], sweep["counts"]) == ("failed", {"failed": 1, "queued": 2})
    assert "never reported val/acc" in sweep["trials"][0]["error"]
    assert "It reported train/loss, val/loss" in sweep["trials"][0]["error"]
    assert "trainer.monitor=val/loss" in sweep["trials"][0]["error"]


def test_failures_are_told_once_and_a_diverged_trial_has_a_note(project):
    (project / "run.sh").write_text(
        'echo "epoch 1 val_loss: $1.$2"; [ $1 = 2 ] && echo "epoch 2 val_loss: nan"\n'
        "[ $1 = 3 ] && echo out of memory && exit 1; exit 0"
    )
    settings = ["x=1,2,3", "seed=0,1", "sweep.confirm=1"]
    shown = CliRunner().invoke(app, ["sweep", *ONE_WORKER, *settings, "--", "sh", "run.sh", "{x}", "{seed}"]).output
    assert (shown.count("t0004  failed"), shown.count("out of memory")) == (1, 1)
    assert "t0004, t0005  The command exited" in shown
    assert "val/loss ended as nan" in CliRunner().invoke(app, ["show", "s/t0002"]).output


def test_a_pruner_stops_a_script_and_a_failure_stops_no_other(script, ask):
    words = script("""
import sys, time
score, quick = float(sys.argv[1]), sys.argv[2] == "True"
for epoch in (1, 2):
    print(f"epoch {epoch} score {score}")
    time.sleep(0 if quick and score > 1 else 600)
""")
    settings = [
        "x=5,1,oops,7",
        "quick=choice(True)",
        "trainer.monitor=score",
        "sweep.pruner=median",
        "sweep.startup_trials=1",
    ]
    sweep = ask("sweep", *ONE_WORKER, *settings, "--", *words, "{x}", "{quick}", status=1)
    assert [each["status"] for each in sweep["trials"]] == ["completed", "pruned", "failed", "completed"]
    assert (sweep["mode"], sweep["best"]["overrides"]["x"]) == ("max", 7)


def test_a_hydra_application_keeps_its_own_experiments(project, script, ask):
    (project / "configs/experiment").mkdir(parents=True)
    (project / "configs/main.yaml").write_text("defaults: [_self_, experiment: null]\nmodel: {lr: 1, bias: 0}\n")
    (project / "configs/experiment/biased.yaml").write_text("# @package _global_\nmodel: {bias: 10}\n")
    script(
        "import hydra\n@hydra.main('configs', 'main', None)\n"
        "def main(config): print('val_loss', float(config.model.lr + config.model.bias))\nmain()"
    )
    words = [sys.executable, "script.py", "experiment={experiment}", "model.lr={model.lr}", "hydra.run.dir={run_dir}"]
    sweep = ask("sweep", *ONE_WORKER, "experiment=biased", "model.lr=3,2", "--", *words)
    assert [each["metrics"]["val/loss"] for each in sweep["trials"]] == [13, 12]
