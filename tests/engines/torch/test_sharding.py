"""Sharded runs against one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mlrun
from engines.torch.runs import stopped_at
from mlrun.runs.checkpoint import read_checkpoint
from mlrun.runs.run import read_run
from mlrun.verify import gradcheck, verify
from support import assert_same_run, command, history

pytestmark = pytest.mark.usefixtures("tangled")

TANGLED = """
data: {_target_: blocky.tokens}
model: {_target_: blocky.Tangled}
dtype: float64
metrics: [accuracy, perplexity]
optimizer: {name: adamw, lr: 1e-3}
engine: {accelerator: cpu, threads: 1}
trainer: {epochs: 2, batch_size: 16, microbatch_size: 4, shuffle: false, log_every_steps: 1, checkpoint_every_steps: 1}
"""
EXTRAS = ["trainer.clip_norm=0.1", "trainer.ema_decay=0.9", "trainer.track_grad_norm=2"]
ROWS = ["data={_target_:rows.plain}", "metrics=[f1]"]
CASES = {
    "adamw": ["model._target_=blocky.Mortal", *EXTRAS],
    "muon": ["optimizer=muon", "optimizer.lr=1e-3", "engine.activation_checkpointing=true"],
    "portable": [*ROWS, *EXTRAS, "engine=torch", "model={name:mlp,hidden:[8,5],dropout:0.2,batch_norm:true}"],
}
MORE_CASES = {
    "adafactor": ["optimizer=adafactor", "optimizer.lr=1e-3", "trainer.track_grad_norm=inf"],
    "torch_adam": [*EXTRAS, "optimizer={_target_:torch.optim.Adam,lr:1e-3}"],
    "lamb": ["optimizer=lamb", "trainer.clip_value=0.01"],
    "schedule_free": ["optimizer=schedule_free", "optimizer.lr=1e-3"],
    "callbacks": [*ROWS, "model._target_=nets.Net", "engine.callbacks=[{_target_:nets.Pooling}]"],
    "lora": [
        "data._target_=blocky.causal_tokens",
        "model._target_=blocky.lora_gpt2",
        "engine.activation_checkpointing=true",
    ],
    "loss_of_torch": ["loss={_target_:blocky.token_loss}"],
    "no_labels": [
        *("data._target_=plain.data", "model._target_=plain.Tagger", "loss={_target_:plain.masked}"),
        *("model.blocks=[Recurrent]", "trainer.microbatch_size=2"),
    ],
}
# Starting a rank takes seconds, so the same processes train one run after another, as if srun had started them.
IN_TURN = """
import json, logging, os, sys, mlrun
logging.disable(logging.WARNING)
for port, overrides in json.loads(sys.argv[1]):
    os.environ["MASTER_PORT"] = str(port)
    try:
        mlrun.train("tangled.yaml", overrides)
    except mlrun.RunError as error:
        print(error)
"""


@pytest.fixture
def tangled(user):
    (user / "tangled.yaml").write_text(TANGLED)


def sharded(ranks, *more):
    return ["engine.shard=true", f"engine.devices={ranks}", *more]


def train_in_turn(ranks, runs):
    """Returns the errors that rank 0 has printed."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in runs]
    jobs = json.dumps([(each.getsockname()[1], overrides) for each, overrides in zip(listeners, runs, strict=True)])
    for listener in listeners:
        listener.close()
    processes = []
    for rank in range(ranks):
        slurm = {"PROCID": rank, "LOCALID": rank, "STEP_NUM_TASKS": ranks, "STEP_NUM_NODES": 1}
        environment = os.environ | {f"SLURM_{name}": str(each) for name, each in slurm.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen([sys.executable, "-c", IN_TURN, jobs], env=environment, **pipes))
    try:
        said = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), said
    return said[0]


def assert_close(one, other):
    first, second = (read_checkpoint(Path(each, "checkpoints/last.safetensors")).arrays for each in (one, other))
    assert first.keys() == second.keys()
    for name in first.keys() - {"engine/tree"}:  # which is text, and has a part for each rank
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=1e-8, err_msg=f"{one}: {name}")
    for ours, theirs in zip(history(one), history(other), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-8), one


def assert_match_one_process(cases, ranks, *layout):
    said = train_in_turn(ranks, [[*each, *sharded(ranks, *layout), f"run_id={name}"] for name, each in cases.items()])
    assert not said
    for name, overrides in cases.items():
        assert list(Path("runs", name, "checkpoints").rglob("*.rank1-*"))
        assert_close(f"runs/{name}", mlrun.train("tangled.yaml", [*overrides, f"run_id={name}-alone"]).dir)


