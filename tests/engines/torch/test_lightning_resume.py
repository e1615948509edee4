"""A LightningModule's run resumes to the bytes of an unbroken one, wherever its state is and wherever it stops."""

import signal

import numpy as np
import pytest

import mlrun
from engines.torch.runs import start, stopped_at
from mlrun.experiment.execute import Observer
from mlrun.experiment.resume import resume_run
from mlrun.runs.checkpoint import read_checkpoint
from support import assert_same_run, saved

pytestmark = [pytest.mark.usefixtures("configs"), pytest.mark.filterwarnings("ignore")]

RELOAD = "engine.trainer_args.reload_dataloaders_every_n_epochs"
long = pytest.mark.long


@pytest.fixture
def configs(user):
    (user / "restless.yaml").write_text("""
data: {_target_: restless.Data}
model: {_target_: restless.Annealing}
engine: {callbacks: [{_target_: restless.Averaging}]}
trainer: {epochs: 3, log_every_steps: 1}
""")
    (user / "plain.yaml").write_text("model: {_target_: restless.Plain}\ntrainer: {epochs: 2, log_every_steps: 1}")


@pytest.mark.parametrize(
    ("overrides", "stops"),
    [
        ([], (4, 6)),
        ([f"{RELOAD}=2", "model._target_=restless.Manual"], (7,)),
        pytest.param([], range(1, 12), marks=long),
        pytest.param([f"{RELOAD}=2", "model._target_=restless.Manual"], (10,), marks=long),
        pytest.param(["model._target_=restless.Manual"], range(1, 12), marks=long),
        pytest.param([f"{RELOAD}=1", "trainer.validate_every_steps=3"], range(1, 12), marks=long),
        pytest.param([f"{RELOAD}=2", "trainer.validate_every_epochs=2"], range(1, 12), marks=long),
        pytest.param(["data.workers=2"], (2, 4, 6, 10), marks=long),
        pytest.param(["engine.devices=2"], (6,), marks=long),
    ],
)
def test_state_outside_lightnings_checkpoint_resumes(caplog, overrides, stops):
    whole = mlrun.train("restless.yaml", overrides)
    assert whole.metrics["test/seen"] == whole.best["step"]
    assert (whole.metrics["train/index_step"], whole.metrics["train/index_epoch"]) == (3, 1.5)
    for step in stops:
        assert_same_run(mlrun.resume(stopped_at(step, "restless.yaml", overrides)).dir, whole.dir)
    assert "unbroken" not in caplog.text


def later(user):
    """What the user's code did after the signal."""
    return (user / "later").read_text().splitlines()


def signalled(user, place, run):
    (user / "signal").write_text(place)
    stopped = run()
    assert (stopped.status, stopped.record.signal) == ("interrupted", signal.SIGUSR2), stopped.error
    return stopped


@pytest.mark.parametrize(
    ("overrides", "place", "step"),
    [
        ([], "val 8 0 0", 8),
        pytest.param(["trainer.max_steps=6", "trainer.epochs=null"], "val 6 0 0", 6, marks=long),
        ([], "test 0 0", 12),
        pytest.param([], "val 12 1 0", 12, marks=long),
        pytest.param([f"{RELOAD}=1", "trainer.validate_every_steps=3"], "val 6 0 0", 6, marks=long),
        pytest.param(
            ["engine.trainer_args.accumulate_grad_batches=3", "trainer.validate_every_steps=1"],
            "val 6 0 0",
            2,
            marks=long,
        ),
        pytest.param(["engine.devices=2"], "val 8 0 1", 8, marks=long),
    ],
)
def test_a_signal_while_scoring_is_acted_on_within_a_batch(user, overrides, place, step):
    whole = mlrun.train("restless.yaml", overrides)
    stopped = signalled(user, place, lambda: start("restless.yaml", overrides))
    kind, *_, rank = place.split()
    assert stopped.step == step and not [each for each in later(user) if each.startswith(kind) and each.endswith(rank)]
    assert_same_run(mlrun.resume(stopped).dir, whole.dir)


