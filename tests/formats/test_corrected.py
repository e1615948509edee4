"""Runs of version 0.1.0 whose arithmetic has since been corrected. Never write them again.

They keep their batches, classes and dtypes, and go on under today's arithmetic with a notice.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mlrun
from support import saved

KEPT = Path(__file__).parent / "1-corrected"
DATA_HERE = ["data.path=labels.npz"]


@pytest.fixture(autouse=True)
def copies(project):
    shutil.copytree(KEPT, project, dirs_exist_ok=True)


def test_they_predict_as_they_did():
    ones = np.ones((1, 2), np.float32)
    assert mlrun.load("runs/mixed").outputs(ones)[0] == pytest.approx([-0.10098623, 0.11443448], rel=1e-5)
    assert mlrun.load("runs/labels").outputs(ones)[0] == pytest.approx([-0.9043385, 0.21961506, -0.4841433], rel=1e-5)


def test_the_best_weights_are_scored_again_so_that_later_scores_compare(caplog):
    x = np.array([[row / 8, row % 2] for row in range(14)], np.float32)
    logits, y = torch.tensor(mlrun.load("runs/mixed").outputs(x)), (torch.arange(14) % 4 == 0).long()
    run = mlrun.resume("mixed", ["trainer.validate_every_steps=100", "optimizer.lr=100"])
    assert (run.status, run.step, run.best["step"]) == ("completed", 16, 8)
    expected = torch.nn.functional.cross_entropy(logits, y, torch.tensor([1.0, 9])).item()
    assert run.best["metrics"]["val/loss"] == pytest.approx(expected, rel=1e-5)
    assert "An earlier release began this run. From step 10 on" in caplog.text
    state = saved(run.dir)
    assert state["model/half_layer.weight"].dtype == np.float32
    assert state["model/turn"] == pytest.approx(np.exp([0.5j, 1j]))


def test_a_label_of_minus_100_stays_a_class_and_no_rows_are_held_out(caplog):
    run = mlrun.resume("labels", DATA_HERE)
    described = json.loads((run.dir / "data.json").read_text())
    assert (run.status, described["classes"], described["rows"]) == ("completed", [-100, 0, 1], {"train": 18})
    caplog.clear()
    assert mlrun.resume("labels", ["trainer.epochs=5"]).step == 15
    assert "An earlier release" not in caplog.text
