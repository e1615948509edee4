"""Whole runs with the newer rules and schedules, and with a user's own: parity, exact resume, stacking, refusals."""

from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import mlrun
from docs.manual import shown_files
from mlrun.cli.app import app
from mlrun.errors import InputError
from mlrun.optim.update import scored_weights
from mlrun.runs.record import read_record
from optim.runs import SMALL, interrupted, project, saved, train  # noqa: F401 - a fixture
from support import ENGINES, assert_same_run, history

OWN = ["optimizer._target_=own.Whitened", "optimizer.lr=0.05", "scheduler._target_=own.InverseRoot"]
GROUPS = '[{match: "*.bias", optimizer: lion}, {match: "head.2.weight", optimizer: {_target_: own.Whitened, lr: 0.1}}]'
CASES = {
    "muon": ["optimizer=muon", "scheduler=wsd", "scheduler.warmup_steps=2", "trainer.clip_norm=1"],
    "lion": ["optimizer=lion", "scheduler=linear"],
    "adafactor": ["optimizer=adafactor", "scheduler=polynomial", "scheduler.power=2"],
    "adagrad": ["optimizer=adagrad", "optimizer.eps=1e-6", "scheduler=cosine_restarts"],
    "schedule_free": ["optimizer=schedule_free", "scheduler=constant", "scheduler.warmup_steps=3"],
    "own": [*OWN, "optimizer.horizon=${run:total_steps}"],
    "groups": ["optimizer=schedule_free", f"optimizer.groups={GROUPS}", "trainer.ema_decay=0.5"],
}
LAYOUTS = {
    "numpy": ["engine=numpy", "engine.compile=false"],
    "compiled": ["engine=numpy", "engine.compile=true"],
    "untraced": ["engine=numpy", "engine.trace=false"],
    "torch": ENGINES["torch"],
    "sharded torch": [*ENGINES["torch"], "engine.devices=2", "engine.shard=true"],
    "popxl": ENGINES["popxl"],
    "sharded popxl": [*ENGINES["popxl"], "engine.replicas=2", "engine.shard=true"],
}
QUICK = [*((case, "numpy") for case in CASES), *(("groups", layout) for layout in ("untraced", "compiled", "torch"))]
QUICK += [("muon", "torch"), ("muon", "sharded popxl"), ("groups", "sharded popxl")]


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        pytest.param(case, layout, marks=[] if (case, layout) in QUICK else [pytest.mark.long])
        for case in CASES
        for layout in LAYOUTS
    ],
)
def test_it_resumes_to_the_same_bytes_and_agrees_with_numpy(case, layout):
    dtype, bound = ("float32", 1e-5) if "popxl" in layout else ("float64", 1e-8)
    settings = [*CASES[case], f"dtype={dtype}", "trainer.microbatch_size=16"]
    whole = train("whole", *settings, *LAYOUTS[layout])
    assert_same_run(whole.dir, mlrun.resume(interrupted("parts", *settings, *LAYOUTS[layout])).dir)
    losses = [record["loss"] for record in history(whole.dir, "val")]
    assert losses[-1] < losses[0]
    if layout != "numpy":
        ours, expected = saved(whole.dir), saved(train("numpy", *settings, *LAYOUTS["numpy"]).dir)
        for name in (name for name in expected if name.startswith(("model/", "optimizer/"))):
            assert np.linalg.norm(ours[name] - expected[name]) <= bound * np.linalg.norm(expected[name]), name


def test_the_evaluated_weights_are_what_is_validated_and_predicted_with():
    run = train("run", *CASES["schedule_free"], "optimizer.lr=0.05", "dtype=float64")
    state, x = saved(run.dir, "best"), np.random.default_rng(0).normal(size=(3, 1, 8, 8))
    assert not np.allclose(state["optimizer/ema/head.0.weight"], state["model/head.0.weight"], atol=1e-3)
    np.savez("average.npz", **{name.removeprefix("model/"): each for name, each in scored_weights(state).items()})
    fixed = train("fixed", "trainer.init_from=average.npz", "optimizer.lr=0", "dtype=float64")
    assert history(fixed.dir, "val")[-1]["loss"] == min(record["loss"] for record in history(run.dir, "val"))
    np.testing.assert_array_equal(*(mlrun.load(each.dir).predict(x) for each in (run, fixed)))


def test_a_users_settings_are_checked_and_may_change_on_resume():
    with pytest.raises(InputError, match=r"optimizer.betta is not a setting of Whitened. Did you mean 'beta'"):
        train("typo", *OWN, "optimizer.betta=0.5")
    run = mlrun.resume(interrupted("run", *OWN), ["optimizer.lr=0.01", "scheduler.scale=2"])
    assert history(run.dir, "train")[-1]["lr"] == pytest.approx(0.01 / (1 + 11 / 2) ** 0.5)


DECAY_BY_GROUP = ["optimizer.weight_decay=0.1", "optimizer.groups=[{ndim: 1, weight_decay: 0}]"]