def test_a_signal_while_the_loader_is_read_forward_is_acted_on_within_a_batch(user):
    stopped = stopped_at(7, "restless.yaml")
    again = signalled(user, "train row 0.225", lambda: resume_run(stopped.dir, [], Observer()))
    assert again.step == 7 and len(later(user)) == 3  # the batch's other rows
    assert_same_run(mlrun.resume(again).dir, mlrun.train("restless.yaml").dir)


def test_a_step_that_reads_its_own_batches_is_refused():
    with pytest.raises(mlrun.InputError, match="takes dataloader_iter"):
        mlrun.train("plain.yaml", ["model._target_=restless.Pairs"])


def test_sample_weights_that_the_module_would_never_see_are_refused(user):
    np.savez(user / "rows.npz", x_train=np.eye(40, 4), y_train=np.arange(40) % 2, w_train=np.arange(1.0, 41))
    with pytest.raises(mlrun.InputError, match="has sample weights"):
        mlrun.train("lightning.yaml", ["data=arrays", "data.path=rows.npz"])


def test_what_cannot_be_saved_is_named_at_launch_or_when_it_appears(caplog):
    mlrun.train("plain.yaml", ["model._target_=restless.Counting"])
    named = [record.args[0] for record in caplog.records if "no checkpoint can hold" in record.msg]
    assert named == ["model.ticks (count)", "model.squash (function)"]


def test_a_loader_that_cannot_be_made_again_is_named(caplog):
    mlrun.resume(stopped_at(6, "plain.yaml", ["model._target_=restless.SelfTeaching", f"{RELOAD}=1"]))
    assert "gives other batches than it did" in caplog.text


def test_the_last_checkpoint_has_what_on_train_end_leaves_and_a_longer_run_does_not():
    overrides = ["model._target_=restless.Finishing"]
    short = mlrun.train("plain.yaml", [*overrides, "trainer.epochs=1"])
    unrounded = saved(mlrun.train("plain.yaml", ["trainer.epochs=1"]).dir)["model/head.weight"]
    np.testing.assert_allclose(saved(short.dir)["model/head.weight"], unrounded.round(1), rtol=1e-6)
    assert short.metrics["test/threshold"] == 7
    assert_same_run(mlrun.resume(short, ["trainer.epochs=2"]).dir, mlrun.train("plain.yaml", overrides).dir)


@pytest.mark.parametrize(("dtype", "complex_dtype"), [("float32", "complex64"), ("float64", "complex128")])
def test_complex_and_half_precision_tensors_and_a_part_in_eval_mode_stay_as_they_are(dtype, complex_dtype):
    overrides = ["model._target_=restless.Mixed", f"dtype={dtype}"]
    whole = mlrun.train("plain.yaml", overrides)
    weights = read_checkpoint(whole.dir / "checkpoints/last.safetensors").arrays
    kinds = [weights[f"model/{name}"].dtype.name for name in ("backbone.weight", "gain", "turn", "head.weight")]
    assert kinds == ["bfloat16", complex_dtype, complex_dtype, dtype]
    np.testing.assert_allclose(weights["model/turn"], np.exp(1j * np.arange(4)), atol=1e-6)
    assert (weights["model/gain"].imag != 1).all() and not weights["model/norm.running_mean"].any()
    assert_same_run(mlrun.resume(stopped_at(3, "plain.yaml", overrides)).dir, whole.dir)


def test_a_pretrained_model_trains_with_its_dropout_and_a_teacher_runs_without(caplog):
    metrics = mlrun.train("plain.yaml", ["model._target_=restless.FineTuning"]).metrics
    assert (metrics["train/student"], metrics["train/teacher"]) == (1, 0)
    assert "model.student is in eval mode" in caplog.text
