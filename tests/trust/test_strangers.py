"""Looking at someone else's folder runs nothing from it. Each trap would only leave a file named `sprung`."""

import csv
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mlrun
from mlrun.cli.app import app
from mlrun.runs.record import PENDING
from mlrun.sweep.leaderboard import publish
from mlrun.sweep.state import SweepState
from support import command

MINE = "myMARKER4711"
TRAP = "open('sprung', 'w').close()\n"
ODD_TEXT = "=1+1\x1b[2J\x9b0m\u202e</script><script>alert(1)</script>"


class Pickled:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    short = ["trainer.max_steps=2", "model.hidden=[4]", f"runs_dir={folder}"]
    for name in "ab":
        mlrun.train(None, [*short, f"run_id={name}"])
    assert command("sweep", *short, "run_id=s", "seed=0,1", "launcher.workers=1").returncode == 0
    return folder


@pytest.fixture
def theirs(project, originals, monkeypatch):
    """Two runs and a sweep in runs/, and beside them a file of the reader's own."""
    monkeypatch.setenv("MINE", MINE)
    Path("mine").mkdir()
    Path("mine/private.yaml").write_text(f"{MINE}: 1")
    return Path(shutil.copytree(originals, "runs"))


def invoke(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code in (0, 2), result.output
    return result.output


def look_at_everything():
    """All that the commands print or write."""
    shown = [invoke("ls", "--trials", "--column", "seed"), invoke("compare", "--out", "table.csv")]
    for form in ([], ["--json"]):
        shown += [invoke(*words, *form) for words in (["ls"], ["show", "a"], ["show", "s"], ["compare"])]
    shown += [invoke("compare", "--format", "markdown"), invoke("report", "a"), invoke("cancel", "a")]
    page = Path("report.html").read_text()
    assert not Path("sprung").exists()
    return "".join(shown), page[page.index('<script id="data"') :].partition("\n")[0]


def edit_config(old, new):
    for folder in ("runs/a", "runs/s/t0000"):
        text = Path(folder, "config.yaml").read_text()
        assert old in text
        Path(folder, "config.yaml").write_text(text.replace(old, new))


def test_a_sound_run_has_its_predictions_drawn(theirs):
    assert '"kind": "confusion"' in look_at_everything()[1]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("metrics: auto", "metrics: [{_target_: trap.spring}]"),
        ("  name: mlp", "  _target_: builtins.open\n  _args_: [sprung, w]"),
        ("vars: {}", "vars: !!python/object/apply:builtins.open [sprung, w]"),
        ("seed: 0\ndtype", "seed: ${oc.env:MINE}\ndtype"),
        ("  name: digits", "  name: arrays\n  path: ${oc.env:MINE}"),
        ("vars: {}", "defaults: [../../mine/private]"),
        ("vars: {}", "experiment: ../../../mine/private"),
        ("  name: mlp", "  name: ../../../mine/private"),
        ("  name: numpy", "  name: popxl\n  python: ./program"),
        ("vars: {}", "vars: " + "[" * 200_000),
    ],
    ids=lambda text: text.strip()[:24],
)
def test_a_config(theirs, old, new):
    for folder in (".", "runs/a", "runs/a/code", "runs/s/code"):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "trap.py").write_text(TRAP)
    Path("program").write_text("#!/bin/sh\ntouch sprung")
    Path("program").chmod(0o755)
    for group in ("experiment", "model") if "../../../" in new else ():
        Path("runs/a", group).mkdir()
    edit_config(old, new)
    assert MINE not in "".join(look_at_everything())


def test_an_option_file_beside_the_config(theirs):
    Path("runs/a/optimizer").mkdir()
    Path("runs/a/optimizer/adam.yaml").write_text("name: adam\n'${oc.env:MINE}': 1\ngroups: ${oc.env:MINE}")
    assert "never follows" in look_at_everything()[1]


def test_pickles_and_a_git_repository(theirs):
    for name in ("checkpoints/best.safetensors", "checkpoints/last.ckpt", "data.json", "evaluation.json"):
        Path("runs/a", name).write_bytes(pickle.dumps(Pickled()))
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "config", "core.fsmonitor", "touch sprung"], check=True)
    look_at_everything()


def test_modules_in_the_working_directory(theirs):
    for name in ("yaml", "typer", "rich", "numpy", "statistics", "safetensors"):
        Path(f"runs/a/{name}.py").write_text(TRAP)
    assert command("report", ".", cwd="runs/a").returncode == 0
    assert not Path("runs/a/sprung").exists()


def test_text_stays_text(theirs):
    edit_config("vars: {}", f"vars: {json.dumps({ODD_TEXT: ODD_TEXT, 'b': ODD_TEXT})}")
    for folder in ("runs/a", "runs/s", "runs/s/t0000"):
        record = json.loads(Path(folder, "run.json").read_text())
        record |= dict.fromkeys(("error", "model", "data", "host", "command", "engine", "monitor"), ODD_TEXT)
        record |= {"tags": [ODD_TEXT], "versions": {ODD_TEXT: ODD_TEXT}, "best": {"step": 2, "metrics": {ODD_TEXT: 1}}}
        Path(folder, "run.json").write_text(json.dumps(record))
    with open("runs/a/metrics.jsonl", "a") as log:
        log.writelines(json.dumps({"step": n, "split": ODD_TEXT, ODD_TEXT: n}) + "\n" for n in (3, 4))
    Path("runs/b").rename(f"runs/{ODD_TEXT[:12]}")
    printed, data = look_at_everything()
    assert "alert(1)" in printed
    assert not set(printed) & set("\x1b\x9b\u202e")
    assert "alert(1)" in data
    assert data.count("<") == 2
    with open("table.csv", newline="") as table:
        cells = [cell for row in csv.reader(table) for cell in row]
    assert f"'{ODD_TEXT}" in cells
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "config.yaml",
        "data.json",
        "metrics.jsonl",
        "evaluation.json",
        "checkpoints/best.safetensors",
        ".lock",
    ],
)
def test_a_pipe_in_place_of_a_file_hangs_nothing(theirs, name):
    invoke("report", "b")
    Path("runs/a", name).unlink(missing_ok=True)
    os.mkfifo(f"runs/a/{name}")
    assert "t0001" in look_at_everything()[0]


def test_rm_follows_no_link(theirs):
    kept = [Path("mine", name) for name in ("a/file", "a.json", "s/file", "private.yaml")]
    for path in kept:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    shutil.rmtree(theirs / PENDING, ignore_errors=True)
    for link in ("a/code", "s/t0000/logs", ".slurm", PENDING):
        (theirs / link).symlink_to(Path("mine").absolute())
    shutil.copytree("runs/b", "mine/b")
    (theirs / "linked").symlink_to(Path("mine/b").absolute())
    invoke("rm", "a", "s", "linked", "--yes")
    assert [path.name for path in theirs.iterdir() if path.name[0] != "."] == ["b"]
    assert all(path.exists() for path in (*kept, Path("mine/b/run.json")))


def test_a_sweeps_results_take_in_no_linked_file(theirs):
    Path("runs/s/t0000/config.yaml").unlink()
    Path("runs/s/t0000/config.yaml").symlink_to(Path("mine/private.yaml").absolute())
    assert publish(SweepState(theirs / "s").refresh())["winner"] == "t0000"
    assert MINE not in Path("runs/s/best.yaml").read_text()
