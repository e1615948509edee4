"""Runs and sweeps that version 0.1.0 wrote, which every later version must open and resume. Never write them again.

Their paths and host do not exist here, so they are also runs that have come from another machine. Values are compared
within rounding, since that machine may have had another BLAS.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mlrun
from mlrun.cli.app import app
from support import command, history, saved

KEPT = Path(__file__).parent / "1"
SWEEPS = sorted(path.stem for path in (KEPT / "unbroken").iterdir())
DATA_HERE = ["data.path=plants.csv", "data.test_path=plants.csv"]
BEST = {"val/loss": 0.8079953602459229, "val/accuracy": 0.375, "test/loss": 0.7822283398572187}


@pytest.fixture(autouse=True)
def copies(project):
    shutil.copytree(KEPT, project, dirs_exist_ok=True)


def close(expected):
    return pytest.approx(expected, rel=1e-8, abs=1e-12)


def assert_history_is_close(one, other):
    for split in ("train", "val", "test"):
        ours, theirs = ([{**record, "split": 0} for record in history(folder, split)] for folder in (one, other))
        assert ours == list(map(close, theirs))


def invoke(*arguments, status=0):
    result = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_they_are_listed():
    listed = {run["id"]: run["status"] for run in invoke("ls")}
    assert listed == {"finished": "completed", "dated": "completed"} | dict.fromkeys(
        ["interrupted", *SWEEPS], "interrupted"
    )


def test_they_are_shown_and_compared():
    assert invoke("show", "finished")["metrics"]["test/loss"] == BEST["test/loss"]
    assert invoke("show", "interrupted")["step"] == 10
    assert [trial["status"] for trial in invoke("show", "sweep")["trials"]] == ["completed", "interrupted", "queued"]
    rows = {row["runs"][0]: row for row in invoke("compare", "finished", "interrupted")["rows"]}
    assert rows["finished"]["metrics"]["val/loss"]["mean"] == BEST["val/loss"]


def test_they_are_reported():
    invoke("report", "finished", "interrupted", *SWEEPS, "--out", "report.html")
    assert str(BEST["val/loss"])[:5] in Path("report.html").read_text()


def test_the_finished_run_scores_as_it_did():
    metrics = invoke("eval", "finished", *DATA_HERE)["metrics"]
    assert {name: metrics[name] for name in BEST} == close(BEST)


def test_a_run_on_numbers_categories_and_dates_predicts_as_it_did():
    invoke("predict", "dated", "plants.csv", "--out", "out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["prediction"] for row in rows[:6]] == ["fern", "iris", "rose", "fern", "iris", "fern"]
    assert [float(rows[number]["p_fern"]) for number in (0, 5)] == close([0.5203865556341115, 0.37990117456446926])


def test_the_interrupted_run_ends_as_the_finished_one_did():
    assert mlrun.resume("interrupted", DATA_HERE).status == "completed"
    assert_history_is_close("runs/interrupted", "runs/finished")
    for which in ("last", "best"):
        assert saved("runs/interrupted", which) == {k: close(v) for k, v in saved("runs/finished", which).items()}


def test_the_saved_config_repeats_the_run():
    run = mlrun.train("runs/finished/config.yaml", [*DATA_HERE, "runs_dir=runs"])
    assert_history_is_close(run.dir, "runs/finished")


@pytest.mark.parametrize("name", SWEEPS)
def test_an_interrupted_sweep_ends_as_an_unbroken_one_did(name):
    done = command("resume", name, "--json")
    assert done.returncode == 0, done.stderr
    expected = json.loads((KEPT / "unbroken" / f"{name}.json").read_text())
    endings = {trial["id"]: trial["metrics"] for trial in json.loads(done.stdout)["trials"]}
    assert endings == {trial: close(metrics) for trial, metrics in expected.items()}
    assert ("stack" in json.loads(Path("runs", name, "t0001/run.json").read_text())) == (name == "stacked")


@pytest.mark.parametrize("verb", ["show", "resume", "eval"])
@pytest.mark.parametrize("name", ["interrupted", "sweep"])
def test_a_newer_format_is_refused(verb, name):
    Path("runs", name, "run.json").write_text('{"format": 3}')
    assert invoke(verb, name, status=2)["error"].endswith("has format 3, and this mlrun reads up to 2. Upgrade mlrun.")
