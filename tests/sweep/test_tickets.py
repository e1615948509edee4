"""A ticket may come from someone else's folder."""

import json

import pytest

from mlrun.runs.marks import mark
from mlrun.sweep.slurm import commands
from mlrun.sweep.slurm.tickets import Queue, read_ticket, ticket_path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Of a queued run, on a cluster whose queue is empty."""
    monkeypatch.setattr(commands, "cluster_name", lambda: "here")
    monkeypatch.setattr(commands, "jobs_of", lambda user: {})
    return mark(tmp_path / "runs" / "a", "queued").dir


def plant(folder, **changes):
    ticket = {"job": "7_1", "cluster": "here", "user": "1000", "log": "7.out", "submitted": 1.0}
    ticket_path(folder).parent.mkdir(exist_ok=True)
    ticket_path(folder).write_text(json.dumps(ticket | changes))


@pytest.mark.parametrize(
    "change", [{"job": "--user=me"}, {"job": 7}, {"user": "a,b"}, {"log": None}, {"log": "\0"}, {"submitted": "now"}]
)
def test_a_malformed_ticket_is_no_ticket(folder, change):
    plant(folder)
    assert read_ticket(folder).job == "7_1"
    plant(folder, **change)
    assert read_ticket(folder) is None


@pytest.mark.parametrize(("name", "shown"), [("runs/job.out", True), ("private", False), ("runs/link", False)])
def test_only_a_log_beside_the_run_is_quoted(folder, tmp_path, name, shown):
    for path in ("runs/job.out", "private"):
        (tmp_path / path).write_text("the last line\nsrun: error: a: Exited with exit code 1\nsrun: Terminating\n")
    (tmp_path / "runs/link").symlink_to(tmp_path / "private")
    plant(folder, log=str(tmp_path / name))
    run = Queue().observed(mark(folder, "queued"))
    assert (run.status, "the last line" in run.error) == ("lost", shown)
