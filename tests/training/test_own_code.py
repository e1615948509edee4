"""A user's own model, data, loss and metrics."""

import json
import textwrap

import numpy as np
import pytest

import mlrun
from support import history, saved

HEAD = """import numpy as np
from mlrun import nn
from mlrun.autograd import Function, no_grad
class Net(nn.Module):
    def __init__(self, inputs=4, outputs=3):
        self.layer = nn.Linear(inputs, outputs)
"""


@pytest.fixture
def train(blobs, project):
    """Trains a Net whose class body goes on, from line 7, with `body`."""

    def train(body, *overrides, rest=""):
        (project / "net.py").write_text(HEAD + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n" + rest)
        data = [each for each in blobs if not each.startswith("model")]
        return mlrun.train(None, [*data, "model._target_=net.Net", *overrides])

    return train


PLAIN = "def forward(self, x):\n    return self.layer(x)"


def test_sizes_and_the_run_folder_reach_the_users_code_and_a_copy_is_kept(train, project):
    body = f"""
def __init__(self, shape, outputs, notes):
    import pathlib
    pathlib.Path(notes).parent.mkdir(parents=True)
    pathlib.Path(notes).write_text("mine")
    self.layer = nn.Linear(shape[0], outputs)
{PLAIN}"""
    late = ["model.shape=${data:input_shape}", "model.outputs=${data:num_outputs}", "model.notes=${run:dir}/notes"]
    run = train(body, *late)
    assert saved(run.dir)["model/layer.weight"].shape == (3, 4)
    assert (run.dir / "notes").read_text() == "mine"
    (project / "net.py").unlink()
    again = mlrun.train(run.dir / "config.yaml")
    assert history(again.dir) == history(run.dir)
    assert (again.dir / "notes").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("return self.layer(x) if x.sum() > 0 else self.layer(-x)", r"engine.trace=false(.|\n)*net.py, line 8"),
        ("return self.layer(x + np.random.rand())", r"different the second time.*net.py, line 8"),
        ("return self.layer(x[:, :3])", r"takes 4 features(.|\n)*net.py, line 8"),
        ("return self.layer(x)[:, :2]", "gives 2 outputs for 3 classes"),
        ("return nn.Linear(3, 3)(self.layer(x))", "no parameter of the model"),
        ("return self.layer(x).detach()", "nothing to train"),
    ],
)
def test_a_model_that_cannot_train_is_refused_before_a_folder_exists(train, project, line, message):
    with pytest.raises(mlrun.InputError, match=message):
        train(f"def forward(self, x):\n    {line}")
    assert not (project / "runs").exists()


def test_an_untraced_model_may_branch_and_draw_and_still_repeats(train):
    body = "def forward(self, x):\n    return self.layer(x * np.random.rand() if x.sum() > 20 else x)"
    first, second = (train(body, "engine.trace=false", "optimizer.lr=0.05") for _ in range(2))
    assert history(first.dir) == history(second.dir)
    assert first.metrics["train/loss"] < history(first.dir)[0]["loss"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.input=4", r"model.input is not an argument of net.Net. Did you mean 'inputs'"),
        ("model._target_=net.Nett", "Did you mean 'Net'"),
        ("model._target_=nett.Net", "no nett.py"),
        ("model.inputs=4,5", "several values"),
        ("optimizer._target_=net.Net", "only for a torch.nn.Module"),
    ],
)
def test_a_wrong_target_or_argument_is_named(train, override, message):
    with pytest.raises(mlrun.InputError, match=message):
        train(PLAIN, override)


def test_an_unused_parameter_is_announced_and_left_alone(train, caplog):
    body = f"def __init__(self):\n    self.layer, self.spare = nn.Linear(4, 3), nn.Linear(2, 2)\n{PLAIN}"
    run = train(body, "optimizer=adamw", "trainer.keep_checkpoints=9")
    assert "spare.weight, spare.bias" in caplog.text
    assert (saved(run.dir)["model/spare.weight"] == saved(run.dir, "step-000000000")["model/spare.weight"]).all()


def test_a_custom_function_trains_as_the_primitive_does(train):
    rest = """
class Tanh(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(np.tanh(x))
        return np.tanh(x)
    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] * ctx.saved_tensors[0])
"""
    custom = train("def forward(self, x):\n    return Tanh.apply(self.layer(x))", rest=rest)
    assert history(custom.dir) == history(train("def forward(self, x):\n    return self.layer(x).tanh()").dir)