def faulty(section, fault):
    kind = "Faulty" if section == "optimizer" else "FaultySchedule"
    return [f"{section}._target_=own.{kind}", f"{section}.fault={fault}"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (faulty("optimizer", "branch"), r"only its shape is known(?s:.*)own\.py, line"),
        (faulty("optimizer", "numpy"), "only its shape is known"),
        (faulty("optimizer", "no slots"), "must return the new weight and a dict"),
        (faulty("optimizer", "unknown slot"), "'total', which neither slots nor init"),
        (faulty("optimizer", "shape"), r"the slot 'sum' as a Tensor of shape \(13, 64\), not shape \(\)"),
        (faulty("optimizer", "own rate"), r'take the rate from hyper\["lr"\]'),
        (faulty("optimizer", "counter"), "something else the second time"),
        (faulty("optimizer", "reserved"), "cannot have the name 'ema'"),
        ([*faulty("optimizer", "none"), "optimizer.weight_decay=0.1"], "a weight_decay is set, but"),
        (faulty("optimizer", "assigned"), r"assigns to slots\['sum'\], which is not kept"),
        (faulty("optimizer", "unreturned"), "reads the slot 'sum' and never returns it"),
        (faulty("optimizer", "step"), "hyper has no 'step', only lr, weight_decay"),
        (faulty("optimizer", "always decays"), "is None where decay is off"),
        ([*faulty("optimizer", "always decays"), *DECAY_BY_GROUP], "is None where decay is off"),
        ([*faulty("optimizer", "own decay"), *DECAY_BY_GROUP], "a weight_decay is set, but"),
        ([*faulty("optimizer", "none"), "optimizer.untyped=1"], "Write `untyped: float = 0.5`"),
        (["optimizer._target_=own.Uncorrected"], "first update is not finite with correction=0"),
        (["optimizer._target_=own.WithInit"], "cannot have an __init__"),
        (["scheduler._target_=own.Misnamed"], "needs a method rate"),
        (faulty("scheduler", "early decay"), "a longer run has another rate at tick 1"),
        (faulty("scheduler", "counter"), "something else the second time"),
        (faulty("scheduler", "negative"), r"rate\(7, .*at least 0"),
        (faulty("scheduler", "late"), r"ZeroDivisionError(?s:.*)own\.py, line"),
        (["optimizer=adagrad", "scheduler=onecycle"], "cycle_momentum needs a momentum"),
        (["optimizer.groups=[{ndim: 1, optimizer: loin}]"], "groups.0.optimizer has no option 'loin'. Did you mean"),
        (["optimizer.groups=[{ndim: 1, optimizer: {name: sgd, lr: -1}}]"], "groups.0.optimizer.lr must be a number"),
        (["optimizer.lr=0", "optimizer.groups=[{ndim: 1, optimizer: sgd}]"], "optimizer.lr is 0, and the rate of sgd"),
    ],
)
def test_a_fault_is_refused_before_a_folder_exists(overrides, message):
    with pytest.raises(InputError, match=message):
        train("run", *overrides)
    assert not Path("runs/run").exists()


@pytest.mark.parametrize(("kind", "decay"), [("anchor", 0), ("own decay", 0.1), ("always decays", 0.1)])
def test_a_rule_that_only_looks_faulty_trains(kind, decay):
    assert train("run", *faulty("optimizer", kind), f"optimizer.weight_decay={decay}").status == "completed"


@pytest.mark.parametrize(
    ("overrides", "notice"),
    [
        (["optimizer=muon", "model.hidden=[]"], "muon trains nothing"),
        (["optimizer=schedule_free"], "needs no decay"),
        (faulty("scheduler", "factor"), "does not use optimizer.lr"),
    ],
)
def test_what_does_less_than_it_seems_to_is_announced(overrides, notice, caplog):
    train("run", *overrides)
    assert notice in caplog.text


def test_the_manuals_rule_is_short_and_a_stack_of_it_gives_each_trials_own_numbers():
    rule = shown_files("optimizers.md")["cautious.py"]
    assert len(rule.splitlines()) < 20
    Path("cautious.py").write_text(rule)
    assert_stack_equals_single_runs("optimizer._target_=cautious.Cautious", swept="optimizer.beta=0.5,0.9")


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.long] * (case != "groups")) for case in CASES])
def test_a_stack_gives_each_trials_own_numbers(case):
    assert_stack_equals_single_runs(*(each for each in CASES[case] if "optimizer.lr" not in each), swept="seed=0,1")


def assert_stack_equals_single_runs(*settings, swept):
    grid = ["optimizer.lr=0.01,0.03", swept, "launcher.workers=1", "runs_dir=runs"]
    result = CliRunner().invoke(app, ["sweep", "conf=digits_mlp", *SMALL, "dtype=float64", *settings, *grid])
    assert result.exit_code == 0, result.output
    trials = sorted(path.parent for path in Path("runs").glob("*/t*/run.json"))
    assert len(trials) == 4
    for number, trial in enumerate(trials):
        assert read_record(trial).stack
        ours, alone = saved(trial), saved(mlrun.train(trial / "config.yaml", [f"run_id=alone{number}"]).dir)
        for name in (name for name in alone if name.startswith(("model/", "optimizer/"))):
            np.testing.assert_allclose(ours[name], alone[name], rtol=1e-8, atol=1e-10, err_msg=name)
