"""What the queue, which is mocked, adds to a folder. A submission may come from someone else's."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mlrun
from mlrun.cli.app import app
from mlrun.launchers.queue import Queue
from mlrun.launchers.slurm import commands as slurm
from mlrun.launchers.submissions import read_submission, submission_path
from mlrun.runs.run import set_status


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Of a queued run, on a cluster whose queue is empty."""
    monkeypatch.setattr(slurm, "cluster_name", lambda: "here")
    monkeypatch.setattr(slurm, "jobs_of", lambda user: {})
    return set_status(tmp_path / "runs" / "a", "queued").dir


def plant(folder, **changes):
    submission = {"job": "7_1", "cluster": "here", "user": "1000", "log": "7.out", "submitted": 1.0}
    submission_path(folder).parent.mkdir(exist_ok=True)
    submission_path(folder).write_text(json.dumps(submission | changes))


@pytest.mark.parametrize(
    "change", [{"job": "--user=me"}, {"job": 7}, {"user": "a,b"}, {"log": None}, {"log": "\0"}, {"submitted": "now"}]
)
def test_a_malformed_ticket_is_no_submission(folder, change):
    plant(folder)
    assert read_submission(folder).job == "7_1"
    plant(folder, **change)
    assert read_submission(folder) is None


@pytest.mark.parametrize(("name", "shown"), [("runs/job.out", True), ("private", False), ("runs/link", False)])
def test_only_a_log_beside_the_run_is_quoted(folder, tmp_path, name, shown):
    for path in ("runs/job.out", "private"):
        (tmp_path / path).write_text("the last line\nsrun: error: a: Exited with exit code 1\nsrun: Terminating\n")
    (tmp_path / "runs/link").symlink_to(tmp_path / "private")
    plant(folder, log=str(tmp_path / name))
    run = Queue().observed(set_status(folder, "queued"))
    assert (run.status, "the last line" in run.error) == ("lost", shown)


@pytest.mark.parametrize("cluster", ["here", None])
def test_every_command_shows_a_run_whose_job_is_gone_as_lost(folder, project, cluster):
    def said(*arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False, input="n\n").output

    mlrun.train("digits_mlp", ["trainer.epochs=1", "trainer.batch_size=500", "run_id=b"])
    for each in (folder, folder.with_name("b")):
        set_status(each, "queued")
        plant(each, cluster=cluster)
    said("report", "--out", "report.html")
    pages = [said("compare"), said("compare", "--status", "lost"), said("ls"), said("export", "b", "--out", "w.npz")]
    pages += [said(verb, name) for verb in ("show", "cancel", "rm", "eval") for name in "ab"]
    assert [page for page in pages if "queued" in page] == []
    assert sum("lost" in page for page in pages) >= 11
    assert set(re.findall(r'"status": ?"(queued|lost)"', Path("report.html").read_text())) == {"lost"}


def test_a_controller_that_did_not_answer_is_asked_again(monkeypatch):
    answers = [None, None, "ClusterName = here\nMaxArraySize = 8"]
    monkeypatch.setattr(slurm, "_CONFIGURATIONS", {})
    monkeypatch.setattr(slurm, "_PAUSES", (0, 0))
    monkeypatch.setattr(slurm, "call", lambda *command: answers.pop(0))
    assert slurm.cluster_name() is None
    slurm.await_configuration()
    assert (answers, slurm.cluster_name(), slurm.array_limit()) == ([], "here", 8)