def test_a_loss_of_two_terms_and_a_metric_on_a_dict_output(train):
    rest = """
def both(output, y):
    fit, size = nn.cross_entropy(output["logits"], y, reduction="none"), output["size"]
    return {"fit": fit, "size": size, "loss": fit + size}
def rows_seen(predictions, y):
    assert predictions["logits"].shape == (len(y), 3)
    return len(y)
"""
    body = "def forward(self, x):\n    return {'size': self.layer(x).square().mean(1), 'logits': self.layer(x)}"
    run = train(body, "loss._target_=net.both", "metrics=[accuracy,{_target_:net.rows_seen}]", rest=rest)
    assert run.metrics["val/loss"] == pytest.approx(run.metrics["val/fit"] + run.metrics["val/size"])
    assert [run.metrics[f"{split}/rows_seen"] for split in ("train", "val", "test")] == [50, 13, 11]


def test_one_output_against_a_vector_of_targets_is_never_broadcast_silently(project, caplog):
    np.savez("line.npz", x_train=np.eye(4), y_train=np.arange(4) / 3)
    (project / "own.py").write_text("def miss(p, y): return abs(p - y)\ndef worst(p, y): return abs(p - y).max()")
    settings = ["data=arrays", "data.path=line.npz", "trainer.epochs=1"]
    with pytest.raises(mlrun.InputError, match=r"pairs every row.*output\[:, 0\]"):
        mlrun.train(None, [*settings, "loss._target_=own.miss"])
    mlrun.train(None, [*settings, "metrics=[{_target_:own.worst}]"])
    assert "take output[:, 0]" in caplog.text


def test_a_runs_config_says_when_it_no_longer_matches_the_code_or_the_run(train, project, caplog):
    run = mlrun.resume(train(PLAIN), ["trainer.epochs=7"])
    (project / "net.py").write_text("raise SystemError")
    mlrun.train(run.dir / "config.yaml")
    assert "net.py has changed" in caplog.text
    assert "That run changed trainer.epochs" in caplog.text


def test_a_loss_that_is_one_mean_trains_as_the_built_in_one(train):
    settings = ["dtype=float64", "trainer.microbatch_size=6"]
    own = train(PLAIN, "loss._target_=mlrun.nn.CrossEntropyLoss", "loss.weight=[1,2,9]", *settings)
    built_in = train(PLAIN, "loss.class_weights=[1,2,9]", *settings)
    np.testing.assert_allclose(*([each["loss"] for each in history(run.dir)] for run in (own, built_in)), rtol=1e-12)


@pytest.mark.parametrize("microbatch", [16, 6])
def test_a_model_that_averages_its_own_loss_gives_the_same_numbers(train, microbatch):
    settings = ["dtype=float64", f"trainer.microbatch_size={microbatch}"]
    body = "def forward(self, x, y):\n    return self.layer(x), nn.cross_entropy(self.layer(x), y)"
    own, plain = train(body, "loss=model", *settings), train(PLAIN, *settings)
    for name in ("loss", "accuracy"):
        values = [[each[name] for each in history(run.dir)] for run in (own, plain)]
        np.testing.assert_allclose(*values, rtol=1e-12)


def test_a_dict_of_inputs_becomes_keyword_arguments(project):
    (project / "pair.py").write_text(
        HEAD + "    def forward(self, ids, scale):\n        return self.layer(scale) * ids[:, None]\n"
        "def data():\n    return {'train': ({'ids': np.arange(9), 'scale': np.ones((9, 4))}, np.arange(9) % 3)}\n"
    )
    run = mlrun.train(None, ["model._target_=pair.Net", "data._target_=pair.data", "trainer.epochs=1"])
    arrays = json.loads((run.dir / "data.json").read_text())["arrays"]
    assert {name: each["dtype"] for name, each in arrays.items()} == {
        "x/ids": "int64",
        "x/scale": "float32",
        "y": "int64",
    }


def test_an_error_during_training_points_at_the_line_and_keeps_the_traceback(train, project):
    with pytest.raises(mlrun.RunError, match=r"ZeroDivisionError(.|\n)*net.py, line 10"):
        train(PLAIN, "metrics=[{_target_:net.broken}]", "run_id=a", rest="def broken(p, y):\n    return 1 / 0\n")
    assert "ZeroDivisionError" in (project / "runs/a/traceback.txt").read_text()
    assert np.isfinite(saved(project / "runs/a")["model/layer.weight"]).all()


def test_a_model_that_needs_other_data_says_which(project):
    (project / "a.txt").write_text("to be or not to be " * 200)
    with pytest.raises(mlrun.InputError, match="Use model=gpt"):
        mlrun.train(None, ["data=text", "data.path=a.txt"])
    with pytest.raises(mlrun.InputError, match="data=rollouts"):
        mlrun.train(None, ["model=poisson"])
