"""Resuming after a crash at a chosen point, on damaged folders, and with changed settings."""

import contextlib
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

import mlrun
from mlrun.runs.run import read_run
from mlrun.runs.writer import RunWriter
from support import after_step, assert_same_run, history, on_engines

SMALL = [
    "model.hidden=[8]",
    "model.dropout=0.2",
    "trainer.batch_size=360",
    "trainer.epochs=6",
    "trainer.log_every_steps=1",
]
FOLDER = Path("runs/a")  # an epoch is 4 steps


class Crash(BaseException):
    """Passes every handler, as a kill does."""


def crash():
    raise Crash


def crash_after(step, *settings):
    with after_step(step, crash), pytest.raises(Crash):
        mlrun.train("digits_mlp", [*settings, "run_id=a"])


@pytest.fixture
def engine():
    return []


@pytest.fixture
def unbroken(project, engine):
    return mlrun.train("digits_mlp", [*SMALL, *engine]).dir


@on_engines("numpy")
@pytest.mark.parametrize("workers", [0, 2])
def test_eight_augmented_rows_go_on_from_the_fourth(project, engine, workers):
    (project / "own.py").write_text(
        "import random, numpy as np\n"
        "class Rows:\n"
        "    def __len__(self): return 8\n"
        "    def __getitem__(self, i): return np.full(2, i + random.random()) + np.random.rand(2), i % 2\n"
        "def data(): return {'train': Rows()}\n"
    )
    settings = [*SMALL, "data._target_=own.data", "trainer.batch_size=1", "trainer.checkpoint_every_steps=1"]
    crash_after(4, *settings, *engine, f"data.num_workers={workers}")
    assert read_run(FOLDER).step == 3
    assert_same_run(mlrun.resume("a").dir, mlrun.train("digits_mlp", [*settings, *engine]).dir)


@on_engines("numpy")
@pytest.mark.parametrize(
    "schedule",
    [
        "constant",
        "{name:step,step_size:2}",
        "multistep",
        "exponential",
        "cosine",
        "onecycle",
        "{name:plateau,patience:0,threshold:0.9}",
    ],
)
def test_every_schedule_goes_on_between_validations(project, engine, schedule):
    settings = [*SMALL, f"scheduler={schedule}", "trainer.validate_every_epochs=2", "trainer.checkpoint_every_steps=3"]
    crash_after(13, *settings, *engine)
    assert_same_run(mlrun.resume("a").dir, mlrun.train("digits_mlp", [*settings, *engine]).dir)


@on_engines("numpy")
def test_a_torn_log_line_and_steps_past_the_checkpoint_are_dropped(unbroken, engine):
    crash_after(14, *SMALL, *engine, "trainer.checkpoint_every_steps=10", "trainer.validate_every_steps=4")
    with (FOLDER / "metrics.jsonl").open("a") as log:
        log.write('{"step": 15, "epo')
    mlrun.resume("a")
    assert [each["step"] for each in history(FOLDER, "train")] == list(range(1, 25))
    assert_same_run(FOLDER, unbroken)


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@on_engines("numpy")
@pytest.mark.parametrize(
    "damage",
    [
        lambda p: flip(p, -5),
        lambda p: flip(p, 200),
        lambda p: os.truncate(p, 900),
        lambda p: os.truncate(p, 0),
        os.unlink,
    ],
)
def test_a_damaged_checkpoint_falls_back_with_a_notice(unbroken, engine, damage, caplog):
    crash_after(15, *SMALL, *engine, "trainer.checkpoint_every_steps=7")
    damage(FOLDER / "checkpoints/last.safetensors")
    mlrun.resume("a")
    assert "Going back to the checkpoint of step 12" in caplog.text
    assert_same_run(FOLDER, unbroken)


def test_a_damaged_best_checkpoint_is_restored_from_its_twin(unbroken):
    mlrun.train("digits_mlp", [*SMALL, "run_id=a"])
    flip(FOLDER / "checkpoints/best.safetensors", -5)
    assert_same_run(mlrun.resume("a").dir, unbroken)


@pytest.mark.parametrize("damage", [lambda p: os.truncate(p, 100), os.unlink])
def test_a_run_without_a_whole_checkpoint_never_starts_afresh(project, damage):
    crash_after(10, *SMALL)
    for path in (FOLDER / "checkpoints").iterdir():
        damage(path)
    with pytest.raises(mlrun.InputError, match="start again with"):
        mlrun.resume("a")
    assert len(history(FOLDER, "train")) == 10


