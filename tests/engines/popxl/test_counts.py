"""What the simulator counts while the engine runs. These use the simulator even where there is an SDK."""

import dataclasses
import math

import pytest

import mlrun
from engines.popxl.programs import Notebook, make_task, steps_of
from engines.popxl.target import named
from mlrun.engines.popxl import memory
from mlrun.engines.popxl.engine import PopxlEngine
from mlrun.engines.popxl.precision import mixed

DEEP = "model.hidden=[128,128,128,128,128,128,128,128]"


def opened(made, **layout):
    return PopxlEngine(device="sim", **layout).open(made.feed.program, made.state)


def after_a_step(made, **layout):
    with opened(made, steps_per_call=1, **layout) as session:
        session.train(steps_of(made, 1))
        return session.counters()


def parameters(made):
    return sum(made.state[name].size for name in made.feed.program.trainable)


def test_a_run_compiles_each_program_once_and_fills_its_host_calls():
    made = make_task("trainer.epochs=2", "trainer.microbatch_size=16")
    with opened(made, replicas=2, steps_per_call=10) as session:
        session.fit(made.start_loop(Notebook()))
        counts = session.counters()
    validation_calls = math.ceil(len(made.data.splits["val"]) / (16 * 2 * 10))
    assert counts["host_calls"] == 2 * (math.ceil(made.feed.source.steps_per_epoch / 10) + validation_calls)
    assert [counts[name] for name in ("compilations", "attachments", "weight_uploads")] == [2, 4, 4]
    assert counts["weight_downloads"] == 2


@pytest.mark.parametrize("mode", ["eval", "predict"])
def test_scoring_holds_only_the_weights_and_runs_no_collective(mode):
    made = make_task("trainer.microbatch_size=8")
    with opened(made, replicas=4, shard=True) as session:
        assert len(list(session.forward_all(made.feed.scoring("val"), mode))) > 4 * 8
        counts = session.counters()
    assert (counts["compilations"], counts["collectives"]) == (1, 0)
    assert counts["variable_bytes_per_replica"] == 4 * parameters(made)


@pytest.mark.parametrize(("layout", "share"), [({}, 1), ({"shard": True}, 8), ({"shard": True, "group_size": 2}, 2)])
@pytest.mark.parametrize("remote", [False, True])
def test_a_replica_holds_its_share_of_the_state(layout, share, remote):
    made = make_task("trainer.microbatch_size=4")
    counts = after_a_step(made, replicas=8, remote=remote, **layout)
    here, elsewhere = ("remote", "variable") if remote else ("variable", "remote")
    # Weights and Adam's two slots.
    assert counts[f"{here}_bytes_per_replica"] == pytest.approx(12 * parameters(made) / share, rel=0.01)
    assert counts[f"{elsewhere}_bytes_per_replica"] == 0


@pytest.mark.parametrize(
    ("microbatch", "layout", "most"),
    [
        (32, {}, 18),  # a weight, two slots and a gradient, and then one layer's temporaries
        (16, {}, 22),  # and the running sum
        (32, {"remote": True}, 8),
        (8, {"replicas": 4, "shard": True}, 9),
        (8, {"replicas": 4, "shard": True, "remote": True}, 6),
    ],
    ids=named,
)
def test_bytes_on_chip_for_each_parameter(microbatch, layout, most):
    made = make_task(DEEP, f"trainer.microbatch_size={microbatch}")
    counted = after_a_step(made, **layout)["on_chip_bytes_per_replica"]
    assert counted <= most * parameters(made)
    least, _ = memory.training_bytes(made.feed.program, PopxlEngine(**layout).layout, microbatch == 16)
    assert 0.6 * counted <= least <= counted


@pytest.mark.parametrize("precision", [None, "16-mixed"])
@pytest.mark.parametrize(
    "model",
    [["model=cnn"], ["model=resnet", "model.channels=[4,8]"], ["model.hidden=[512]", "optimizer=sgd"]],
    ids=" ".join,
)
def test_the_figure_for_a_refusal_is_never_too_high(model, precision):
    made = make_task(*model)
    train = {rows: mixed(graph) if precision else graph for rows, graph in made.feed.program.train.items()}
    least, _ = memory.training_bytes(dataclasses.replace(made.feed.program, train=train), PopxlEngine().layout, False)
    assert least <= after_a_step(made, precision=precision)["on_chip_bytes_per_replica"]


def test_a_model_too_large_is_refused_until_the_layout_has_room(project, monkeypatch):
    settings = [DEEP, "trainer.max_steps=1", "trainer.epochs=null", "engine=popxl", "engine.device=sim"]
    monkeypatch.setattr(memory, "IPU_BYTES", 10**6)
    with pytest.raises(mlrun.InputError, match=r"(?s)at least 2 MB on each IPU.*engine\.shard.*engine\.remote"):
        mlrun.train("digits_mlp", settings)
    assert not (project / "runs").exists()
    for fix in (["engine.remote=true"], ["engine.shard=true", "engine.replicas=4"]):
        assert mlrun.train("digits_mlp", [*settings, *fix]).status == "completed"
