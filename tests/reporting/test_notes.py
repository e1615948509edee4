import json
import logging
import runpy
from pathlib import Path

import pytest

import mlrun
from mlrun.runs import notes
from mlrun.runs.run import read_run
from support import command

CUT_SHORT = "trainer.epochs ends the run before trainer.max_steps"
TABLE = ["data=table", "data.path=gaps.csv", "data.target=y", "model.hidden=[4]", "trainer.epochs=1"]
LEFT_OUT = "left out 1 of its rows"


@pytest.fixture
def gaps(project):
    rows = [f"{row * 7 % 11}.5,{row * 5 % 13}.25,{'ab'[row % 3 == 0]}" for row in range(60)]
    (project / "gaps.csv").write_text("\n".join(["u,v,y", *rows, "1.5,2.25,"]) + "\n")


def kept(folder):
    return "\n".join(read_run(folder).record.notes)


def test_notes_of_a_launch_and_a_resume_are_kept_once_and_shown(gaps, cli, project):
    printed = cli("train", *TABLE, "run_id=one", "scheduler=cosine").stderr
    assert printed.count(LEFT_OUT) == 1
    cli("resume", "one", "trainer.epochs=2", "trainer.max_steps=1000")
    shown = cli("show", "one").stdout
    assert shown.count(LEFT_OUT) == shown.count(CUT_SHORT) == shown.count("the rate jumps") == 1
    listed = cli("show", "one", "--json")["notes"]
    cli("report", "one")
    assert all(json.dumps(note) in (project / "report.html").read_text() for note in listed)


def test_a_run_has_only_its_own_notes(gaps, plants):
    assert LEFT_OUT in kept(mlrun.train(None, TABLE).dir)
    assert LEFT_OUT not in kept(plants().dir)


def test_a_script_without_logging_still_sees_notes(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    with notes.collecting() as given, notes.collecting():
        logging.getLogger("mlrun.data").warning("Mind %s.", "this")
    assert given == ["Mind this."]
    assert capsys.readouterr().err == "Mind this.\n"


def test_a_note_keeps_no_secret(gaps, cli, project, monkeypatch):
    monkeypatch.setenv("DATA_TOKEN", "s3cr3t-0123456789")
    (project / "s3cr3t-0123456789.d").mkdir()
    (project / "gaps.csv").rename(project / "s3cr3t-0123456789.d/gaps.csv")
    cli("train", *TABLE, "data.path=${oc.env:DATA_TOKEN}.d/gaps.csv", "run_id=one")
    assert "${oc.env:DATA_TOKEN}.d/gaps.csv" in kept(project / "runs/one")
    assert "s3cr3t" not in (project / "runs/one/run.json").read_text()


def test_the_record_stays_small():
    many = notes.merged([], [f"{number} " + "x" * 5000 for number in range(500)])
    assert len(many) == notes.MAX_NOTES + 1
    assert max(map(len, many)) == notes.MAX_LENGTH
    assert notes.merged(many, ["another"]) == many


@pytest.mark.parametrize("stack", [True, pytest.param(False, marks=pytest.mark.long)])
def test_each_trial_keeps_the_notes_of_shared_data_and_its_own(gaps, cli, project, stack):
    swept = ["optimizer.lr=0.1,0.2,0.3,0.4", "trainer.max_steps=null,1000", *([] if stack else ["sweep.stack=false"])]
    done = command("sweep", *TABLE, *swept, "launcher.workers=1", "run_id=s", "--json")
    for trial in json.loads(done.stdout)["trials"]:
        folder = project / "runs/s" / trial["id"]
        assert bool(read_run(folder).record.stack) == stack
        assert LEFT_OUT in kept(folder)
        assert (CUT_SHORT in kept(folder)) == bool(trial["overrides"]["trainer.max_steps"])
    shown = cli("show", "s").stdout
    assert shown.count(LEFT_OUT) == 1
    assert f"t0001, t0003, t0005 and 1 more: {CUT_SHORT}" in shown


@pytest.mark.long
def test_a_slurm_run_keeps_the_notes_of_its_submission_and_of_its_job(gaps, project, monkeypatch):
    script = runpy.run_path(str(Path(__file__).parents[1] / "sweep/slurm_cluster.py"))
    if missing := script["missing"]():
        pytest.skip(f"{missing[0]} is missing")
    (project / "c.yaml").write_text("launcher: slurm\nsweep: {params: {seed: [0, 1]}}")
    with script["cluster"]() as conf:
        monkeypatch.setenv("SLURM_CONF", str(conf))
        for name in ("train", "sweep"):
            done = command(name, "conf=c.yaml", *TABLE, f"run_id={name}")
            assert done.returncode == 0, done.stderr
    assert "this trains one run" in kept(project / "runs/train")
    assert all(LEFT_OUT in kept(project / "runs" / name) for name in ("train", "sweep/t0000", "sweep/t0001"))
