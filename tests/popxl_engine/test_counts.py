"""What the simulator counts while the engine runs. These use the simulator even where there is an SDK."""

import math

import pytest

from mlrun.engines.popxl.engine import PopxlEngine
from mlrun.training.loop import Loop
from popxl_engine.programs import Notebook, experiment


def counted(made, fit=False, **layout):
    with PopxlEngine(device="sim", **layout).open(made.recipe.program, made.state) as handle:
        if fit:
            handle.fit(Loop(made.recipe, Notebook()))
        return handle.counters()


def test_a_run_compiles_once_and_fills_its_host_calls():
    made = experiment("trainer.epochs=2", "trainer.microbatch_size=16")
    counts = counted(made, fit=True, replicas=2, steps_per_call=10)
    validation_calls = math.ceil(len(made.data.splits["val"]) / (16 * 2 * 10))
    assert counts["host_calls"] == 2 * (math.ceil(made.recipe.source.steps_per_epoch / 10) + validation_calls)
    assert (counts["compilations"], counts["weight_uploads"], counts["weight_downloads"]) == (1, 1, 2)


@pytest.mark.parametrize(("layout", "share"), [({}, 1), ({"shard": True}, 8), ({"shard": True, "group_size": 2}, 2)])
@pytest.mark.parametrize("remote", [False, True])
def test_a_replica_holds_its_share_of_the_state(layout, share, remote):
    made = experiment()
    counts = counted(made, replicas=8, remote=remote, **layout)
    here, elsewhere = ("remote", "on_chip") if remote else ("on_chip", "remote")
    # Weights, Adam's two slots and the gradients' running sum.
    whole = 4 * sum(made.state[name].nbytes for name in made.recipe.program.trainable)
    assert counts[f"{here}_bytes_per_replica"] == pytest.approx(whole / share, rel=0.01)
    assert counts[f"{elsewhere}_bytes_per_replica"] <= 4
