"""Runs and a sweep of format 2, which every later version must open and resume. Never write them again.

`finished` has frozen weights and a wsd schedule. `sharded` is the same run on two ranks, stopped after 8 of 12 steps.
`tabular` reads numbers with gaps, one-hot and embedded categories and text, and was stopped after 6 of 12 steps.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mlrun
from support import history

KEPT = Path(__file__).parent / "2"
OUTPUTS = {"finished": [-0.9787067019697524, 0.42845408479232283], "sweep": [-0.5360997005212841, 0.16151141757242798]}


@pytest.fixture(autouse=True)
def copies(project):
    shutil.copytree(KEPT, project, dirs_exist_ok=True)


def assert_close(one, other):
    assert [record | {"split": 0} for record in history(one)] == [
        pytest.approx(record | {"split": 0}, rel=1e-8) for record in history(other)
    ]


@pytest.mark.parametrize("name", OUTPUTS)
def test_they_predict_as_they_did(name):
    assert mlrun.load(name).outputs(np.ones((1, 3)))[0] == pytest.approx(OUTPUTS[name], rel=1e-8)


def test_the_sharded_run_ends_on_one_process_as_the_finished_one_did():
    assert_close(mlrun.resume("sharded", ["engine.devices=1", "engine.shard=false"]).dir, "runs/finished")


def test_the_finished_run_is_extended_from_before_its_decay():
    longer = mlrun.train("runs/finished/config.yaml", ["trainer.epochs=5", "runs_dir=runs"])
    assert_close(mlrun.resume("finished", ["trainer.epochs=5"]).dir, longer.dir)


def test_the_sweep_is_listed_and_a_trial_forks_to_its_own_end(cli):
    assert [trial["status"] for trial in cli("show", "sweep", "--json")["trials"]] == ["completed"] * 2
    forked = mlrun.fork("sweep/t0001", step=8)
    assert forked.record.forked_from == {"run": "sweep/t0001", "step": 8}
    assert_close(forked.dir, "runs/sweep/t0001")


def test_the_tabular_run_predicts_as_it_did_and_ends_as_an_unbroken_one_did():
    row = [{"height": 12.5, "soil": "clay", "plot": "bed3", "note": "pale dry leaves"}]
    halfway = [0.3365845508356254, 0.34704002529576383, 0.31637542386861084]
    assert mlrun.load("tabular").predict_proba(row)[0] == pytest.approx(halfway, rel=1e-8)
    run = mlrun.resume("tabular", ["data.path=plants.csv"])
    assert (run.status, run.step) == ("completed", 12)
    assert run.metrics["val/loss"] == pytest.approx(1.059488538683394, rel=1e-8)
    at_the_end = [0.35497758248564937, 0.3470625733915669, 0.29795984412278376]
    assert mlrun.load("tabular").predict_proba(row)[0] == pytest.approx(at_the_end, rel=1e-8)
