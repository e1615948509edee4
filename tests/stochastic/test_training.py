import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import mlrun
from mlrun.data.keys import stream
from mlrun.models.programs import NormalFit, PoissonTarget, ShortCorridor
from support import assert_same_run, command, history, launch, logged_step, saved, wait_until

ROOT = Path(__file__).parents[2]
ENGINES = {"numpy": [], "torch": ["engine=torch"], "popxl": ["engine=popxl", "engine.device=sim"]}
ANSWERS = {
    "poisson": {"rate": (9.668715, 0.4)},
    "corridor": {"p_right": (0.585786, 0.07)},
    "variational": {"mean": (1.5, 0.1), "std": (0.5, 0.1), "elbo": (-5.949963, 0.1)},
}
RUNS = [
    pytest.param(engine, seed, marks=[] if (engine, seed) == ("numpy", 0) else [pytest.mark.long])
    for engine in ENGINES
    for seed in range(5)
]


@pytest.mark.parametrize(("engine", "seed"), RUNS)
@pytest.mark.parametrize("conf", ANSWERS)
def test_shipped_programs_reach_the_known_answers(project, conf, engine, seed):
    last = history(mlrun.train(conf, [f"seed={seed}", *ENGINES[engine]]).dir)[-1]
    for name, (answer, within) in ANSWERS[conf].items():
        assert last[name] == pytest.approx(answer, abs=within)


def test_expected_losses_are_the_known_ones():
    assert PoissonTarget(9.668715, 10).expected_loss() == pytest.approx(2.488198, abs=1e-5)
    assert ShortCorridor(2 - math.sqrt(2), 200).expected_loss() == pytest.approx(11.656854, abs=1e-5)
    assert NormalFit((1, 2, 3), 1.5, 0.5, "score").expected_loss() == pytest.approx(5.949963, abs=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        ENGINES["torch"],
        ENGINES["popxl"],
        [*ENGINES["popxl"], "engine.replicas=2"],
        ["engine=numpy", "engine.trace=false"],
        ["trainer.microbatch_size=3"],
    ],
    ids=" ".join,
)
def test_engines_and_layouts_agree(own, overrides):
    conf = own("Mixed")
    expected, other = (mlrun.train(conf, ["optimizer=sgd", "optimizer.lr=0.02", *each]).dir for each in ([], overrides))
    weights = saved(other)
    assert {"model/offset", "model/encoder.weight", "model/heads.body.bias"} < weights.keys()
    for name, array in saved(expected).items():
        np.testing.assert_allclose(weights[name], array, atol=1e-5)
    assert history(other)[-1]["loss"] == pytest.approx(history(expected)[-1]["loss"], rel=1e-5)


def test_one_step_of_sgd_is_the_estimate_worked_by_hand(project):
    run = mlrun.train("poisson", ["optimizer=sgd", "optimizer.lr=0.1", "trainer.max_steps=1", "dtype=float64"])
    counts = np.array([stream(0, "train", 0, episode, "count", "").poisson(5) for episode in range(64)])
    losses = abs(counts - 10)
    gradient = np.mean((losses - (losses.sum() - losses) / 63) * (counts - 5))
    assert saved(run.dir)["model/log_rate"] == pytest.approx(math.log(5) - 0.1 * gradient)
    assert history(run.dir)[0]["loss"] == losses.mean()


def test_delays_and_concurrency_change_no_number(own, monkeypatch):
    expected = mlrun.train(conf := own("Mixed"), ["dtype=float64"])
    monkeypatch.setenv("DELAY", "0.004")
    for concurrency in (3, 64):
        assert_same_run(expected.dir, mlrun.train(conf, ["dtype=float64", f"data.concurrency={concurrency}"]).dir)
    assert history(mlrun.train(conf, ["dtype=float64", "seed=1"]).dir) != history(expected.dir)


def test_a_killed_run_resumes_to_the_same_bytes(own, monkeypatch):
    settings = ["trainer.epochs=15", "trainer.log_every_steps=1"]
    expected = mlrun.train(conf := own("Mixed"), settings)
    monkeypatch.setenv("DELAY", "0.03")
    with launch("train", f"conf={conf}", "run_id=killed", *settings) as process:
        wait_until(lambda: logged_step("runs/killed") >= 5)
        process.kill()
    assert logged_step("runs/killed") < 30
    monkeypatch.setenv("DELAY", "0")
    assert_same_run(expected.dir, mlrun.resume("killed").dir)


