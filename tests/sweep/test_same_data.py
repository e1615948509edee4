"""A sweep whose data is replaced or moved."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import mlrun
from mlrun.errors import InputError
from mlrun.runs.signals import StopRequest
from mlrun.sweep import driver
from mlrun.sweep.planning import make_plan
from mlrun.sweep.state import SweepState
from mlrun.sweep.trial import Trials
from support import after_step, assert_same_run

SMALL = ["model=mlp", "model.hidden=[4]", "trainer.epochs=3", "engine.threads=1", "launcher.workers=1", "run_id=s"]
SOURCES = {
    "file": ["data=arrays", "data.path=rows.npz", "data.val_fraction=0.25"],
    "function": ["data._target_=own.rows", "data.path=rows.npz"],
}
OWN = """
import numpy as np

def rows(path="rows.npz"):
    x, y = (np.load(path)[name] for name in "xy")
    return {"train": (x[:30], y[:30]), "val": (x[30:], y[30:])}
"""
RATES = "optimizer.lr=0.1,0.03,0.01"


def write_rows(seed):
    x = np.random.default_rng(seed).normal(size=(40, 3))
    np.savez("rows.npz", x=x, y=(x[:, 0] > 0).astype(int))


@pytest.fixture(autouse=True)
def home(project, monkeypatch):
    Path("before").mkdir()
    monkeypatch.chdir("before")
    Path("own.py").write_text(OWN)
    write_rows(0)


def begun(*arguments):
    """A sweep whose first trial is complete, and whose others wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver.Pool, "run", lambda pool, show: None)
        state = driver.start_sweep(*make_plan(None, [*SMALL, *arguments]), "", driver.SweepObserver()).state
    assert train(state.folder, 0).status == "completed"
    return state.folder


def train(folder, number):
    return Trials(SweepState(folder)).run(number, 1, StopRequest())


def stop_in(folder, number):
    with after_step(1, lambda: os.kill(os.getpid(), 15)):
        assert train(folder, number).status == "interrupted"


def resume(folder, *overrides):
    return driver.resume_sweep(Path(folder).absolute(), overrides, driver.SweepObserver())


@pytest.mark.parametrize("source", [*SOURCES.values(), ["data._target_=own.rows"]], ids=[*SOURCES, "no path"])
def test_a_resume_on_replaced_data_is_refused_and_changes_nothing(source):
    folder = begun(*source, RATES, "sweep.sampler=random", "sweep.trials=1")
    plan = (folder / "plan.json").read_bytes()
    write_rows(1)
    with pytest.raises(InputError, match="not what t0000 began with"):
        resume(folder, "sweep.trials=3")
    assert (folder / "plan.json").read_bytes() == plan


@pytest.mark.parametrize(
    "arguments",
    [["data._target_=own.rows", RATES], [*SOURCES["file"], RATES], [*SOURCES["file"][:2], "data.folds=3"]],
    ids=["function", "file", "folds"],
)
def test_no_trial_begins_on_data_that_was_replaced_while_it_waited(arguments):
    folder = begun(*arguments)
    write_rows(1)
    assert "not what t0000 began with" in train(folder, 1).error
    write_rows(0)  # the same rows in a newer file
    assert train(folder, 1).status == "completed"


@pytest.mark.parametrize("source", SOURCES)
def test_a_sweep_follows_its_renamed_project(project, monkeypatch, source):
    folder = begun(*SOURCES[source], RATES)
    stop_in(folder, 1)
    monkeypatch.chdir(project)
    Path("before").rename("after")
    assert resume("after/runs/s").status == "completed"
    monkeypatch.chdir("after")
    for number, rate in enumerate([0.1, 0.03, 0.01]):
        alone = mlrun.train(None, [*SMALL[:-2], *SOURCES[source], f"optimizer.lr={rate}"])
        assert_same_run(f"runs/s/t000{number}", alone.dir)
    assert mlrun.train("runs/s/best.yaml").dir.parent == project / "after/runs"


def test_moved_data_is_named_again_and_other_data_is_refused(ask):
    folder = begun(*SOURCES["file"], RATES)
    stop_in(folder, 1)
    shutil.move("rows.npz", "a, b.npz")
    with pytest.raises(InputError, match="has only moved"):
        resume(folder)
    write_rows(1)
    with pytest.raises(InputError, match="not what t0000 began with"):
        resume(folder, "data.path=rows.npz")
    with pytest.raises(InputError, match="cannot change within a sweep"):
        resume(folder, "data.val_fraction=0.5")
    assert ask("resume", "s", "data.path=a, b.npz")["counts"] == {"completed": 3}
