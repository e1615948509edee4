"""What holding and saving a run costs, counted and not timed, since a sweep holds hundreds at once."""

import contextlib
import os
import resource
import threading
import unittest.mock
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlrun
from mlrun.runs.checkpoint import Checkpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints, Retention
from mlrun.runs.draft import Draft
from mlrun.runs.metric_log import MetricLog
from mlrun.runs.run import read_run
from mlrun.runs.writer import RunWriter, ask_to_stop
from support import wait_until


@pytest.fixture
def hold(project, monkeypatch):
    monkeypatch.setattr("mlrun.runs.heartbeat.SECONDS", 0.01)
    with contextlib.ExitStack() as stack:

        def holding(name):
            writer = RunWriter.create(Path("runs", name), True, {"engine": "numpy", "simulated": False}, {})
            stack.callback(writer.close)
            writer.claim()
            stack.callback(MetricLog(writer.folder, 0, 0).close)
            return writer

        yield holding


def test_many_runs_share_one_thread_and_outgrow_a_low_limit_on_files(hold, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    threads, limits = threading.active_count(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        writers = [hold(f"t{number}") for number in range(256)]
        assert threading.active_count() <= threads + 1
        assert {read_run(writer.folder).status for writer in writers} == {"running"}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_progress_reaches_the_record_while_the_run_goes_on(hold):
    writer = hold("a")
    writer.update(step=7)
    wait_until(lambda: read_run(writer.folder).step == 7)


def test_a_cancel_reaches_only_its_own_run(hold):
    writers, cancelled = [hold("a"), hold("b")], []
    for writer in writers:
        writer.on_stop = lambda name=writer.folder.name: cancelled.append(name)
    ask_to_stop(read_run(writers[1].folder))
    wait_until(lambda: cancelled)
    assert cancelled == ["b"]


def test_each_file_is_on_disk_before_it_takes_its_name_and_the_log_before_what_counts_it(project, monkeypatch):
    fsync, replace, synced = os.fsync, os.replace, {}

    def syncing(descriptor):
        fsync(descriptor)
        synced[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    def replacing(source, target):
        log, content = Path("runs/a/metrics.jsonl"), Path(source).read_bytes()
        assert synced.pop(os.stat(source).st_ino) == len(content)
        if Path(target).suffix == ".safetensors" or b'"status": "completed"' in content:
            assert synced.get(log.stat().st_ino, 0) == log.stat().st_size
        replace(source, target)

    monkeypatch.setattr(os, "fsync", syncing)
    monkeypatch.setattr(os, "replace", replacing)
    x = np.arange(8.0).reshape(8, 1)
    np.savez("d.npz", x_train=x, y_train=x, x_test=x, y_test=x)
    assert "test/loss" in mlrun.train(None, ["data=arrays", "data.path=d.npz", "trainer.epochs=2", "run_id=a"]).metrics


def save(folder, checkpoints, retention):
    drafts = [Draft(folder.folder, each) for each in retention.kept(checkpoints)]
    for draft in drafts:
        draft.finish()
    folder.commit(drafts, checkpoints[-1].best_step, retention)


@given(
    st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=8),
    st.builds(Retention, st.integers(1, 3), st.none() | st.integers(0, 8)),
)
def test_saving_several_at_once_leaves_what_saving_each_does(tmp_path_factory, turns, retention):
    each, together = (Checkpoints(tmp_path_factory.mktemp("run")) for _ in range(2))
    each.folder.mkdir()
    together.folder.mkdir()
    best, held = None, []
    with unittest.mock.patch("os.fsync"):
        for step, (improves, flush) in enumerate([*turns, (False, True)]):
            best = {"step": step} if improves else best
            held = retention.kept([*held, Checkpoint({"w": np.array(step)}, {"step": step, "best": best})])
            save(each, held[-1:], retention)
            if flush:
                save(together, held, retention)
                held = []
    ours, theirs = ({path.name: path.read_bytes() for path in one.folder.iterdir()} for one in (together, each))
    assert ours == theirs


def test_a_save_reads_no_more_files_as_more_checkpoints_are_kept(project):
    keys = ["trainer.max_steps=60", "trainer.checkpoint_every_steps=1", "trainer.keep_checkpoints=100"]
    with unittest.mock.patch("mlrun.runs.checkpoints.read_checkpoint", wraps=read_checkpoint) as read:
        run = mlrun.train("digits_mlp", keys)
    assert len(list(run.dir.glob("checkpoints/step-*"))) >= 59
    assert 60 <= read.call_count <= 4 * 60
