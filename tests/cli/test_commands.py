"""The commands, as processes where that matters."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest
import yaml

import mlrun
from support import COMMAND, command


def imported(*arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_a_command_loads_only_what_it_needs(project):
    heavy = {"torch", "optuna", "pyarrow", "submitit", "tensorboard"}
    unused = {"rich.progress", "multiprocessing", "mlrun.data.table", "mlrun.runs.shards"}
    assert imported("train", "conf=digits_mlp", "trainer.epochs=1") & {"numpy", *heavy, *unused} == {"numpy"}
    for arguments in (["--help"], ["ls"], ["show", "latest"]):
        assert not imported(*arguments) & {"numpy", "hydra", "omegaconf", *heavy}


def test_json_is_alone_on_stdout_and_piped_progress_is_plain(project):
    (project / "loud.py").write_text(
        "import os\nfrom mlrun import nn\nprint('hello')\nos.write(1, b'from C')\n"
        "def net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    result = command("train", "conf=digits_mlp", "model._target_=loud.net", "trainer.epochs=2", "--json")
    run = json.loads(result.stdout)
    assert run.keys() == {"id", "dir", "status", "engine", "simulated", "step", "metrics", "best", "baseline"}
    assert (run["status"], run["engine"], run["simulated"], run["step"]) == ("completed", "numpy", False, 90)
    assert "epoch 2/2" in result.stderr
    assert "\x1b" not in result.stderr
    assert json.loads(command("ls", "--json").stdout) == [run]
    assert json.loads(command("resume", run["id"][:-3], "--json").stdout) == run


def on_a_terminal(*arguments):
    reader, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80"}
    process = subprocess.Popen([*COMMAND, *arguments], stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    try:
        while chunk := os.read(reader, 4096):
            shown += chunk
    except OSError:  # how Linux says that the other end has closed
        pass
    assert process.wait() == 0
    return shown.decode()


def test_a_terminal_gets_a_live_bar_and_rows_that_fit(project):
    metrics = ["metrics=[accuracy,f1,auroc,perplexity]", "trainer.monitor=val/perplexity"]
    shown = on_a_terminal("train", "conf=digits_mlp", "trainer.validate_every_steps=100", *metrics)
    lines = [line.rpartition("\r")[2] for line in re.sub(r"\x1b\[[\d;?]*\w", "", shown).split("\r\n")]
    heading, *rows = (line for line in lines if re.match(r"epoch| ?\d+/20", line))
    assert heading.split() == ["epoch", "step", "train/loss", "val/loss", "val/accuracy", "val/f1", "val/perplexity"]
    assert [row.split()[1] for row in rows] == [str(step) for step in range(100, 901, 100)]
    assert max(map(len, [heading, *rows])) <= 80
    assert all(part in shown for part in ("━", "100%", "left", "step 900", "lr ", "The results are in runs/"))


def test_a_dry_run_takes_a_step_and_writes_nothing(project, cli):
    assert cli("train", "conf=digits_cnn", "--dry-run", "--json")["metrics"]["train/loss"] == pytest.approx(
        2.3, abs=0.1
    )
    assert list(project.iterdir()) == []


def test_config_prints_what_train_takes(project, cli):
    printed = cli("config", "conf=digits_cnn", "optimizer=sgd").stdout
    assert yaml.safe_load(printed)["optimizer"]["momentum"] == 0
    (project / "copy.yaml").write_text(printed)
    assert cli("config", "conf=copy.yaml").stdout == printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "conf=digits_mlp", "optimizer.lrr=1"], "Did you mean 'lr'"),
        (["train", "digits_mlp"], "Did you mean conf=digits_mlp"),
        (["train", "my data.csv"], "Did you mean data=table 'data.path=my data.csv' data.target=COLUMN"),
        (["train", "conf=none.yaml"], "no file none.yaml"),
        (["resume", "latest"], "no run 'latest'"),
    ],
)
def test_bad_input_gets_a_short_message_and_status_2(project, cli, arguments, message):
    result = cli(*arguments, status=2)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert message in result.stderr
    assert list(project.iterdir()) == []


def test_a_setting_typed_as_an_option_is_explained(project):
    result = command("train", "conf=digits_mlp", "--lr", "0.1", env={**os.environ, "COLUMNS": "200"})
    assert (result.returncode, "as in optimizer.lr=1e-3" in result.stderr) == (2, True)


def test_show_does_not_promise_to_repeat_a_run_that_was_changed(cli):
    run = mlrun.train("digits_mlp", ["trainer.epochs=1"])
    assert "\nrepeat " in cli("show", "latest").stdout
    mlrun.resume(run, ["trainer.epochs=2"])
    shown = cli("show", "latest").stdout
    assert ("\nrepeat " in shown, "its numbers may differ" in shown) == (False, True)


def test_stacking_is_told_by_the_sweep_and_by_each_trial(cli):
    settings = ["model.hidden=[4]", "trainer.max_steps=2", "seed=0,1,2,3", "launcher.workers=1"]
    assert "4 of 4 trials; sweep.stack=false" in command("sweep", *settings).stderr
    shown = cli("show", "latest/t0001").stdout
    assert all(part in shown for part in ("one of 4 stacked trials", "outside its stack"))


def test_a_config_that_is_not_unicode_is_noted_once(project, cli):
    (project / "old.yaml").write_bytes("tags: [été]".encode("cp1252"))
    said = cli("sweep", "conf=old.yaml", "optimizer=sgd,adam", "--dry-run").stderr
    assert said.count("Read as Windows-1252, it has 'été'") == 1


def test_text_that_the_locale_lacks_is_escaped(project):
    (project / "tags.yaml").write_text("tags: [été]\ntrainer: {max_steps: 1}")
    mlrun.train("tags.yaml")
    assert "\\xe9t\\xe9" in command("show", env={**os.environ, "PYTHONIOENCODING": "ascii"}).stdout
    assert "été" in command("config", "conf=tags.yaml", env={**os.environ, "PYTHONIOENCODING": "ascii"}).stdout


def test_a_failed_run_has_status_1_and_still_prints_its_json(project):
    result = command("train", "conf=digits_mlp", "optimizer=sgd", "optimizer.lr=1e30", "--json")
    assert (result.returncode, json.loads(result.stdout)["status"]) == (1, "failed")
    assert "diverged" in result.stderr
    assert "Traceback" not in result.stderr


def test_listing_survives_other_folders_and_shows_text_as_text(project, cli):
    (project / "tags.yaml").write_text('tags: ["[red]", "\\e[2J"]\ntrainer: {max_steps: 1}')
    run = mlrun.train("tags.yaml", ["run_id=[bold]x"])
    for name, content in {"torn": "{", "newer": '{"format": 99}'}.items():
        (project / "runs" / name).mkdir()
        (project / "runs" / name / "run.json").write_text(content)
    listing = cli("ls")
    assert run.id in listing.stdout
    assert all(note in listing.stderr for note in ("damaged", "Upgrade mlrun"))
    assert "[red], \\x1b[2J" in cli("show", "latest").stdout
