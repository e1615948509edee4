import asyncio
import math

import pytest

import mlrun
from mlrun.stochastic import compute_graph
from support import saved


def test_a_loaded_program_has_its_trained_weights_and_plays(project):
    run = mlrun.train("poisson", ["trainer.max_steps=20"])
    model = mlrun.load(run)
    log_rate = saved(run.dir, "best")["model/log_rate"].item()
    assert model.program.log_rate.value == log_rate != pytest.approx(math.log(5))
    played = asyncio.run(compute_graph(seed=0)(model.program.rollout)())
    assert played["rate"] == pytest.approx(math.exp(log_rate))
    with pytest.raises(mlrun.InputError, match="no inputs to predict from"):
        model.predict([1.0])


def test_another_model_has_no_program(plants):
    with pytest.raises(mlrun.InputError, match="not a stochastic program"):
        _ = mlrun.load(plants()).program