@pytest.mark.parametrize(("limit", "most"), [(1, 1), (3, 3), (64, 8)])
def test_rollouts_overlap_up_to_the_limit(own, limit, most):
    assert history(mlrun.train(own("Crowd"), [f"data.concurrency={limit}"]).dir)[-1]["most"] == most


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"op 'service' raised ConnectionError: the service is down\n  at .*own_programs.py, line"),
        ("exit", "op 'service' raised SystemExit"),
        ("nan", "the loss is nan"),
        ("wait", "the rollout passed its limit of 1 s in op 'service'"),
        ("spin", "the rollout passed its limit of 1 s (in|after) op 'idle'"),
    ],
)
def test_a_failing_rollout_is_named_and_the_run_resumes(own, fault, message):
    expected = mlrun.train(conf := own("Flaky"))
    Path("fault").write_text(fault)
    with pytest.raises(mlrun.RunError, match=rf"Step [5-8], episode \d: {message}"):
        mlrun.train(conf, ["run_id=failed", *["data.timeout=1"] * ("limit" in message)])
    Path("fault").unlink()
    assert_same_run(expected.dir, mlrun.resume("failed", ["data.timeout=60"]).dir)


@pytest.mark.parametrize("fault", ["block", "thread"])
def test_the_command_ends_though_a_call_blocks_for_ever(own, fault):
    Path("fault").write_text(fault)
    done = command("train", f"conf={own('Flaky')}", "data.timeout=1", "--json")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "failed")
    assert "in op 'service'" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.asyncio
async def test_training_works_from_a_running_event_loop(own):
    assert mlrun.train(own("Crowd")).status == "completed"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("black_box", "op 'box' raised TypeError: it is a black box"),
        ("value", "no gradient reached weight"),
        ("none", "'loss' must be one number, not None"),
        ("no_loss", "needs a 'loss'"),
        ("reserved", "cannot log 'lr'"),
        ("stray", "no attribute of the program"),
        ("unwrapped", "layers.0 would not be trained"),
        ("uncalled", "net was not called"),
        ("dropout", "net draws noise"),
        ("batch_norm", "net.1 needs a batch"),
        ("mixes", "net gives one example another result"),
    ],
)
def test_a_mistaken_program_is_refused_before_a_folder_exists(own, mistake, message):
    with pytest.raises(mlrun.InputError, match=message):
        mlrun.train(own("Mistaken", mistake=mistake))
    assert not Path("runs").exists()


def test_a_module_whose_input_changes_shape_is_named(own):
    with pytest.raises(mlrun.RunError, match=r"op 'net': it is given float32\[\d, 2\], but was first given"):
        mlrun.train(own("Mistaken", mistake="shapes"))


@pytest.mark.parametrize(
    "override",
    [
        *("loss=mse", "loss.label_smoothing=0.1", "metrics=[accuracy]", "model=mlp", "scheduler=plateau"),
        *("data.folds=5", "data.split_seed=1", "data.timeout=0", "data.concurrency=0", "data.baseline=mean"),
        *("trainer.shuffle=false", "trainer.ema_decay=0.9", "trainer.max_val_batches=1", "trainer.monitor=val/loss"),
        *("trainer.early_stop_patience=1", "trainer.mode=max"),
        *("trainer.batch_size=1", "trainer.batch_size=1000000"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused(project, override):
    with pytest.raises(mlrun.InputError, match=re.split("[.=]", override)[0]):
        mlrun.train("poisson", [override])


def test_a_program_needs_rollouts(project):
    with pytest.raises(mlrun.InputError, match="Set data=rollouts"):
        mlrun.train(None, ["model=poisson"])


def test_monitoring_freezing_and_starting_from_another_run(own):
    first = mlrun.train(conf := own("Mixed"), ["trainer.monitor=train/wrong", "trainer.mode=min"])
    assert first.best["metrics"]["train/wrong"] == min(record["wrong"] for record in history(first.dir))
    second = mlrun.train(conf, [f"trainer.init_from={first.dir}", "optimizer.groups=[{match: offset, frozen: true}]"])
    assert saved(second.dir)["model/offset"] == saved(first.dir, "best")["model/offset"] != 0.5


@pytest.mark.long
def test_the_control_example_learns(project):
    shutil.copytree(ROOT / "examples/stochastic_control", "example")
    records = history(mlrun.train("example/balance.yaml", ["trainer.epochs=4", "trainer.log_every_steps=1"]).dir)
    assert records[0]["ticks"] < 50 and records[-1]["ticks"] > 85