def test_two_ranks_match_one_process_resume_after_one_is_killed_and_go_on_alone():
    Path("victim-1").touch()
    with pytest.raises(mlrun.RunError, match="Rank 1 was killed"):
        mlrun.train("tangled.yaml", [*CASES["adamw"], *sharded(2), "run_id=killed"])
    assert_match_one_process(CASES | {"killed": CASES["adamw"]}, 2)
    assert_same_run("runs/killed", "runs/adamw")
    longer = ["trainer.epochs=3", "engine.devices=1"]
    assert_close(*(mlrun.resume(f"runs/{name}", longer).dir for name in ("killed", "adamw-alone")))


@pytest.mark.long
@pytest.mark.parametrize(
    ("cases", "layout"), [(CASES | MORE_CASES, []), (CASES, ["engine.group_size=2"])], ids=["one group", "two groups"]
)
def test_four_ranks_match_one_process(cases, layout):
    assert_match_one_process(cases, 4, *layout)


@pytest.mark.long
def test_ranks_in_groups_stop_when_one_fails_and_its_process_lives_on():
    layout = sharded(4, "engine.group_size=2", "trainer.epochs=1")
    said = train_in_turn(4, [[*layout, "model.fault=raises"], [*layout, "run_id=next"]])
    assert "Rank 3 failed" in said and "planted" in said
    assert read_run(Path("runs/next")).status == "completed"


@pytest.mark.long
def test_what_sharding_cannot_follow_is_refused():
    runs = [sharded(2, "model.fault=skips"), sharded(2, "model.fault=alias"), sharded(2, "optimizer.lr=1e300")]
    said = train_in_turn(2, [*runs, sharded(2, "optimizer={_target_:torch.optim.Adafactor,lr:1e-3}")])
    assert "cannot do on sharded tensors" in said
    assert "run the same blocks" in said and "has not gathered it" in said and "diverged" in said


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 4])
def test_kills_at_any_moment_resume_to_the_same_bytes(user, ranks):
    """Of rank 0 and of the last rank, in a step and then in a save."""
    settings = ["model._target_=blocky.Mortal", "trainer.epochs=8", *EXTRAS, *sharded(ranks)]
    train, planted = ["train", "conf=tangled.yaml", *settings, "run_id=killed"], Path(__file__).parents[2] / "faults"
    for victim in (0, ranks - 1):
        Path(f"victim-{victim}").touch()
        assert command(*train).returncode and not Path(f"victim-{victim}").exists()
    for who, number in (("mlrun", 25), ("mlrun.experiment.worker_rank", 3)):
        fault = {"FAULT": f"{who} kill {number}", "FAULT_MET": str(user / who), "PYTHONPATH": str(planted / "planted")}
        assert command(*train, env=os.environ | fault).returncode and (user / who).exists()
    assert not train_in_turn(ranks, [[*settings, "run_id=killed"], [*settings, "run_id=unbroken"]])
    assert_same_run("runs/killed", "runs/unbroken")


@pytest.mark.long
def test_a_run_goes_on_with_other_numbers_of_ranks():
    settings = MORE_CASES["torch_adam"]
    for step, layout in ((1, []), (3, sharded(3)), (5, sharded(2))):
        run = stopped_at(step, "tangled.yaml", [*settings, *layout, "run_id=moved"])
    mlrun.resume(run, ["engine.shard=false"])
    assert_close(run.dir, mlrun.train("tangled.yaml", settings).dir)


@pytest.mark.long
def test_gradcheck_and_verify_take_a_sharded_config():
    settings = [*ROWS, "model._target_=blocky.matrices", *sharded(2), "engine.activation_checkpointing=true"]
    assert gradcheck("tangled.yaml", settings)
    report = verify("tangled.yaml", settings)
    assert [check.status for check in report.checks] == ["passed"] * 3 + ["skipped"] * 2 + ["passed"], report


@pytest.mark.parametrize(
    ("conf", "overrides", "message"),
    [
        ("tangled", ["engine.group_size=2"], "acts only with engine.shard=true"),
        ("tangled", sharded(4, "engine.group_size=3"), "divide the 4 processes"),
        ("tangled", sharded(2, "engine.group_size=1"), "at least 2"),
        ("tangled", ["engine.activation_checkpointing=[block.*]"], "matches no module. Did you mean 'blocks"),
        ("portable", ["engine.activation_checkpointing=nothing"], "matches no module"),
        ("lightning", ["engine.shard=true"], "does not act on a LightningModule"),
    ],
)
def test_settings_that_cannot_act_are_refused(conf, overrides, message):
    with pytest.raises(mlrun.InputError, match=message):
        mlrun.train(f"{conf}.yaml", overrides)
    assert not Path("runs").exists()
