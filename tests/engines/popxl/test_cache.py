"""Runs share a cached executable only if it gives their numbers."""

import pytest

from engines.popxl.programs import make_task, steps_of
from engines.popxl.target import NUMPY, distance, engine

BASE = ["model.hidden=[9]", "model.dropout=0.1", "optimizer=sgd", "optimizer.groups=[{ndim: 1, lr_scale: 2}]"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    return tmp_path


def take_a_step(*settings, **layout):
    made, states = make_task(*BASE, *settings), []
    for each in (engine(steps_per_call=1, **layout), NUMPY):
        with each.open(made.feed.program, made.state) as session:
            session.train(steps_of(made, 1))
            states.append({name: array - made.state[name] for name, array in session.state().items()})
    assert distance(*states) < 1e-3


@pytest.mark.parametrize("change", ["model.dropout=0.5", "optimizer.groups=[{ndim: 1, lr_scale: 9}]"])
def test_runs_that_differ_in_a_constant_never_share_an_executable(cache, change):
    take_a_step()
    take_a_step(change)
    assert len(list(cache.glob("*/*"))) == 2


def test_seeds_and_rates_share_one_but_layouts_do_not(cache):
    take_a_step()
    take_a_step("seed=1", "optimizer.lr=0.05")
    assert len(list(cache.glob("*/*"))) == 1
    take_a_step(remote=True)
    assert len(list(cache.iterdir())) == 2
