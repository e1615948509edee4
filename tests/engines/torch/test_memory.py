"""What a torch run holds in memory, and the ways to hold less."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import mlrun
from engines.torch.runs import assert_close_runs
from mlrun.config.schema import load_config
from mlrun.config.user_code import importing_from
from mlrun.engines.torch import accumulation, session
from mlrun.engines.torch.spilling import Spilling, is_spilled
from mlrun.errors import explain
from mlrun.tasks.assemble import assemble
from mlrun.tasks.torch.built_in_loss import BuiltInLoss
from mlrun.tasks.torch.meta import initialize_meta
from support import assert_same_run, history

pytestmark = pytest.mark.usefixtures("user")
TOKENS = ["data={_target_:blocky.tokens}", "model._target_=blocky.Tangled", "trainer.epochs=1"]
TEXT = [
    "data={name:text,path:blocky.py,context:8}",
    "model={name:gpt,dropout:0.1}",
    "metrics=[]",
    "trainer.max_steps=2",
]


def test_the_starting_state_and_a_checkpoint_are_no_copies(user):
    with importing_from([user]):
        task = assemble(load_config("torch.yaml", [])[0], user / "run")
    weight = task.module.parameters["model/0.weight"].detach().numpy()
    assert np.shares_memory(task.state["model/0.weight"], weight)
    with task.open(task.state) as opened:
        assert not opened.optimizer.slots  # which scoring does not need
        saved, slot = opened.checkpoint(), "optimizer/exp_avg/0.weight"
        assert np.shares_memory(np.asarray(saved["model/0.weight"]), weight)
        assert np.shares_memory(np.asarray(saved[slot]), opened.optimizer.slots[slot].numpy())
        assert not np.shares_memory(opened.state()["model/0.weight"], weight)


@pytest.mark.parametrize(
    ("conf", "overrides", "blocks"),
    [
        ("torch.yaml", ["model._target_=blocky.restless"], "true"),
        ("torch.yaml", [*TOKENS, "metrics=[]"], "[blocks]"),
        ("portable.yaml", TEXT, "true"),
    ],
    ids=["state and noise", "a list of blocks", "portable"],
)
def test_activation_checkpointing_changes_no_byte(conf, overrides, blocks):
    kept = []

    def train(*more):
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            return mlrun.train(conf, [*overrides, "trainer.microbatch_size=5", *more])

    def count(tensor):
        kept[-1] += 1
        return tensor

    assert_same_run(train().dir, train(f"engine.activation_checkpointing={blocks}").dir)
    assert kept[1] < kept[0]


@pytest.mark.long
@pytest.mark.parametrize("conf", ["torch.yaml", "portable.yaml"])
def test_checkpointed_blocks_are_compiled(conf, monkeypatch):
    """With a backend that runs what was captured as it is, since the real one takes seconds for each block."""
    graphs, compile_with = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda call, **options: compile_with(call, backend=backend, **options))
    settings = ["dtype=float64", "trainer.epochs=1"]
    compiled = mlrun.train(conf, [*settings, "engine.compile=true", "engine.activation_checkpointing=true"])
    assert graphs
    assert_close_runs(compiled, mlrun.train(conf, settings))


def test_a_built_in_loss_is_traced_without_its_logits():
    loss = BuiltInLoss(
        lambda output, y: mlrun.nn.cross_entropy(output, y, label_smoothing=0.1, reduction="none"), "float32"
    )
    logits, y = torch.empty(2**20, 2**20, device="meta"), torch.empty(2**20, dtype=torch.int64, device="meta")
    assert loss(logits, y).shape == y.shape


def test_a_spilled_model_is_the_one_that_is_built_in_memory():
    def build():
        torch.manual_seed(0)
        layer = torch.nn.Linear(600, 500)
        model = torch.nn.Sequential(layer, copy.deepcopy(layer)).double()
        torch.nn.init.normal_(model[1].weight)
        return model

    with Spilling():
        model = build()
    assert is_spilled(model[0].weight) and is_spilled(model[1].weight) and not is_spilled(model[0].bias)
    if sys.platform == "linux":
        mappings = Path("/proc/self/smaps").read_text().split("mlrun-weights-")[1:]
        assert mappings and all(each.partition("Rss:")[2].split()[0] == "0" for each in mappings)
    assert all(map(torch.equal, model.parameters(), build().parameters()))


def test_a_model_on_the_meta_device_is_initialized_by_its_seed():
    first, again, other = (mlrun.train("torch.yaml", ["model._target_=blocky.on_meta", f"seed={n}"]) for n in (0, 0, 1))
    assert_same_run(first.dir, again.dir)
    assert history(first.dir) != history(other.dir)
    assert np.isfinite(mlrun.load(first.dir).outputs(np.ones((2, 4), np.float32))).all()
    with torch.device("meta"):
        bare = torch.nn.ParameterDict({"scale": torch.ones(3)})
    with pytest.raises(mlrun.InputError, match="nothing sets scale"):
        initialize_meta(bare)


@pytest.mark.parametrize(("metrics", "needed"), [("[accuracy]", False), ("[accuracy,f1]", True)])
def test_logits_reach_the_host_only_for_a_metric_that_needs_them_all(metrics, needed, monkeypatch):
    shapes, fetch = set(), accumulation.fetch
    monkeypatch.setattr(accumulation, "fetch", lambda tensor: shapes.add(tensor.shape) or fetch(tensor))
    mlrun.train("torch.yaml", [f"metrics={metrics}", "trainer.epochs=1"])
    assert ((16, 3) in shapes) == needed


def test_metrics_on_the_device_are_those_of_the_host(monkeypatch):
    settings = [*TOKENS, "dtype=float64", "metrics=[accuracy,perplexity]", "loss={_target_:blocky.token_loss}"]
    on_device = mlrun.train("torch.yaml", settings)
    monkeypatch.setattr(accumulation, "reduce_predictions", lambda metrics, batch, outputs: outputs)
    assert_close_runs(on_device, mlrun.train("torch.yaml", settings), 1e-12)


def test_running_out_of_memory_is_explained(monkeypatch):
    for allocate in (lambda: torch.empty(2**60, dtype=torch.uint8), lambda: np.empty(2**60, np.uint8)):
        with pytest.raises((RuntimeError, MemoryError)) as caught:
            allocate()
        assert explain(caught.value).startswith("This machine ran out of memory when ")
    mock = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of")
    assert explain(mock).startswith("The GPU ran out of memory when 20.00 MiB more were asked for. Lower trainer.micro")
    monkeypatch.setattr(session, "memory_limit", lambda: 100)
    with pytest.raises(mlrun.RunError, match=r"gradients and optimizer state take .* engine.shard=true"):
        mlrun.train("torch.yaml")