@on_engines("numpy", "torch")
def test_a_new_rate_is_applied_and_recorded(project, engine):
    crash_after(9, *SMALL, *engine, "scheduler=constant")
    run = mlrun.resume("a", ["optimizer.lr=0.5"])
    assert [each["lr"] for each in history(FOLDER, "train")] == [0.01] * 8 + [0.5] * 16
    assert run.record.changes == [{"step": 8, "key": "optimizer.lr", "old": 0.01, "new": 0.5}]
    assert "lr: 0.5" in (FOLDER / "config.yaml").read_text()


@on_engines("numpy", "torch")
def test_more_epochs_extend_a_completed_run(project, engine):
    settings = [*SMALL, *engine, "scheduler=constant"]
    mlrun.train("digits_mlp", [*settings, "trainer.epochs=2", "run_id=a"])
    assert_same_run(mlrun.resume("a", ["trainer.epochs=6"]).dir, mlrun.train("digits_mlp", settings).dir)


@pytest.mark.parametrize(
    "change",
    ["model.hidden=[9]", "seed=1", "optimizer=sgd", "data.split_seed=1", "optimizer.amsgrad=true", "trainer.epochs=1"],
)
def test_a_change_that_cannot_apply_is_refused_with_the_way_to_fork(project, change):
    crash_after(9, *SMALL)
    before = {path: path.read_bytes() for path in FOLDER.rglob("*") if path.is_file()}
    for attempt in (
        lambda: mlrun.resume("a", [change]),
        lambda: mlrun.train("digits_mlp", [*SMALL, "run_id=a", change]),
    ):
        with pytest.raises(mlrun.InputError, match=r"Fork the run(.|\n)*trainer.init_from="):
            attempt()
    assert {path: path.read_bytes() for path in FOLDER.rglob("*") if path.is_file()} == before


def test_a_change_to_a_run_with_no_steps_left_is_refused(unbroken):
    with pytest.raises(mlrun.InputError, match=r"optimizer.lr would do nothing"):
        mlrun.resume(unbroken, ["optimizer.lr=0.5"])


def test_the_recorded_thread_count_is_restored(project):
    crash_after(9, *SMALL, "engine.threads=2")
    assert mlrun.train("digits_mlp", [*SMALL, "run_id=a"]).record.changes == []
    assert "threads: 2" in (FOLDER / "config.yaml").read_text()


def test_moved_data_can_be_named_again_but_changed_data_is_refused(project):
    x = np.random.default_rng(0).normal(size=(8, 2))
    np.savez("d.npz", x_train=x, y_train=x[:, 0])
    crash_after(3, *SMALL, "data=arrays", "data.path=d.npz")
    os.rename("d.npz", "moved.npz")
    np.savez("d.npz", x_train=x, y_train=x[:, 1])
    with pytest.raises(mlrun.InputError, match="data is not what this run began with"):
        mlrun.resume("a")
    assert mlrun.resume("a", ["data.path=moved.npz"]).status == "completed"


def test_edited_code_does_not_reach_a_resumed_run(project, caplog):
    source = "from mlrun import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Tanh())\n"
    (project / "own.py").write_text(source)
    settings = ["model._target_=own.net", *SMALL[2:]]
    unbroken = mlrun.train("digits_mlp", settings)
    crash_after(9, *settings)
    (project / "own.py").write_text(source.replace("Tanh", "ReLU"))
    assert_same_run(mlrun.resume("a").dir, unbroken.dir)
    assert "own.py has changed" in caplog.text


def test_a_run_on_another_host_is_live_until_its_heartbeat_stops(unbroken):
    crash_after(9, *SMALL)
    record = json.loads((FOLDER / "run.json").read_text()) | {"host": "elsewhere"}
    (FOLDER / "run.json").write_text(json.dumps(record))
    assert read_run(FOLDER).status == "running"
    with pytest.raises(mlrun.InputError, match="still running on elsewhere"):
        mlrun.resume("a")
    (FOLDER / "run.json").write_text(json.dumps(record | {"heartbeat": time.time() - 100}))
    assert read_run(FOLDER).status == "lost"
    assert_same_run(mlrun.resume("a").dir, unbroken)


def test_a_writer_whose_run_was_taken_over_writes_no_more(unbroken):
    with contextlib.closing(RunWriter.reopen(unbroken)) as writer:
        writer.claim()
        (unbroken / "run.json").write_text(json.dumps(writer.record.document() | {"owner": "another"}))
        with pytest.raises(mlrun.RunError, match="taken over"):
            writer.require_ownership()


def test_only_the_asked_number_of_earlier_checkpoints_is_kept(project):
    run = mlrun.train("digits_mlp", [*SMALL, "trainer.keep_checkpoints=2"])
    names = sorted(path.stem for path in (run.dir / "checkpoints").iterdir())
    assert names == ["best", "last", "step-000000016", "step-000000020"]
